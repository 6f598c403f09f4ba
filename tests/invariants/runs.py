"""Runs the command on the tables, and lists the learners and tables that each invariant covers."""

import numpy as np
import pytest

import rolling_regret as rr
from rolling_regret.pipeline.learners import LEARNERS
from tests.invariants import tables

EXHAUSTIVE = pytest.mark.exhaustive
WINDOW = 10
LOG_KEYS = {"logged": "p", "target": "y", "time": "t", "label_time": "known"}

_BOUNDS = {"optimizer__gradient_bound": 100, "optimizer__smoothness": 10}
# The learners of a team share one command.
TEAMS = {
    "main": {"learners": "ogd,auto,dnn_adam"},
    "bounded": {"learners": "ader,sword,saol", "domain__kind": "box"} | _BOUNDS,
    "hedge": {"learners": "hedge", "domain__kind": "simplex"},
    "ensemble": {"learners": "ensemble"},
}
_NAMED = {name for team in TEAMS.values() for name in team["learners"].split(",")}
TEAMS["others"] = {"learners": ",".join(name for name in LEARNERS if name not in _NAMED)}
_MAIN_KINDS = ("late_orders", "shops")


def _list_cases():
    for team in TEAMS:
        for seed, kind in enumerate(tables.KINDS):
            if team == "main" and kind in _MAIN_KINDS:
                yield pytest.param(team, kind, seed)
            elif team == "main" or kind in _MAIN_KINDS:
                yield pytest.param(team, kind, seed, marks=EXHAUSTIVE)


on_every_learner = pytest.mark.parametrize(("team", "kind", "seed"), list(_list_cases()))


def run_table(command, table, team, workdir="out", **keys):
    """Runs a team, with curves that hold each window's first label and its interval."""
    table.frame.to_csv("table.csv", index=False)
    shared = {"step_sizes": 0.003, "window": WINDOW, "stride": 1, "coverage": 0.9}
    keys = shared | TEAMS[team] | table.keys | keys
    command(data__path="table.csv", workdir=workdir, regret__enabled=False, **keys)
    return rr.load(workdir).runs


def read_predictions(run):
    """Gives the predictions of all samples but the last `WINDOW - 1`, which begin no window."""
    curve = run.curve()
    np.testing.assert_array_equal(curve["start"], np.arange(len(curve["start"])))
    return (curve["lower"] + curve["upper"]) / 2


def run_log(command, log, *flags, workdir="out", status=0, **keys):
    """Monitors a log, requires that exit status, and gives the logged model's summary."""
    log.to_csv("log.csv", index=False)
    keys |= {f"data__{key}": column for key, column in LOG_KEYS.items()}
    keys |= {"data__path": "log.csv", "learners": "", "regret__enabled": False}
    command(*flags, workdir=workdir, status=status, **keys)
    return rr.load(workdir).runs[0].summary
