import numpy as np
import pytest

from rolling_regret._core import serialise
from rolling_regret.evaluation import measures, scoreboard
from rolling_regret.workdir import curves

PLAN = scoreboard.Plan(runs=(3, 5), window=50, burn_in=100, stride=7, regret=None)
SERIES = np.random.default_rng(0).random((6, 9000))
SERIES[0, :20] = 100  # Within the burn-in.


def played(cuts):
    state, parts = scoreboard.init(PLAN), []
    for series in np.split(SERIES, cuts, axis=1):
        state, rows = scoreboard.update(PLAN, state, series[:2], series[2:], None)
        state = serialise.from_arrays(serialise.to_arrays(state), scoreboard.init(PLAN))
        parts += rows
    scores, rows = scoreboard.standing(PLAN, state, quick=False)
    return scores, curves.concatenated([*parts, rows])


def test_scores_and_curves_are_those_of_the_windows_summed_one_by_one():
    sums = np.lib.stride_tricks.sliding_window_view(SERIES, 50, axis=1).sum(axis=2)
    worst = sums[:, 100:].max(axis=1)
    scores, rows = played([])
    for run, found in enumerate(scores):
        assert found.mean_loss == pytest.approx(SERIES[run].mean())
        assert found.worst_loss.value == pytest.approx(worst[run])
        assert found.worst_loss.start == 100 + sums[run, 100:].argmax()
        assert found.error.worst == pytest.approx(worst[2 + run] / 50)
        assert found.baselines["running_guess"].mean == pytest.approx(SERIES[5].mean())
    columns = dict(zip(curves.COLUMNS, rows.values, strict=True))
    np.testing.assert_allclose(columns["window_loss"], sums[:2, ::7])
    np.testing.assert_allclose(columns["last_label_error"][1], sums[4, ::7] / 50)
    assert np.isnan(columns["running_max"][:, rows.starts < 100]).all()


def test_cuts_and_saves_change_no_bit():
    whole, cut = played([]), played([1, 4144, 4145, 8500])
    assert whole[0] == cut[0]
    np.testing.assert_array_equal(whole[1].values, cut[1].values)


def test_there_is_no_standing_before_a_window_after_the_burn_in():
    series = SERIES[:, :149]
    state, _ = scoreboard.update(PLAN, scoreboard.init(PLAN), series[:2], series[2:], None)
    assert scoreboard.standing(PLAN, state, quick=True) is None


def test_a_window_without_weight_has_no_coverage():
    rng = np.random.default_rng(1)
    plan = scoreboard.Plan((0,), 50, 0, 1, None, measures.Measure(quantile=0.2), weighted=True)
    covered, weights = rng.random((3, 5000)) < 0.2, rng.random(5000)
    weights[1000:1200] = 0
    chunk = (None, None, weights)
    state, _ = scoreboard.update(plan, scoreboard.init(plan), SERIES[:1, :5000], covered, chunk)
    (scores,), _ = scoreboard.standing(plan, state, quick=False)
    shares = {
        t: np.average(covered[0, t : t + 50], weights=weights[t : t + 50])
        for t in range(4951)
        if weights[t : t + 50].any()
    }
    assert scores.error.worst == pytest.approx(max(shares.values(), key=lambda x: abs(x - 0.2)))
    assert scores.error.worst == pytest.approx(shares[scores.error.start])
