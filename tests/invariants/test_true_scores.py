"""Scores are of the true labels, in the user's units. No metric sees clipping or scaling."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.invariants import runs, tables


def sum_windows(values):
    return sliding_window_view(values, runs.WINDOW).sum(axis=1)


@runs.on_every_learner
def test_scores_are_those_of_the_predictions_and_the_files_labels(command, team, kind, seed):
    table = tables.make_table(kind, seed)
    labels = table.samples.y.to_numpy()
    last_labels = table.find_last_labels()
    # Nothing could predict a series' first label, so it counts in no figure.
    is_scored = ~np.isnan(last_labels) | (not table.has_default_lags)
    last_label_errors = (labels - np.nan_to_num(last_labels))[is_scored] ** 2

    for run in runs.run_table(command, table, team):
        curve = run.curve()
        predictions = runs.read_predictions(run)
        rows = slice(len(predictions))
        scored = is_scored[rows]
        np.testing.assert_array_equal(curve["label"][scored], labels[rows][scored], run.learner)

        squares = np.where(scored, (labels[rows] - predictions) ** 2, 0)
        sums = sum_windows(squares)
        means = sums / sum_windows(scored)
        windows = slice(len(sums))
        np.testing.assert_allclose(
            curve["window_loss"][windows], sums / 2, rtol=1e-3, err_msg=run.learner
        )
        np.testing.assert_allclose(curve["error"][windows], means, rtol=1e-3, err_msg=run.learner)

        # The predictions within the last window are not stored, so that window stands for them.
        mean = (squares[:-1].sum() + 2 * curve["window_loss"][-1]) / is_scored.sum()
        worst = max(sums.max() / 2, curve["window_loss"][len(sums) :].max())
        summary = run.summary
        assert summary["error"]["mean"] == pytest.approx(mean, rel=1e-4)
        mean_weight = summary.get("mean_weight", 1)
        assert summary["mean_loss"] == pytest.approx(mean_weight * mean / 2, rel=1e-4)
        assert summary["worst_loss"]["value"] == pytest.approx(worst, rel=1e-4)
        baseline = summary["baselines"]["last_label"]["mean"]
        assert baseline == pytest.approx(last_label_errors.mean(), rel=1e-4)
