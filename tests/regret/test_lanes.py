"""Solves that run side by side."""

import dataclasses
import threading
import time

import numpy as np
import pytest

import rolling_regret as rr
from rolling_regret._core import hardware
from rolling_regret.regret import search, tightening
from rolling_regret.regret.solvers import batches
from tests import reference

# Too many weights for Newton's method, so each solve starts from earlier ones.
MODEL, DATA = rr.Linear("hinge", 90, 3, l2=0.05), reference.random_data(0, 60, 90, classes=3)


@pytest.fixture(autouse=True)
def a_curve_of_many_solves(monkeypatch):
    monkeypatch.setattr(tightening, "_COSTLY_CURVE_SOLVES", 128)


def regret(curve=True):
    return rr.window_regret(np.ones(60), MODEL, DATA, 16, curve=curve)


@pytest.fixture
def slowed(monkeypatch):
    """Holds up the jobs by `hundredths` of a second, and lists the thread of every call."""

    def slowed(hundredths):
        threads = []

        def held(posed, warm, jobs, effort):
            threads.append(threading.current_thread())
            time.sleep(0.01 * hundredths(jobs[0]))
            return solve(posed, warm, jobs, effort)

        monkeypatch.setattr(batches, "solve", held)
        return threads

    solve = batches.solve
    return slowed


@pytest.mark.parametrize("curve", [False, True])
def test_the_bounds_do_not_depend_on_which_lane_is_ahead(slowed, curve):
    threads = slowed(lambda job: job.first < 22)
    first = regret(curve)
    slowed(lambda job: job.first >= 22)
    second = regret(curve)
    assert len(set(threads) - {threading.main_thread()}) >= 2
    np.testing.assert_array_equal([first.lower, first.upper], [second.lower, second.upper])


def test_one_lane_stays_in_the_callers_thread(slowed, monkeypatch):
    threads = slowed(lambda job: False)
    monkeypatch.setattr(hardware, "CPU", dataclasses.replace(hardware.CPU, lanes=1))
    assert regret().worst.converged and set(threads) == {threading.current_thread()}


def test_an_abandoned_search_drops_its_jobs_and_leaves_no_thread(slowed):
    for_the_worst, in_all = regret(curve=False).solves, regret().solves
    begun = slowed(lambda job: 20 * (len(begun) > for_the_worst))

    def stop_in_the_curve(solves):
        if solves > for_the_worst:
            raise KeyboardInterrupt

    with search.watch_solves(stop_in_the_curve), pytest.raises(KeyboardInterrupt):
        regret()
    assert len(begun) < in_all - 10
    assert {x for x in begun if x.is_alive()} <= {threading.main_thread()}
