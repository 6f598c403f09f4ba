import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import rolling_regret as rr
from tests import reference


def test_weighted_ball_projection_matches_root_finding():
    rng, project = np.random.default_rng(0), jax.jit(rr.Ball(1.5).project)
    for _ in range(200):
        x, a = rng.normal(size=6) * 10 ** rng.uniform(-1, 3), 10 ** rng.uniform(-4, 4, 6)
        found = project({"a": x[:2], "b": x[2:]}, {"a": a[:2], "b": a[2:]})
        expected = reference.weighted_ball_projection(x, a, 1.5)
        np.testing.assert_allclose(np.append(found["a"], found["b"]), expected, atol=2e-4)


@pytest.mark.parametrize("weights", [[0.0, 0.0], [0.0, 1.0]])
def test_zero_weights_still_reach_the_ball(weights):
    found = rr.Ball(1.0).project(jnp.array([3.0, 4.0]), jnp.array(weights))
    assert float(jnp.linalg.norm(found)) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("radius", [0, -1.0, float("nan"), float("inf"), "1", None])
def test_bad_radius(radius):
    with pytest.raises(rr.InputError, match="radius"):
        rr.Box(radius)


@pytest.mark.parametrize("weights", [None, np.ones(2, np.float32)])
def test_a_point_whose_square_overflows_lands_on_the_ball(weights):
    found = rr.Ball(5.0).project(np.array([3e20, 4e20], np.float32), weights)
    np.testing.assert_allclose(found, [3, 4], rtol=1e-5)


def test_a_compilation_cache_can_tell_a_box_from_a_ball():
    box, ball = (jax.tree.structure(kind(1.0)) for kind in (rr.Box, rr.Ball))
    assert box != ball and box == jax.tree.structure(rr.Box(2.0))


@pytest.mark.parametrize("domain", [rr.Simplex(2.0), rr.L1Ball(2.0)])
def test_weighted_polytope_projections_match_root_finding(domain):
    rng, project = np.random.default_rng(0), jax.jit(domain.project)
    for _ in range(200):
        x, a = rng.normal(size=6) * 10 ** rng.uniform(-1, 2), 10 ** rng.uniform(-2, 2, 6)
        signs, free = (np.sign(x), abs(x).sum() <= 2) if type(domain) is rr.L1Ball else (1, False)

        def shrunk(threshold, x=x, a=a, signs=signs):
            return np.maximum(signs * x - threshold / a, 0)

        root = optimize.brentq(lambda threshold: shrunk(threshold).sum() - 2, -1e6, 1e6)
        found = project({"a": x[:2], "b": x[2:]}, {"a": a[:2], "b": a[2:]})
        expected = x if free else signs * shrunk(root)
        np.testing.assert_allclose(np.append(found["a"], found["b"]), expected, atol=2e-4)


@pytest.mark.parametrize("domain", [rr.Simplex(), rr.L1Ball(1.0)])
@pytest.mark.parametrize("weights", [None, np.zeros(3), np.array([0.0, 1, 1])])
def test_a_far_point_or_zero_weights_still_land_on_the_polytope(domain, weights):
    found = domain.project(jnp.array([3e20, 1e20, -1.0]), weights)
    assert float(jnp.abs(found).sum()) == pytest.approx(1) and found.min() >= -1


@pytest.mark.parametrize("domain", [rr.Ball(1.0), rr.L1Ball(1.0), rr.Simplex(), rr.Box(1.0)])
def test_a_second_eager_projection_compiles_nothing(domain, compilations):
    point, weights = jnp.array([3.0, -1.0, 2.0]), jnp.array([1.0, 2.0, 5.0])
    domain.project(point, weights)
    compilations.clear()
    domain.project(point, weights)
    assert not compilations
