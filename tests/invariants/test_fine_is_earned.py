"""`fine` means that the latest rows were checked, and found right."""

import numpy as np
import pandas as pd
import pytest

import rolling_regret as rr
from tests.invariants import runs, tables

WINDOW = 200
STATUSES = {"fine": 0, "miscalibrated": 0, "degraded": 3, "undecided": 4}
VERDICTS = {
    None: "fine",
    "bias": "degraded",
    "new_region": "degraded",
    "blank_input": "degraded",
    "large_errors": "degraded",
    "hours": "miscalibrated",
}
on_numbers_and_classes = pytest.mark.parametrize(
    ("has_classes", "seed"), [(False, 0), pytest.param(True, 1, marks=runs.EXHAUSTIVE)]
)


def require_verdict(command, log, verdict, *flags):
    """Requires the verdict, and then the exit status that goes with it."""
    audit = runs.run_log(command, log, *flags, window=WINDOW)["audit"]
    assert audit["verdict"] == verdict
    runs.run_log(command, log, "--alert", *flags, status=STATUSES[verdict], window=WINDOW)
    return audit


def days_before_end(log, days):
    return log.t.max() - pd.Timedelta(days=days)


@pytest.mark.parametrize(
    ("fault", "has_classes"),
    [
        *((fault, False) for fault in VERDICTS),
        *(
            pytest.param(fault, True, marks=runs.EXHAUSTIVE)
            for fault in VERDICTS
            if fault != "large_errors"
        ),
    ],
)
def test_only_a_model_that_is_right_is_fine(command, fault, has_classes):
    seed = list(VERDICTS).index(fault)
    require_verdict(command, tables.make_log(fault, seed, has_classes), VERDICTS[fault])


@on_numbers_and_classes
def test_a_model_whose_labels_have_stopped_is_undecided(command, has_classes, seed):
    log = tables.make_log(None, seed, has_classes)
    stopped = days_before_end(log, np.random.default_rng(seed).uniform(30, 90))
    audit = require_verdict(command, tables.blank_labels(log, log.t > stopped), "undecided")
    assert "label" in audit["cause"]


@on_numbers_and_classes
def test_one_very_late_label_hides_no_fault(command, has_classes, seed):
    log = tables.make_log("bias", seed, has_classes)
    early = log.index[(log.t < days_before_end(log, 80)) & log.y.notna()]
    log.loc[np.random.default_rng(seed).choice(early), "known"] += pd.Timedelta(days=70)
    require_verdict(command, log, "degraded")


@on_numbers_and_classes
def test_a_log_that_is_rotated_keeps_its_verdict(command, has_classes, seed):
    log = tables.make_log("bias", seed, has_classes)
    runs.run_log(command, tables.cut_log(log, len(log) - 100), window=WINDOW)
    # All that is left of the log is from after the change.
    rotated = log[log.t > days_before_end(log, tables.FAULT_DAYS - 5)]
    require_verdict(command, rotated, "degraded", "--overwrite")


@pytest.mark.parametrize("fault", [None, "new_region"])
def test_python_gives_the_commands_verdict(command, fault):
    log = tables.make_log(fault, seed=7)
    audit = runs.run_log(command, log, window=WINDOW)["audit"]
    report = rr.monitor(log, window=WINDOW, **runs.LOG_KEYS)
    assert report.verdict == audit["verdict"] == VERDICTS[fault]
    assert len(report.findings) == len(audit["findings"])
