"""Both detectors and their verdict, on logs in memory."""

import numpy as np
import pytest

import rolling_regret as rr
from experiments import logs
from rolling_regret._core import serialise
from rolling_regret.metrics import base, monitor_records
from rolling_regret.monitoring import challenger, challenger_totals, monitor, verdict
from rolling_regret.workdir.migrate import format2_monitor

EXHAUSTIVE = pytest.mark.exhaustive
WINDOW = 400
SQUARED = rr.Linear("squared", 4)


def numbers():
    """Returns features, the logged means, noise, and flags of the second half."""
    rng = np.random.default_rng(1)
    features = rng.normal(size=(8000, 4))
    return features, features[:, 3] / 2, rng.normal(size=8000), np.arange(8000) >= 4000


def period(number, is_lasting):
    """A period that is stale with a lasting gain, or has no gain at all."""
    gain = 30.0 if is_lasting else 0.0
    return challenger.AuditPeriod(
        start=number * WINDOW,
        loss=100.0,
        weight=float(WINDOW),
        recoverable=gain,
        standard_error=1.0,
        stale=is_lasting,
        time=np.nan,
        end_time=np.nan,
        refit_losses=np.full(len(challenger.CADENCES), 100 - gain),
    )


def finding(kind, column):
    return monitor_records.Finding(
        column, kind=kind, since=0, date=None, measure="", rows=1, predicted=0.0, observed=1.0
    )


@EXHAUSTIVE
@pytest.mark.parametrize("seed", range(len(logs.KINDS)), ids=logs.KINDS)
def test_a_right_model_is_never_degraded(seed):
    assert "degraded" not in {x.verdict for x in logs.monitor_log(**logs.right_log(seed, width=2))}


@pytest.mark.parametrize(
    "kind", ["counts", *(pytest.param(x, marks=EXHAUSTIVE) for x in ("claims", "balanced"))]
)
def test_rare_events_and_weights_that_follow_the_label_leave_periods_fresh(kind):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(40_000, 2))
    rate = 0.1 if kind == "balanced" else 0.005
    labels = rng.poisson(rate, 40_000).clip(max=1)
    if kind == "counts":
        model = rr.Linear("poisson", 2)
        predicted = rate
        data = (features, labels)
    elif kind == "claims":
        model = rr.Linear("squared", 2)
        predicted = 5
        data = (features, labels * rng.exponential(1000, 40_000))
    else:
        model = rr.Linear("logistic", 2, 2)
        predicted = labels.mean()
        data = (features, labels, 1 + 8 * labels)
    assert rr.audit(np.full(40_000, predicted), model, data, 200).stale.mean() <= 0.01


def test_a_drift_in_the_product_of_two_columns():
    x, mean, noise, later = numbers()
    labels = mean + noise + 2 * later * x[:, 0] * x[:, 1]
    audit = logs.monitor_log(SQUARED, mean, (x, labels), WINDOW)[-1]
    first = audit.findings[0]
    assert (audit.verdict, first.column, first.within.column) == ("degraded", "x0", "x1")
    assert abs(first.since - 4000) <= WINDOW


def test_three_times_the_noise_is_a_change():
    x, mean, noise, later = numbers()
    labels = mean + noise * (1 + 2 * later)
    audit = logs.monitor_log(SQUARED, mean, (x, labels), WINDOW)[-1]
    assert (audit.verdict, audit.findings[0].since) == ("degraded", 4000)


@EXHAUSTIVE
def test_skewed_noise_under_hubers_loss_is_no_change():
    x, mean, noise, _ = numbers()
    labels = mean + np.exp(noise) - np.exp(0.5)
    assert logs.monitor_log(rr.Linear("huber", 4), mean, (x, labels), WINDOW)[-1].verdict == "fine"


def test_a_workdir_without_the_sums_begins_them_where_it_stopped():
    x, mean, noise, later = numbers()
    scope = logs.make_scope(SQUARED, WINDOW)
    metric = monitor.metric(scope)
    # An audit of format 1 that stopped after two periods, and totals that count none of them.
    (fresh,) = metric.init()
    old = serialise.to_arrays(fresh.audit, "audit/0/0")
    old |= {"audit/0/0/position": np.array(2 * WINDOW), "audit/0/0/held": np.zeros((0, 12))}
    old |= {"audit/0/1/periods": np.array(0), "audit/0/1/sums": np.zeros(15)}
    old |= {f"audit/0/1/{x}": np.full(15, np.nan) for x in ("worst", "latest", "first_stale")}
    state = serialise.from_arrays(format2_monitor.upgrade(old, scope), [fresh], "monitor")

    labels = mean + noise + 2 * later * (x[:, 0] > 1.2)
    series = []
    for samples, _ in logs.replay(SQUARED, mean, (x, labels), WINDOW):
        if samples.first >= 2 * WINDOW:
            state, ended = metric.update(state, samples)
            series += ended
    (fields,), _ = metric.result(state, "full")
    first = fields["audit"].findings[0]
    assert (fields["audit"].verdict, first.column) == ("degraded", "x0")
    assert first.course.start[0] == 2 * WINDOW and abs(first.since - 4000) <= WINDOW
    assert monitor.periods_of(base.merge_series(series)[0])[-1] == fields["audit"].latest


@pytest.mark.parametrize(
    ("lasting", "kind"),
    [
        ("------+", None),
        ("------++", "suspected"),
        ("------++++", "degraded"),
        ("---++++", None),  # Too few periods came before.
        ("--+---++++", None),  # It has happened before.
        ("------++++-", None),
    ],
)
def test_a_streak_of_lasting_gains_is_a_drift(lasting, kind):
    totals = challenger_totals.RunningTotals()
    for number, sign in enumerate(lasting):
        totals = challenger_totals.update(totals, period(number, sign == "+"))
    drift = challenger_totals.find_drift(totals, WINDOW)
    assert (drift and drift.kind) == kind
    if drift:
        assert (drift.since, drift.rows) == (6 * WINDOW, lasting.count("+") * WINDOW)
        assert (drift.predicted, drift.observed) == (70 / WINDOW, 100 / WINDOW)


@pytest.mark.parametrize(
    ("drift", "in_slices", "doubt", "expected", "columns"),
    [
        (None, [], None, "fine", []),
        (None, [], "too few", "undecided", []),
        (None, ["miscalibrated"], None, "miscalibrated", ["x0"]),
        (None, ["suspected", "miscalibrated"], None, "undecided", ["x0", "x1"]),
        (None, ["suspected", "degraded"], "too few", "degraded", ["x1", "x0"]),
        ("degraded", ["miscalibrated"], None, "degraded", [None, "x0"]),
        ("degraded", ["suspected"], None, "undecided", ["x0"]),
        ("suspected", [], None, "undecided", [None]),
    ],
)
def test_the_verdict(drift, in_slices, doubt, expected, columns):
    totals = challenger_totals.update(challenger_totals.RunningTotals(), period(0, False))
    findings = [finding(kind, f"x{index}") for index, kind in enumerate(in_slices)]
    audit = verdict.decide(
        challenger_totals.summarise(totals),
        drift and finding(drift, None),
        verdict.SliceReport(findings, doubt),
    )
    assert (audit.verdict, [x.column for x in audit.findings]) == (expected, columns)
    assert (audit.cause is not None) == (expected == "undecided")
