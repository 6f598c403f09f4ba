import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rolling_regret as rr
from rolling_regret import losses
from rolling_regret.models import base
from tests import reference


@pytest.mark.parametrize("loss", ["hinge", "logistic", "squared"])
def test_linear_losses_and_gradients(loss):
    rng = np.random.default_rng(0)
    model = rr.Linear(loss, 3, None if loss == "squared" else 4, l2=0.2)
    for scale, label in itertools.product((0, 1, 100), (0, 2)):  # At zero, the hinge has ties.
        weights, z = scale * rng.normal(size=model.shape), rng.normal(size=3)
        value, gradient = reference.loss_and_gradient(loss, weights, z, label, 0.2)
        found = model.evaluate(jnp.array(weights), z, label, None)
        assert float(found.loss) == pytest.approx(value, rel=1e-5)
        for ours in (found.gradient, jax.grad(model)(jnp.array(weights), z, label)):
            np.testing.assert_allclose(ours, gradient, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["hinge", "logistic", "squared"])
def test_every_dual_point_bounds_the_loss(name):
    loss, rng = losses.LOSSES[name], np.random.default_rng(1)
    scores, other = jnp.array(3 * rng.normal(size=(2, 4 if loss.classifies else 1, 500)))
    labels = jnp.array(rng.integers(0, 4, 500))

    def gap(dual):
        bound = (loss.slope(dual, labels) * scores).sum(axis=0) + loss.dual_value(dual, labels)
        return np.asarray(loss.value(scores, labels) - bound)

    assert gap(loss.feasible(other)).min() > -1e-4
    np.testing.assert_allclose(gap(loss.dual_at(scores, labels)), 0, atol=1e-4)


@pytest.mark.parametrize("algorithm", ["dnn_gd", "dnn_adam"])
@pytest.mark.parametrize(("activation", "units"), [("scalar", 1), ("per_unit", 3)])
def test_lemmas_3_and_4_by_enumeration(algorithm, activation, units):
    rng, rho = np.random.default_rng(2), 0.3
    model = rr.Network(2, algorithm, 3, activation, rho)
    w1, w2, z, teacher = rng.normal(size=3), rng.normal(size=(3, 2)), *rng.normal(size=(2, 2))
    params, y, error = {"w1": w1, "w2": w2}, rho * teacher @ z, (w1 @ w2 - teacher) @ z
    draws = np.array(list(itertools.product([False, True], repeat=2 * units))).reshape(-1, 2, units)
    chances = np.where(draws, rho, 1 - rho).prod(axis=(1, 2))
    equation_2 = ((draws * w1 * (w2 @ z)).sum(axis=2) - y).prod(axis=1) / 2
    assert chances @ equation_2 == pytest.approx(rho**2 / 2 * error**2)
    assert float(model(params, z, y)) == pytest.approx(chances @ equation_2, rel=1e-4)
    gradients = jax.vmap(lambda draw: model.evaluate(params, z, y, draw).gradient)(draws)
    for name, expected in {"w1": w2 @ z, "w2": np.outer(w1, z)}.items():
        mean = np.tensordot(chances, gradients[name], 1)
        np.testing.assert_allclose(mean, rho**2 * error * expected, rtol=1e-3)


def test_draws_pass_with_probability_rho_independently():
    keys = jax.random.split(jax.random.key(0), 20_000)
    draws = np.asarray(
        jax.vmap(rr.Network(2, "dnn_gd", 3, activation="per_unit", rho=0.3).draw)(keys)
    )
    np.testing.assert_allclose(draws.mean(axis=0), 0.3, atol=0.02)
    assert draws.all(axis=1).mean() == pytest.approx(0.09, abs=0.01)


@pytest.mark.parametrize("name", ["dnn_gd", "dnn_adam"])
def test_a_true_relu_network_starts_on_the_sphere_and_learns(name):
    features = np.random.default_rng(0).normal(size=(4000, 2))
    model = rr.Network(2, name, 16, "relu")
    result = rr.run(getattr(rr, name)(0.01), model, (features, np.abs(features[:, 0])))
    radii = [np.linalg.norm(x["w1"]) for x in (model.init(jax.random.key(1)), result.params)]
    assert radii[0] == pytest.approx(radii[1], rel=1e-5)
    assert result.losses[-500:].mean() < 0.01  # No linear function gets below 0.18.


def test_only_the_logistic_loss_gives_probabilities_whatever_a_loss_is_called():
    def logistic(scores, label):
        return -scores[label]

    assert rr.Linear("logistic", 2, 3, l2=0.1).has_probabilities
    np.testing.assert_allclose(base.class_probabilities(np.log([1, 3]), True), [0.25, 0.75])
    for loss in ("hinge", logistic):
        with pytest.raises(rr.InputError, match="no probabilities"):
            base.class_probabilities(np.zeros(3), rr.Linear(loss, 2, 3).has_probabilities)
