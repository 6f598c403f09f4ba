import numpy as np
import pytest

import rolling_regret as rr
from rolling_regret._core import serialise
from rolling_regret.config.keys import Config
from rolling_regret.data.batch import Batch
from rolling_regret.data.schema import Schema
from rolling_regret.experiment import catalogue
from rolling_regret.metrics import base, scores
from rolling_regret.scan import step
from tests.test_project import ROOT

RNG = np.random.default_rng(0)
LOSSES, PREDICTIONS, LABELS = RNG.random((2, 9000)), RNG.random((2, 9000)), RNG.random(9000)
LOSSES[0, :20] = 100  # Within the burn-in.


def played(cuts, loss="squared", weights=None, burn_in=100):
    """Two runs' scores and curves. The states are stored and restored after each chunk."""
    config, model = Config.of({"window": 50, "burn_in": burn_in, "stride": 7}), rr.Linear(loss, 1)
    runs = [base.ScoredRun(index, "ogd", "ogd", 0.1, config, model) for index in (3, 5)]
    fields, series = [], []
    for metric in catalogue.metrics_of(base.Scope(runs, Schema(1))).values():
        state = metric.init()
        for rows in np.split(np.arange(9000), cuts):
            batch = Batch(
                np.cos(rows[:, None]), LABELS[rows], None if weights is None else weights[rows]
            )
            outputs = list(map(step.Outputs, LOSSES[:, rows], PREDICTIONS[:, rows], [None] * 2))
            raw = np.cos(rows[batch.weights_or_ones > 0, None])
            samples = base.Samples(batch, outputs, None, np.zeros(len(rows) + 1, int), raw)
            state, settled = metric.update(state, samples)
            state = serialise.from_arrays(serialise.to_arrays(state), metric.init())
            series += settled
        own, unsettled = metric.result(state, "full")
        fields.append(own)
        series += unsettled
    return list(map(scores.Scores.of, zip(*fields, strict=True))), *base.merge_series(series)


def sums(values):
    return np.lib.stride_tricks.sliding_window_view(values, 50, axis=-1).sum(axis=-1)


def test_scores_and_curves_are_those_of_the_windows_summed_one_by_one():
    found, series = played([])
    last_label = (LABELS - np.append(0, LABELS[:-1])) ** 2
    for run, losses, errors in zip(
        found, sums(LOSSES), sums((PREDICTIONS - LABELS) ** 2), strict=True
    ):
        assert run.worst_loss.value == pytest.approx(losses[100:].max())
        assert run.worst_loss.start == 100 + losses[100:].argmax()
        assert run.error.worst == pytest.approx(errors[100:].max() / 50)
        assert run.baselines["last_label"].mean == pytest.approx(last_label.mean())
    assert [run.mean_loss for run in found] == pytest.approx(LOSSES.mean(axis=1))
    np.testing.assert_allclose(series.columns["window_loss"], sums(LOSSES)[:, ::7])
    np.testing.assert_allclose(series.columns["last_label_error"][1], sums(last_label)[::7] / 50)
    assert not np.isfinite(series.columns["running_max"][:, series.starts < 100]).any()


def test_cuts_and_saves_change_no_bit():
    whole, cut = played([]), played([1, 4144, 4145, 8500])
    assert whole[0] == cut[0]
    np.testing.assert_equal(whole[1].columns, cut[1].columns)


def test_a_window_without_weight_has_no_coverage():
    weights, covered = np.random.default_rng(1).random(9000), PREDICTIONS[0] >= LABELS
    weights[1000:1200] = 0
    error = played([], rr.losses.Pinball(0.6), weights, burn_in=0)[0][0].error
    shares = {
        t: np.average(covered[t : t + 50], weights=weights[t : t + 50])
        for t in range(8951)
        if weights[t : t + 50].any()
    }
    assert error.worst == pytest.approx(max(shares.values(), key=lambda x: abs(x - 0.6)))
    assert error.worst == pytest.approx(shares[error.start])


def test_the_architectures_new_metric_is_stored_resumed_and_reported(command, monkeypatch):
    names, page = {}, (ROOT / "docs/architecture.md").read_text()
    exec(page.split("```python")[1].split("```")[0], names)
    monkeypatch.setitem(catalogue.METRICS, "absolute_error", names["metric"])
    settings = {"data__generator": "teacher", "learners": "ogd", "step_sizes": 0.1, "window": 50}
    for limit in (100, 200):
        (run,) = command(data__limit=limit, model__intercept=False, **settings)["runs"]
    features, labels = data = rr.streams.generate("teacher").take(200).arrays()
    made = rr.run(rr.ogd(0.1), rr.Linear("squared", features.shape[1]), data).predictions
    assert run["metrics"]["absolute_error"]["mean"] == pytest.approx(np.abs(made - labels).mean())
    assert "Its absolute_error was" in command.read_page()
    curve = rr.load("out").best.curve()["absolute_error"]
    np.testing.assert_allclose(curve, sums(np.abs(made - labels))[::5] / 50, rtol=1e-5)
