"""DnnGD and DnnAdam against the paper's steps, and the inequalities of its appendix A.1."""

import jax
import numpy as np
import optax
import pytest

import rolling_regret as rr
from tests import reference
from tests.cases import exhaustive


def random_layers(rng, scale=1.0):
    return {"w1": scale * rng.normal(size=4), "w2": scale * rng.normal(size=(4, 3))}


def take_step(optimizer, params, gradient):
    updates, state = optimizer.update(gradient, optimizer.init(params), params)
    return optax.apply_updates(params, updates), state


@pytest.mark.parametrize("algorithm", ["dnn_gd", "dnn_adam"])
def test_matches_the_papers_steps(algorithm):
    rng = np.random.default_rng(0)
    eta = 0.05
    xi = 0.7
    b11, b12, b21, b22, gamma1, gamma2 = betas = 0.8, 0.6, 0.85, 0.7, 0.99, 0.9
    adam = algorithm == "dnn_adam"
    optimizer = rr.dnn_adam(eta, *betas, xi) if adam else rr.dnn_gd(eta, xi)
    model = rr.Network(3, algorithm, 4)
    params = random_layers(rng)
    w1, w2 = params.values()
    radius = np.sqrt((0.5 + xi) / (1 - b12 * adam))
    m1 = m2 = v1 = v2 = vhat1 = vhat2 = 0

    @jax.jit
    def ours(params, state, z, y, draws):
        updates, state = optimizer.update(
            model.evaluate(params, z, y, draws).gradient, state, params
        )
        return optax.apply_updates(params, updates), state

    with jax.enable_x64(True):
        state = optimizer.init(params)
        for t in range(40):
            z = rng.normal(size=3)
            y = rng.normal()
            s1, s2 = rng.random(2) < 0.6
            params, state = ours(params, state, z, y, np.array([[s1], [s2]]))
            r1 = s1 * w1 @ w2 @ z - y
            r2 = s2 * w1 @ w2 @ z - y
            c = r1 * s2 if adam else (r1 * s2 + r2 * s1) / 2
            g1 = c * w2 @ z
            g2 = c * np.outer(w1, z)
            if adam:
                m1 = b11 * gamma1**t * m1 + (1 - b11 * gamma1**t) * g1
                m2 = b12 * gamma2**t * m2 + (1 - b12 * gamma2**t) * g2
                v1 = b21 * v1 + (1 - b21) * g1**2
                v2 = b22 * v2 + (1 - b22) * g2**2
                vhat1 = np.maximum(vhat1, v1)
                vhat2 = np.maximum(vhat2, np.tile(v2.max(0), (4, 1)))
                g1 = reference.ratio(m1, vhat1)
                g2 = reference.ratio(m2, vhat2)
            factor = np.linalg.norm(w1 - eta * g1) / radius
            w1 = (w1 - eta * g1) / factor
            w2 = (w2 - eta * g2) * factor
            np.testing.assert_allclose(params["w1"], w1, atol=1e-11)
            np.testing.assert_allclose(params["w2"], w2, atol=1e-11)
            assert np.linalg.norm(params["w1"]) == pytest.approx(radius)


@pytest.mark.parametrize("make", [rr.dnn_gd, rr.dnn_adam])
def test_rescaling_keeps_the_function(make):
    rng = np.random.default_rng(1)
    params = random_layers(rng)
    z = rng.normal(size=3)
    after, _ = take_step(make(0.1), params, random_layers(rng, 0.0))
    assert not np.allclose(after["w1"], params["w1"])
    before, now = (x["w1"] @ np.maximum(x["w2"] @ z, 0) for x in (params, after))
    assert now == pytest.approx(before, rel=1e-5)


def test_a_step_onto_zero_keeps_w1():
    params = {"w1": np.array([1.0, 1.0]), "w2": np.ones((2, 1))}
    after, _ = take_step(rr.dnn_gd(1.0, xi=1.5), params, {"w1": np.ones(2), "w2": np.zeros((2, 1))})
    assert after["w1"].tolist() == [1, 1] and not after["w2"].any()


@pytest.mark.parametrize("domain", [rr.Box(0.5), exhaustive(rr.Ball(1.0))])
@pytest.mark.parametrize("make", [rr.dnn_gd, rr.dnn_adam])
def test_the_projections_keep_the_inequalities_of_a1(make, domain):
    rng = np.random.default_rng(2)
    active = 0

    @jax.jit
    def step_both(params, gradient):
        free = take_step(make(0.3), params, gradient)
        held = take_step(make(0.3, domain=domain, alpha=1.0), params, gradient)
        return free, held

    for _ in range(300):
        gradient = random_layers(rng)
        gradient["w2"] *= [0.01, 1, 30] if make is rr.dnn_adam else 1
        (free, state), (held, _) = jax.device_get(step_both(random_layers(rng), gradient))
        metric = np.sqrt(state.vhat["w2"]) if make is rr.dnn_adam else 1
        target = rng.uniform(-0.5, 0.5, 3)
        distances = [np.sum(metric * (x["w1"] @ x["w2"] - target) ** 2) for x in (held, free)]
        assert distances[0] <= distances[1] * (1 + 1e-4) + 1e-5
        order = np.inf if isinstance(domain, rr.Box) else 2
        assert np.linalg.norm(held["w1"] @ held["w2"], order) <= domain.radius + 1e-4
        assert np.linalg.norm(held["w2"]) <= 1 + 1e-4
        active += np.linalg.norm(free["w2"]) > 1
    assert active > 200


@pytest.mark.parametrize(
    "params", [np.ones(3), {"w1": np.ones(2), "w2": np.ones((3, 2))}, {"a": 1.0}]
)
def test_a_wrong_tree_is_shown_the_right_one(params):
    with pytest.raises(rr.InputError, match=r'\{"w1": \(n,\), "w2": \(n, d\)\}'):
        rr.dnn_adam(0.1).init(params)


def test_a_domain_beyond_alpha_is_refused():
    with pytest.raises(rr.InputError, match="Raise alpha"):
        rr.dnn_gd(0.1, domain=rr.Box(1.0), alpha=1.0).init(random_layers(np.random.default_rng(0)))
