"""The losses' definitions and duals, and learning with weights and several outputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rolling_regret as rr
from rolling_regret._core import chunks
from rolling_regret.losses import base as losses
from tests import reference
from tests.scan.test_lazy_updates import DATA as WIDE
from tests.scan.test_run import cut, uneven_rows

RNG = np.random.default_rng(0)
SCORES, LABELS = RNG.uniform(0.1, 3, (2, 2, 200))
DEFINITIONS = {
    rr.losses.Pinball(0.9): lambda s, y: np.maximum(0.9 * (y - s), -0.1 * (y - s)),
    rr.losses.Huber(0.5): lambda s, y: np.where(
        abs(y - s) < 0.5, (y - s) ** 2 / 2, abs(y - s) / 2 - 1 / 8
    ),
    rr.losses.Poisson(): lambda s, y: np.exp(s) - y * s + y * np.log(y) - y,
    rr.losses.LogWealth(): lambda s, y: -np.log(s),
}


@pytest.mark.parametrize("loss", DEFINITIONS, ids=lambda loss: loss.name)
def test_values_gradients_and_planes(loss):
    define = DEFINITIONS[loss]
    with jax.enable_x64(True):
        scores, labels = jnp.array(SCORES), jnp.array(LABELS)
        np.testing.assert_allclose(loss.value(scores, labels), define(SCORES, LABELS).sum(axis=0))
        slopes = (define(SCORES + 1e-7, LABELS) - define(SCORES - 1e-7, LABELS)) / 2e-7
        np.testing.assert_allclose(loss.gradient(scores, labels), slopes, atol=1e-6)
        for dual, most in (
            (loss.dual_at(scores, labels), 1e-12),
            (loss.feasible(scores[::-1]), 99),
        ):
            plane = (loss.slope(dual, labels) * scores).sum(axis=0) + loss.dual_value(dual, labels)
            gaps = define(SCORES, LABELS).sum(axis=0) - np.asarray(plane)
            assert gaps.min() > -1e-12 and gaps.max() < most


def test_the_vectorised_logarithm_is_as_good_as_the_librarys():
    values = np.concatenate([np.geomspace(1e-307, 1e308, 9999), 1 + RNG.normal(size=9999) / 5, [1]])
    with jax.enable_x64(True):
        found = np.asarray(jax.jit(losses.vector_log)(values))
    assert (np.abs(found - np.log(values)) <= 4 * np.spacing(np.abs(np.log(values)))).all()


@pytest.mark.parametrize(
    ("loss", "l2", "data"),
    [
        ("logistic", 0.1, reference.random_data(0, 60, 4, 3)),
        ("logistic", 0.0, uneven_rows(60)),
        ("hinge", 0.0, cut(WIDE, 60)[0]),
    ],
    ids=["dense", "sparse", "coasting"],
)
def test_a_weight_multiplies_the_loss_but_not_the_penalty(loss, l2, data):
    counts = RNG.lognormal(size=60) * (np.arange(60) % 7 > 0)
    model, rule = rr.Linear(loss, data[0].shape[1], 3, l2), reference.ConvgAdam(0.01)
    rows, weights, expected = chunks.dense(data[0]), np.zeros(model.shape), []
    for row, label, count in zip(rows, data[1], counts, strict=True):
        value, gradient = reference.loss_and_gradient(loss, weights, row, label)
        expected.append(count * value + l2 / 2 * np.sum(weights**2))
        weights = rule.step(weights, count * gradient + l2 * weights)
    with jax.enable_x64(True):
        optimizer = rr.convg_adam(0.01)
        state = rr.init_state(optimizer, model)
        pure = rr.scan_stream(optimizer, model, state, (rows, data[1], counts))[1]
        for found in (rr.run(optimizer, model, (*data, counts)), pure):
            np.testing.assert_allclose(found.losses, expected, atol=1e-9)


def test_several_outputs_learn_as_each_would_alone():
    features, labels = RNG.normal(size=(50, 3)), RNG.normal(size=(50, 2))
    both = rr.run(rr.ogd(0.1), rr.Linear("squared", 3, num_outputs=2), (features, labels))
    alone = [reference.run(reference.OGD(0.1), "squared", (1, 3), features, y) for y in labels.T]
    np.testing.assert_allclose(both.losses, alone[0][0] + alone[1][0], rtol=1e-4)
    assert both.predictions.shape == (50, 2)


def test_experts_start_on_the_simplex():
    losses = RNG.uniform(size=(300, 3)) + np.array([0.3, 0, 0.3])
    result = rr.run(rr.ogd(0.1, rr.Simplex()), rr.Linear("linear", 3), (losses, np.ones(300)))
    assert result.losses[0] == pytest.approx(losses[0].mean()) and result.params[0, 1] > 0.8


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: rr.losses.Pinball(90), "quantile"),
        (lambda: rr.Linear(rr.losses.Poisson, 2), r"Poisson\(\)"),
        (lambda: rr.Linear("hinge", 2, 2, num_outputs=2), "not both"),
        (lambda: rr.Linear("poisson", 1).checked((np.ones((2, 1)), [1, -1])), "row 1"),
        (
            lambda: rr.Linear("huber", 1, num_outputs=3).checked((np.ones((2, 1)), [1, 2])),
            r"\(2, 3\)",
        ),
        (lambda: rr.Linear("huber", 1).checked((np.ones((2, 1)), [1, 2], [1, -1])), "at least 0"),
        (
            lambda: rr.window_optima(rr.Linear("log_wealth", 1), (np.zeros((2, 1)), [0, 0]), 2),
            "finite",
        ),
    ],
)
def test_mistakes_are_explained(call, cause):
    with pytest.raises(rr.InputError, match=cause):
        call()
