"""`rr.audit` and `rr.Auditor`: the challenger alone."""

import numpy as np
import pytest
from scipy import sparse

import rolling_regret as rr
from experiments import audit as logs
from rolling_regret.monitoring import challenger

EXHAUSTIVE = pytest.mark.exhaustive


@pytest.mark.parametrize("loss", logs.LOSSES)
@pytest.mark.parametrize(
    "width",
    [pytest.param(width, marks=EXHAUSTIVE) if width > 5 else width for width in logs.WIDTHS],
)
def test_a_right_model_is_not_called_stale_and_a_drifted_one_soon_is(loss, width):
    stale = [
        logs.generate_log(loss, width, kind, seed=0, periods=6).audit().stale
        for kind in logs.HARDSHIPS
    ]
    assert np.size(stale) == 24 and not np.any(stale)
    verdict, shares = logs.measure_recovery(
        logs.generate_log(loss, width, "drift", seed=0, periods=6)
    )
    assert verdict[:2].any() and (width > 50 or 0.7 <= shares[1] <= 1.05)


@EXHAUSTIVE
def test_errors_that_persist_are_no_staleness_if_their_labels_come_too_late_to_help():
    labels = np.repeat(np.random.default_rng(0).normal(size=1000), 20)
    arguments = np.zeros(20_000), rr.Linear("squared", 1), (np.ones((20_000, 1)), labels)
    assert rr.audit(*arguments).stale.all()
    assert not rr.audit(*arguments, label_delay=20).stale.any()


def test_it_sees_only_labels_that_have_arrived():
    log = logs.generate_log("squared", 5, "drift", seed=1, periods=2)
    (features, labels), delay = log.data, 50
    # Sample 949 counts in its own period, and its label comes just in time for sample 1,000.
    changed = np.where(np.arange(2000) == 1000 - delay - 1, 1e3, labels)
    before, after = (
        rr.audit(log.predictions, log.model, (features, y), 10, delay).recoverable
        for y in (labels, changed)
    )
    assert np.flatnonzero(before != after)[:2].tolist() == [94, 100]


def test_losses_are_the_logged_ones_and_chunks_and_restoring_change_nothing():
    log = logs.generate_log("logistic", 5, "drift", seed=2, periods=3)
    weights = np.random.default_rng(0).random(3000)
    data, p = (*log.data, weights), log.predictions
    whole = rr.audit(p, log.model, data, 700, label_delay=9)
    expected = -weights * np.log(np.where(data[1], p, 1 - p))
    np.testing.assert_allclose(whole.loss, expected[:2800].reshape(4, 700).sum(axis=1), rtol=1e-6)
    assert whole.start.tolist() == [0, 700, 1400, 2100]
    first, second = (rr.Auditor(log.model, 700, 9) for _ in range(2))
    assert not len(first.update(p[:699], [x[:699] for x in data]).stale)
    assert len(first.update(p[699:700], [x[699:700] for x in data]).stale) == 1
    with pytest.raises(rr.InputError, match="Sample 700 "):
        first.update([np.nan], [x[:1] for x in data])
    second.restore(first.to_arrays())
    rest = second.update(np.column_stack([1 - p, p])[700:], [x[700:] for x in data])
    assert rest.recoverable.tolist() == whole.recoverable[1:].tolist()
    with pytest.raises(rr.InputError, match="not that of an auditor like this"):
        rr.Auditor(log.model, 701, 9).restore(first.to_arrays())


def test_all_cadences_are_first_refitted_together_and_then_each_at_its_own():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(4000, 1)), np.repeat([5, -5], [1000, 3000]) + rng.normal(size=4000)
    found = rr.audit(np.zeros(4000), rr.Linear("squared", 1), data, 500)
    for cadence, first_to_gain in ((1, 3), (2, 3), (4, 5)):
        losses = found.refitted[cadence]
        assert losses[0] == pytest.approx(found.loss[0]) and losses[1] < found.loss[1] / 10
        assert (losses[2:first_to_gain] > 3 * found.loss[2]).all() and losses[
            first_to_gain
        ] < 2 * found.loss[2]


@pytest.mark.parametrize(
    "kind",
    [
        "sparse",
        *(pytest.param(x, marks=EXHAUSTIVE) for x in ("classes", "poisson", "pinball")),
        "outputs",
    ],
)
def test_other_problems(kind):
    rng = np.random.default_rng(0)
    x, late = rng.normal(size=(1500, 2)), np.arange(1500) >= 1000
    effect, noise = late * x[:, 0], rng.normal(size=1500)
    model, predictions, labels = {
        "classes": (
            rr.Linear("logistic", 2, 3),
            np.full((1500, 3), 1 / 3),
            (rng.gumbel(size=(1500, 3)) + effect[:, None] * [2, 0, -2]).argmax(axis=1),
        ),
        "poisson": (rr.Linear("poisson", 2), np.full(1500, 3), rng.poisson(3 * np.exp(effect))),
        "pinball": (
            rr.Linear(rr.losses.Pinball(0.9), 2),
            np.full(1500, 1.2816),
            noise + 2 * effect,
        ),
        "outputs": (
            rr.Linear("squared", 2, num_outputs=2),
            0 * x,
            np.c_[noise, x[::-1, 1] + effect],
        ),
        "sparse": (rr.Linear("squared", 5000), np.zeros(1500), noise + 2 * effect),
    }[kind]
    x = (
        sparse.hstack([sparse.csr_array(x), sparse.csr_array((1500, 4998))])
        if kind == "sparse"
        else x
    )
    assert rr.audit(predictions, model, (x, labels), 500).stale.tolist() == [False, False, True]


def test_the_standard_error_allows_for_neighbours_that_share_their_luck():
    gains = np.repeat(np.random.default_rng(0).normal(size=400), 25)
    assert challenger.judge_gains(gains, 24, 1).standard_error == pytest.approx(
        25 * 400**0.5, rel=0.1
    )
    assert challenger.judge_gains(gains, 0, 1).standard_error == pytest.approx(100, rel=0.1)


@pytest.mark.parametrize(
    ("predictions", "model", "cause"),
    [
        ([0.5] * 4, rr.Linear("hinge", 1, 2), "judged by the logistic loss"),
        ([0.5, 0.5, 50, 0.5], rr.Linear("logistic", 1, 2), r"Sample 2 .* 50.* from 0 to 1"),
        ([0.5] * 4, rr.Linear("logistic", 1, 3), "a probability for each class"),
        ([[0.5, 0.6]] * 4, rr.Linear("logistic", 1, 2), "sum to 1"),
        ([0.5] * 3, rr.Linear("squared", 1), "3 predictions, and more samples"),
        ([0.5] * 5, rr.Linear("squared", 1), "5 predictions of 4"),
        (list("abcd"), rr.Linear("squared", 1), "must be numbers"),
        ([0.5] * 4, rr.Linear("squared", 1, l2=1), "no weights to penalise"),
    ],
)
def test_mistakes(predictions, model, cause):
    with pytest.raises(rr.InputError, match=cause):
        rr.audit(predictions, model, (np.ones((4, 1)), np.ones(4)), window=2)
