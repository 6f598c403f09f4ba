import numpy as np
import pytest

import rolling_regret as rr
from experiments import logs
from rolling_regret._core import serialise
from rolling_regret.monitoring import cusum, slices

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize("seed", range(len(logs.KINDS)), ids=logs.KINDS)
def test_a_right_model_is_never_degraded(seed):
    assert "degraded" not in {x.verdict for x in logs.audited(**logs.right_log(seed, width=2))}


@pytest.mark.parametrize("kind", ["counts", "claims", "balanced"])
def test_rare_events_and_weights_that_follow_the_label_leave_periods_fresh(kind):
    rng = np.random.default_rng(0)
    features, rate = rng.normal(size=(40_000, 2)), 0.1 if kind == "balanced" else 0.005
    labels = rng.poisson(rate, 40_000).clip(max=1)
    model, predicted, rest = rr.Linear("poisson", 2), rate, [labels]
    if kind == "claims":
        model, predicted, rest = (
            rr.Linear("squared", 2),
            5,
            [labels * rng.exponential(1000, 40_000)],
        )
    if kind == "balanced":
        model, predicted, rest = (
            rr.Linear("logistic", 2, 2),
            labels.mean(),
            [labels, 1 + 8 * labels],
        )
    assert rr.audit(np.full(40_000, predicted), model, (features, *rest), 200).stale.mean() <= 0.01


def drifting(change, loss="squared"):
    rng = np.random.default_rng(1)
    x, later = rng.normal(size=(8000, 4)), np.arange(8000) >= 4000
    mean = x[:, 3] / 2
    labels = change(x, mean, rng.normal(size=8000), later)
    labels, mean = (
        (rng.poisson(np.exp(labels)), np.exp(mean)) if loss == "poisson" else (labels, mean)
    )
    return logs.audited(rr.Linear(loss, 4), mean, (x, labels), 400)[-1]


def test_a_drift_in_the_product_of_two_columns():
    audit = drifting(lambda x, mean, noise, later: mean + noise + 2 * later * x[:, 0] * x[:, 1])
    first = audit.findings[0]
    assert (audit.verdict, first.column, first.within.column) == ("degraded", "x0", "x1")
    assert abs(first.since - 4000) <= 400


def test_a_band_of_counts():
    audit = drifting(lambda x, mean, _, later: mean + later * (x[:, 2] > 1.2), "poisson")
    (found,) = audit.findings
    assert (audit.verdict, found.column, found.range[1]) == ("degraded", "x2", None)


def test_more_noise_or_skewed_noise_under_hubers_loss_is_no_change():
    assert drifting(lambda x, mean, noise, later: mean + noise * (1 + 2 * later)).verdict == "fine"
    skewed = drifting(lambda x, mean, noise, _: mean + np.exp(noise) - np.exp(0.5), "huber")
    assert skewed.verdict == "fine"


def test_the_sums_are_a_cusum_of_likelihood_ratios_and_do_not_grow():
    rng, sizes = np.random.default_rng(0), []
    parts = slices.of(rng.normal(size=(500, 2)), np.zeros(2, bool), paired=False)
    state, expected = cusum.init(len(parts.pairs), 1), np.zeros(len(cusum.SHIFTS))
    for period in range(200):
        p = rng.uniform(0.1, 0.9, (5, 1))
        y = rng.random((5, 1)) < p
        shifted = 1 / (1 + (1 - p) / p * np.exp(-cusum.SHIFTS))
        gains = np.log(np.where(y, shifted / p, (1 - shifted) / (1 - p))).sum(axis=0)
        gains = np.minimum(gains / state.dispersion[0, 0], cusum.BURST_SHARE * state.threshold)
        expected = np.maximum(expected + gains, 0)
        state = cusum.update(state, "share", parts, rng.normal(size=(5, 2)), p, y)
        np.testing.assert_allclose(state.cusums[:, 0, 0], expected, atol=1e-9)
        assert state.stretches[:, cusum.ROWS, 0, 0].sum() == 5 * (period + 1)
        sizes.append(sum(x.size for x in serialise.to_arrays(state).values()))
    assert max(sizes) == max(sizes[:48])


def test_a_clear_fault_is_not_fine_while_it_is_too_new_for_an_alarm():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 2))
    odds = x[:, 0] - 1 + 1.5 * (x[:, 1] > 0.7) * (np.arange(6000) >= 5000)
    labels = 1 * (rng.random(6000) < 1 / (1 + np.exp(-odds)))
    logged = 1 / (1 + np.exp(1 - x[:, 0]))
    audit = logs.audited(rr.Linear("logistic", 2, 2), logged, (x, labels), 500)[-1]
    assert audit.verdict == "undecided"
    assert (audit.findings[0].kind, audit.findings[0].column) == ("suspected", "x1")
