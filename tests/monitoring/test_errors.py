"""The size of the errors, blank inputs, times and new slices, by the cumulative sums alone."""

import numpy as np
import pytest
from scipy import special
from sklearn import metrics

import rolling_regret as rr
from experiments import logs
from rolling_regret.monitoring import cusum_detector, cusum_findings, error_sizes
from rolling_regret.report import verdicts

WINDOW = 200
COUNT = 20 * WINDOW
START = 10 * WINDOW
ROW = np.arange(COUNT)
LATER = ROW >= START


def draw(seed=0):
    rng = np.random.default_rng(seed)
    return rng, rng.normal(size=(COUNT, 2)), rng.normal(size=COUNT)


def reports(x, predictions, labels, spacing=None, categories=None, loss="squared"):
    """Returns what the sums show after each period."""
    model = rr.Linear(loss, x.shape[1], 2) if loss == "logistic" else rr.Linear(loss, x.shape[1])
    setup = cusum_detector.setup_of(logs.make_scope(model, WINDOW, 0, spacing, categories))
    state = cusum_detector.init(setup)
    result = []
    for samples, scores in logs.replay(model, predictions, (x, labels), WINDOW, 0, spacing):
        state = cusum_detector.update(setup, state, samples, scores)
        result.append(cusum_findings.report(setup, state))
    return result


def is_ever_degraded(*arguments, **options):
    return any(x.kind == "degraded" for r in reports(*arguments, **options) for x in r.findings)


@pytest.mark.parametrize("loss", ["squared", "pinball"])
def test_errors_that_grow_are_degraded_since_then(loss):
    _, x, noise = draw()
    errors = noise * np.where(LATER, 5, 1)
    (found,) = reports(x, x[:, 0], x[:, 0] + errors, loss=loss)[-1].findings
    assert (found.kind, found.column, found.since) == ("degraded", None, START)
    # The usual size is the normal's 90% quantile, which the noisiest slice exceeds a little.
    expected = np.mean(abs(errors[LATER]) > 1.5 * 1.645)
    assert found.is_limit and expected - 0.08 < found.observed <= expected + 0.01


def test_errors_that_grow_in_one_category_are_found_there_and_can_recover():
    rng, x, noise = draw()
    is_b = rng.random(COUNT) < 0.2
    is_struck = is_b & (ROW >= 6 * WINDOW) & (ROW < 13 * WINDOW)
    x = np.column_stack([x, ~is_b, is_b])
    found = reports(x, x[:, 0], x[:, 0] + noise * (1 + 5 * is_struck), categories={"c": ("a", "b")})
    (first,) = found[12].findings
    assert (first.kind, first.column, first.value) == ("degraded", "c", "b")
    assert not found[-1].findings and 13 * WINDOW <= found[-1].degraded_until <= 17 * WINDOW


