import numpy as np
import pytest

import rolling_regret as rr
from rolling_regret.experiment import training
from rolling_regret.metrics import divergence

MODEL = rr.Linear("squared", 1)


def by_definition(losses, initial):
    since, total, initial_total = None, 0.0, 0.0
    for sample, (loss, at_start) in enumerate(zip(losses, initial, strict=True)):
        total, initial_total = total + loss, initial_total + at_start
        if np.isfinite(total) and not 0 < 1e6 * initial_total < total:
            since = None
        elif since is None:
            since = sample
    return since


@pytest.mark.parametrize("cuts", [[], [1, 2, 2, 17], range(1, 40)])
def test_random_runs_follow_the_definition_however_they_are_cut(cuts):
    rng = np.random.default_rng(0)
    labels = 2.0 ** np.minimum(np.arange(40) - 12, 0)
    losses = 10 ** rng.normal(0, 3, (200, 40))
    losses[0, 30], losses[1, 0] = np.nan, np.inf
    data = [(np.ones((len(part), 1)), part) for part in np.split(labels, list(cuts))]
    expected = [by_definition(row, labels**2 / 2) for row in losses]
    assert 20 < expected.count(None) < 180 and len(set(expected)) > 10
    assert rr.evaluation.diverged_at(losses, MODEL, data) == expected


def test_the_yardstick_is_the_initial_weights():
    data, losses = (np.ones((3, 1)), np.ones(3)), [1.0, 1e7, 1.0]
    assert rr.evaluation.diverged_at(losses, MODEL, data) == 1
    assert rr.evaluation.diverged_at(losses, MODEL, data, params=np.full((1, 1), 100.0)) is None
    with pytest.raises(rr.InputError, match="2 losses"):
        rr.evaluation.diverged_at(losses[:2], MODEL, data)


def test_a_total_that_has_overflowed_stays_flagged():
    ones = np.ones((1, 3))
    state, flags = divergence.update(divergence.init(1), np.array([[1, 1e308, 1e308]]), ones, 0)
    assert flags.tolist() == [[False, False, True]]
    assert divergence.update(state, ones, ones, 3)[1].all()


def test_probes_lie_at_fixed_places():
    found = [(100 + end, is_probe) for end, is_probe in training._cut_at_probes(100, 500)]
    assert found == [(128, True), (192, True), (256, True), (384, True), (512, True), (600, False)]
    assert list(training._cut_at_probes(128, 64)) == [(64, True)]
