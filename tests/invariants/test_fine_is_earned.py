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


def slow_log(days, wait):
    """A right model's log, 100 rows a day, whose labels take up to `wait` days."""
    rng = np.random.default_rng(0)
    times = pd.date_range("2024-01-01", periods=100 * days, freq="864s")
    log = pd.DataFrame({"t": times, "p": rng.normal(size=len(times))})
    log["y"] = log.p + rng.normal(size=len(log))
    log["known"] = log.t + pd.to_timedelta(rng.integers(0, 24 * wait, len(log)), "h")
    return tables.blank_labels(log, log.known > log.t.max())


def monitor_slow_log(log):
    return rr.monitor(log, logged="p", target="y", time="t", label_time="known", window=WINDOW)


def test_fine_says_up_to_when_and_needs_most_of_the_labelled_rows():
    # Rows of the last 20 days may lack a label, and all that follow the first such row wait.
    assert "is fine up to 2024-02-" in str(monitor_slow_log(slow_log(days=70, wait=20)))
    young = monitor_slow_log(slow_log(days=28, wait=20))
    assert young.verdict == "undecided" and "still wait" in young.cause


def test_a_dead_feed_is_noticed_one_period_after_the_usual_wait():
    log = slow_log(days=70, wait=7)
    log = tables.blank_labels(log, log.known > days_before_end(log, 10))
    assert "labels have stopped" in monitor_slow_log(log).cause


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