@pytest.mark.parametrize("case", ["shrinks", "season", "bursts", "level", "mix", "tails"])
def test_what_a_right_models_noise_may_do(case):
    rng, x, noise = draw()
    mean = x[:, 0]
    if case == "level":
        mean = np.exp(x[:, 0] / 4) * np.where(LATER, 8, 1)
    elif case == "mix":
        x[:, 1] = rng.random(COUNT) < np.where(LATER, 0.8, 0.05)
    scale = {
        "shrinks": np.where(LATER, 0.1, 1),
        "season": 1 - np.cos(2 * np.pi * ROW / COUNT) / 2,
        "bursts": np.where(ROW // WINDOW % 6 == 5, 10, 1),
        "level": mean / 10,
        "mix": 1 + 7 * x[:, 1],
        "tails": 1 / abs(rng.normal(size=COUNT)),
    }[case]
    assert not is_ever_degraded(x, mean, mean + noise * scale)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("is_word", [False, True])
def test_an_input_that_goes_blank_is_named(loss, is_word):
    _, x, noise = draw()
    effect = np.sign(x[:, 1])
    is_blank = LATER & (ROW % 2 == 0)
    labels = effect + noise * 0.7
    predictions = np.where(is_blank, 0, effect)
    if loss == "logistic":
        labels = 1 * (labels > 0)
        predictions = special.ndtr(predictions / 0.7)
    categories = None
    if is_word:
        categories = {"c": ("a", "b")}
        x = np.column_stack([x[:, 0], (effect < 0) & ~is_blank, (effect > 0) & ~is_blank])
    else:
        x[is_blank, 1] = np.nan
    (found,) = reports(x, predictions, labels, categories=categories, loss=loss)[-1].findings
    column = "c" if is_word else "x1"
    assert (found.kind, found.column, found.value) == ("degraded", column, "(missing)")
    assert found.since == START and verdicts._say_where(found) == f"where {column!r} is blank"


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("case", ["always", "harmless"])
def test_blanks_that_are_no_fault(loss, case):
    rng, x, noise = draw()
    labels = 2 * x[:, 0] + noise
    is_unseen = (rng.random(COUNT) < 0.3) & (case == "always")
    predictions = np.where(is_unseen, 0, 2 * x[:, 0])
    if loss == "logistic":
        labels = 1 * (labels > 0)
        predictions = special.ndtr(predictions)
    x[is_unseen, 0] = np.nan
    x[LATER & (case == "harmless"), 1] = np.nan
    assert not is_ever_degraded(x, predictions, labels, loss=loss)


@pytest.mark.parametrize("filled_with", [0, -3])
def test_an_outage_that_is_over_is_no_finding(filled_with):
    _, x, noise = draw()
    labels = 3 * x[:, 0] + noise
    x[(ROW >= 6 * WINDOW) & (ROW < 12 * WINDOW), 0] = np.nan
    found = reports(x, 3 * np.nan_to_num(x[:, 0], nan=filled_with), labels)
    assert (found[11].findings[0].kind, found[11].findings[0].column) == ("degraded", "x0")
    assert not found[-1].findings


@pytest.mark.parametrize(("slope", "shift", "expected"), [(0.3, 0, True), (2, -3, False)])
def test_a_calibrated_model_that_loses_its_sharpness_and_one_whose_class_gets_rare(
    slope, shift, expected
):
    rng, x, _ = draw()
    chances = special.expit(np.where(LATER, slope * x[:, 0] + shift, 2 * x[:, 0]))
    labels = 1 * (rng.random(COUNT) < chances)
    assert is_ever_degraded(x, chances, labels, loss="logistic") == expected


def test_wrongly_ranked_pairs_are_one_less_the_auc():
    rng = np.random.default_rng(0)
    odds = rng.normal(size=500).round(1)
    labels = 1 * (rng.random(500) < special.expit(odds - 1))
    scores = np.column_stack([-odds / 2, odds / 2])
    reference = error_sizes.learn_classes(error_sizes.init(1, 0), scores, labels[:, None])
    auc = metrics.roc_auc_score(labels, odds)
    assert reference.misranked / reference.ranked == pytest.approx(1 - auc)


def test_a_lasting_error_at_two_hours_is_miscalibrated_at_both():
    _, x, noise = draw()
    labels = x[:, 0] + noise + 3 * (ROW % 24 == 18) - 3 * (ROW % 24 == 6)
    findings = reports(x, x[:, 0], labels, spacing=3600)[-1].findings
    assert {(x.kind, verdicts._say_where(x)) for x in findings} == {
        ("miscalibrated", "where the hour is 06:00"),
        ("miscalibrated", "where the hour is 18:00"),
    }


def test_a_weekday_whose_turn_had_not_come_is_not_new():
    _, x, noise = draw()
    labels = x[:, 0] + noise + (ROW // 48 % 7 == 5)  # The first period ends on a Friday.
    found = reports(x, x[:, 0], labels, spacing=1800)
    assert not any(x.kind == "degraded" for report in found for x in report.findings)
    (last,) = found[-1].findings
    assert (last.kind, verdicts._say_where(last)) == ("miscalibrated", "where the day is Saturday")


@pytest.mark.parametrize("seed", range(3))
def test_a_new_category_that_is_wrong_is_degraded_whatever_its_first_row_was(seed):
    rng, x, noise = draw(seed)
    start = 6 * WINDOW
    is_new = (start <= ROW) & (rng.random(COUNT) < 0.03)
    labels = x[:, 0] + noise + 3 * is_new
    is_new[start - 1] = True
    labels[start - 1] = x[start - 1, 0] + 0.1  # Too small to lift the sums off zero.
    x = np.column_stack([x, is_new, ~is_new])
    found = reports(x, x[:, 0], labels, categories={"region": ("new", "old")})
    assert not any(x.kind == "miscalibrated" for report in found for x in report.findings)
    first = found[-1].findings[0]
    assert (first.kind, first.column, first.value) == ("degraded", "region", "new")
