"""OGD, ConvgAdam and AdaBound against the paper's steps, and against optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rolling_regret as rr
from tests import reference

GRADIENTS = np.random.default_rng(0).normal(size=(60, 5)) * np.geomspace(10, 0.1, 60)[:, None]


def trajectory(optimizer, gradients):
    """Returns the weights after each of these gradients, from zero."""

    def step(carry, gradient):
        params, state = carry
        updates, state = optimizer.update(gradient, state, params)
        return (params + updates, state), params + updates

    zeros = jnp.zeros(gradients.shape[1])
    _, path = jax.lax.scan(step, (zeros, optimizer.init(zeros)), jnp.asarray(gradients))
    return np.asarray(path)


def reference_trajectory(rule, project=lambda w: w):
    path = [np.zeros(5)]
    for gradient in GRADIENTS:
        path.append(project(rule.step(path[-1], gradient)))
    return path[1:]


@pytest.mark.parametrize("kind", [None, "box", "ball"])
@pytest.mark.parametrize("name", ["ogd", "convg_adam", "memory"])
def test_matches_the_papers_steps(name, kind):
    domain = {None: None, "box": rr.Box(0.3), "ball": rr.Ball(0.3)}[kind]
    settings = {"b1": 0.7, "b2": 0.6, "memory": 7 if name == "memory" else None}
    rule = reference.OGD(0.1) if name == "ogd" else reference.ConvgAdam(0.1, **settings)
    ours = rr.ogd(0.1, domain) if name == "ogd" else rr.convg_adam(0.1, domain=domain, **settings)

    def project(w):
        if kind == "ball":
            return reference.weighted_ball_projection(w, np.sqrt(getattr(rule, "vhat", 1.0)), 0.3)
        return np.clip(w, -0.3, 0.3) if kind else w

    with jax.enable_x64(True):
        np.testing.assert_allclose(
            trajectory(ours, GRADIENTS), reference_trajectory(rule, project), atol=1e-10
        )


def test_matches_amsgrad_without_corrections():
    amsgrad = optax.amsgrad(
        0.1, 0.8, 0.81, eps=0, bias_correction_mu=False, bias_correction_nu=False
    )
    ours = trajectory(rr.convg_adam(0.1), GRADIENTS)
    np.testing.assert_allclose(ours, trajectory(amsgrad, GRADIENTS), atol=1e-5)


def test_a_schedule_sees_step_zero_first():
    path = trajectory(rr.ogd(lambda count: count + 1.0), np.ones((3, 1)))
    assert path.ravel().tolist() == [-1, -3, -6]


def test_extreme_gradients():
    optimizer = rr.convg_adam(1.0)
    updates, state = optimizer.update(jnp.array([1e-23, 1e20, -3e38]), optimizer.init(jnp.zeros(3)))
    np.testing.assert_allclose(updates, np.array([0, -0.2, 0.2]) / 0.19**0.5, rtol=1e-5)
    assert np.isfinite(state.vhat).all()


def test_the_weighted_projection_finds_the_optimum_on_a_ball():
    gradient = np.array([1, 0.01])
    path = trajectory(rr.convg_adam(0.03, domain=rr.Ball(1.0)), np.tile(gradient, (2000, 1)))
    np.testing.assert_allclose(path[-1], -gradient / np.linalg.norm(gradient), atol=1e-3)


def test_adabound_is_adam_in_a_wide_band_and_momentum_in_a_narrow_one():
    wide = trajectory(rr.adabound(0.01, gamma=1e-9), GRADIENTS)
    np.testing.assert_allclose(wide, trajectory(optax.adam(0.01), GRADIENTS), atol=1e-5)
    narrow = trajectory(rr.adabound(0.01, gamma=1e9), GRADIENTS)
    np.testing.assert_allclose(narrow, trajectory(optax.sgd(0.01, 0.9), GRADIENTS), atol=1e-5)


def test_memory_recovers_from_an_outlier():
    model = rr.Linear("linear", 1)
    box = rr.Box(1.0)
    features = np.ones((20_000, 1))
    clean = np.where(np.arange(20_000) // 2000 % 2, 1.0, -1.0)
    spiked = np.where(np.arange(20_000) == 3000, 1e4, clean)

    def worst(slopes, memory):
        losses = rr.run(
            rr.convg_adam(0.03, domain=box, memory=memory), model, (features, slopes)
        ).losses
        return rr.window_regret(
            losses, model, (features, slopes), domain=box, burn_in=5500
        ).worst.upper

    assert worst(spiked, 1000) <= 1.2 * worst(clean, None)
    assert worst(spiked, None) > 10 * worst(clean, None)
