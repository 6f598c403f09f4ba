"""`self_tuning` against the best step size in hindsight, in any units and after outliers."""

import numpy as np
import pytest

import rolling_regret as rr
from experiments import common
from tests.cases import exhaustive
from tests.optimizers.cases import generate


@pytest.mark.parametrize(
    "name", [exhaustive("abrupt_classes"), exhaustive("gradual_classes"), "recurring_regression"]
)
def test_keeps_up_with_the_best_step_in_hindsight(name):
    data = generate(name)
    best = min(common.tune_step_size(rule, data, 1000)[0] for rule in (rr.ogd, rr.convg_adam))
    assert common.worst_loss(rr.self_tuning(1000), data, 1000) <= 1.15 * best


def test_the_scale_of_the_data_does_not_matter():
    features, labels = generate("gradual_regression")
    model = rr.Linear("squared", 11)
    plain = rr.run(rr.self_tuning(), model, (features, labels)).losses
    scaled = rr.run(rr.self_tuning(), model, (features / 1024, labels * 4096)).losses
    assert scaled.mean() / 4096**2 == pytest.approx(plain.mean(), rel=0.02)


def test_recovers_from_a_huge_sample():
    features, labels = generate("gradual_regression")
    model = rr.Linear("squared", 11)
    clean = rr.run(rr.self_tuning(), model, (features, labels)).losses
    features = features.copy()
    labels = labels.copy()
    features[3000] *= 1e4
    labels[3500] = 1e6
    spiked = rr.run(rr.self_tuning(), model, (features, labels)).losses
    assert spiked[7000:].mean() < 1.2 * clean[7000:].mean()


def test_stays_in_its_domain():
    data = generate("gradual_regression")
    result = rr.run(rr.self_tuning(domain=rr.Box(0.1)), rr.Linear("squared", 11), data)
    assert np.abs(result.params).max() == pytest.approx(0.1, abs=1e-3)
