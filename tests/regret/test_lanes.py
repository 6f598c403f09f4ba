"""Solves that run side by side."""

import threading
import time

import numpy as np
import pytest

import rolling_regret as rr
from rolling_regret.regret import progress
from rolling_regret.regret.solvers import batches
from tests import reference

pytestmark = pytest.mark.usefixtures("quick_compilation")
# Too many weights for Newton's method, so each solve starts from earlier ones.
MODEL, DATA = rr.Linear("hinge", 90, 3, l2=0.05), reference.random_data(0, 60, 90, classes=3)


def curve():
    return rr.window_regret(np.ones(60), MODEL, DATA, 16, curve=True)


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


def test_the_bounds_do_not_depend_on_which_lane_is_ahead(slowed):
    threads = slowed(lambda job: job.first < 22)
    first = curve()
    slowed(lambda job: job.first >= 22)
    second = curve()
    assert len(set(threads) - {threading.main_thread()}) >= 2
    np.testing.assert_array_equal([first.lower, first.upper], [second.lower, second.upper])


def test_an_abandoned_search_drops_its_jobs_and_leaves_no_thread(slowed):
    every = slowed(lambda job: False)
    curve()
    begun = slowed(lambda job: 20 * (threading.current_thread() is not threading.main_thread()))

    def stop_in_the_lanes(solves):
        if begun[-1] is not threading.main_thread():
            raise KeyboardInterrupt

    with progress.watched(stop_in_the_lanes), pytest.raises(KeyboardInterrupt):
        curve()
    assert len(begun) < len(every) - 10
    assert {x for x in begun if x.is_alive()} == {threading.main_thread()}
