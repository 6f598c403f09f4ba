"""The pure core under jit, vmap and grad."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rolling_regret as rr
from rolling_regret.optimizers import adabound
from tests import reference
from tests.scan.test_run import DATA, MODEL, cut, uneven_rows


def losses_of(optimizer, model, data, key=None):
    state = rr.init_state(optimizer, model, key=key)
    return rr.scan_stream(optimizer, model, state, data)[1].losses


def test_matches_a_float64_loop_in_one_trace_for_all_chunks():
    rule, optimizer = reference.ConvgAdam(0.05), rr.convg_adam(0.05)
    expected, weights = reference.run(rule, "logistic", MODEL.shape, *DATA, l2=0.01)

    @jax.jit
    @chex.assert_max_traces(1)
    def learn(state, chunk):
        return rr.scan_stream(optimizer, MODEL, state, chunk)

    with jax.enable_x64(True):
        state, losses = rr.init_state(optimizer, MODEL), []
        for chunk in cut(DATA, 100):
            state, outputs = learn(state, chunk)
            losses.extend(outputs.losses.tolist())
    np.testing.assert_allclose(losses, expected, atol=1e-10)
    np.testing.assert_allclose(state.params, weights, atol=1e-10)


@pytest.mark.exhaustive
def test_64_seeds_by_8_step_sizes_of_ones_own_optimizer_in_one_jit():
    def own(step_size):
        return optax.stateless(lambda gradient, _: -step_size * jnp.tanh(gradient))

    def stream(key):
        features = jax.random.normal(key, (60, 2))
        return features, features[:, 0] * jnp.sign(jnp.arange(60) - 30.5) + features[:, 1] ** 2

    @chex.assert_max_traces(1)
    def worst_regret(key, step_size):
        data, model = stream(key), rr.Linear("squared", 2)
        sums = rr.window_sums(losses_of(own(step_size), model, data, key), 12)
        return jnp.max(sums - rr.window_optima(model, data, 12).lower)

    class Own(reference.OGD):
        def step(self, w, g):
            return w - self.eta * np.tanh(g)

    with jax.enable_x64(True):
        keys, steps = jax.random.split(jax.random.key(0), 64), np.geomspace(0.01, 1, 8)
        found = jax.jit(jax.vmap(jax.vmap(worst_regret, (None, 0)), (0, None)))(keys, steps)
        for seed, place in ((0, 0), (17, 4), (63, 7)):
            x, y = map(np.asarray, stream(keys[seed]))
            losses, _ = reference.run(Own(steps[place]), "squared", (1, 2), x, y)
            best = [np.linalg.lstsq(x[p : p + 12], y[p : p + 12])[1][0] / 2 for p in range(49)]
            assert found[seed, place] == pytest.approx(max(reference.sums(losses, 12) - best))
    assert found.shape == (64, 8)


SMALL = reference.random_data(1, 40, 3)
LINEAR, BALL = rr.Linear("squared", 3), rr.Ball(0.4)
RULES = {
    "convg_adam": lambda eta, b1, b2: rr.convg_adam(eta, b1, b2),
    "in a ball": lambda eta, b1, b2: rr.convg_adam(eta, b1, b2, rr.Ball(b1 / 2), memory=7),
    "in a box": lambda eta, b1, b2: rr.convg_adam(eta, b1, b2, rr.Box(b1 / 3)),
    "ogd": lambda eta, b1, b2: rr.ogd(eta * b2, rr.Ball(b1 / 2)),
    "self_tuning": lambda eta, b1, b2: rr.self_tuning(20 * b1 + eta, rr.Ball(b2)),
    "on a simplex": lambda eta, b1, b2: rr.convg_adam(eta, b1, b2, rr.Simplex(b1)),
    "in an L1 ball": lambda eta, b1, b2: rr.convg_adam(eta, b1, b2, rr.L1Ball(b1 / 2)),
    "kalman": lambda eta, b1, b2: rr.kalman(eta, rr.Ball(b1 / 2), prior=b2),
    "fixed_share": lambda eta, b1, b2: rr.fixed_share([rr.ogd(eta), rr.ogd(b1 / 2)], 20 * b2),
    "adabound": lambda eta, b1, b2: adabound.adabound(eta, b1, b2),
    "dnn_gd": lambda eta, b1, b2: rr.dnn_gd(eta, b1, BALL, alpha=b2),
    "dnn_adam": lambda eta, b1, b2: rr.dnn_adam(eta, b1, b1, b2, b2, domain=BALL, alpha=b2),
}


def rules_with_exhaustive_but(*quick):
    """Each rule is compiled anew, so `make test` takes only a few."""
    exhaustive = pytest.mark.exhaustive
    return [name if name in quick else pytest.param(name, marks=exhaustive) for name in RULES]


@pytest.mark.parametrize("name", rules_with_exhaustive_but("in a ball", "dnn_gd"))
def test_the_gradient_of_the_worst_regret_matches_finite_differences(name):
    features, labels = SMALL
    # An idle sample and an idle feature put square roots and norms at zero.
    data = features * (np.arange(40) > 0)[:, None] * [1, 1, 0], labels
    model = rr.Network(3, name, hidden=2) if name.startswith("dnn") else LINEAR

    def worst_regret(settings):
        sums = rr.window_sums(losses_of(RULES[name](*settings), model, data), 10)
        return jnp.max((sums - rr.window_optima(model, data, 10).lower)[12:])

    with jax.enable_x64(True):
        both, point = jax.jit(jax.value_and_grad(worst_regret)), np.array([0.1, 0.7, 0.9])
        expected = [(both(point + h)[0] - both(point - h)[0]) / 2e-7 for h in 1e-7 * np.eye(3)]
        found = both(point)[1]
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", rules_with_exhaustive_but("convg_adam", "fixed_share"))
def test_gradients_are_finite_in_float32(name):
    model = rr.Network(5, name) if name.startswith("dnn") else rr.Linear("hinge", 5, 3)

    def total(settings):
        return losses_of(RULES[name](*settings), model, cut(DATA, 150)[0]).sum()

    assert np.isfinite(jax.jit(jax.grad(total))(jnp.array([0.1, 0.7, 0.9]))).all()


def test_run_and_scan_stream_go_on_from_each_others_states():
    model, optimizer = rr.Network(5, "dnn_adam"), rr.dnn_adam(0.02)
    whole, (a, b, c) = rr.run(optimizer, model, DATA, seed=4).losses, cut(DATA, 100)
    state = rr.init_state(optimizer, model, key=jax.random.PRNGKey(4))
    state, first = rr.scan_stream(optimizer, model, state, a)
    second = rr.run(optimizer, model, b, state=state)
    _, third = rr.scan_stream(optimizer, model, second.state, c)
    found = np.hstack([first.losses, second.losses, third.losses])
    np.testing.assert_allclose(found, whole, rtol=1e-3, atol=1e-5)


def test_params_are_current_after_a_state_with_pending_steps():
    (features, labels), model = uneven_rows(40), rr.Linear("logistic", 1500, 3)
    optimizer, dense = rr.convg_adam(0.02), features.toarray()
    state = rr.run(optimizer, model, (features[:30], labels[:30])).state
    state, _ = rr.scan_stream(optimizer, model, state, (dense[30:], labels[30:]))
    _, weights = reference.run(reference.ConvgAdam(0.02), "logistic", model.shape, dense, labels)
    np.testing.assert_allclose(state.params, weights, atol=1e-4)


@pytest.mark.parametrize(
    "container",
    [dict, pytest.param(lambda **parts: tuple(parts.values()), marks=pytest.mark.exhaustive)],
)
def test_samples_as_pytrees_with_a_key_and_metrics(container):
    def loss(params, features, label, key):
        left, right = jax.tree.leaves(features)
        error = params @ jnp.append(left, right) - label["y"]
        return error**2 / 2, {"draw": jax.random.uniform(key), "both": jnp.array([error, 1.0])}

    (x, y), model, optimizer = SMALL, rr.Custom(lambda key: jnp.zeros(3), loss), rr.ogd(0.1)
    data = container(a=x[:, :2], b=x[:, 2]), {"y": y}
    expected, _ = reference.run(reference.OGD(0.1), "squared", (1, 3), x, y)
    pure = rr.scan_stream(optimizer, model, rr.init_state(optimizer, model), data)[1]
    halves = [jax.tree.map(lambda leaf, i=i: leaf[i : i + 25], data) for i in (0, 25)]
    for outputs in (pure, rr.run(optimizer, model, iter(halves))):
        np.testing.assert_allclose(outputs.losses, expected, atol=1e-4)
        np.testing.assert_allclose(outputs.aux["both"][:, 0] ** 2 / 2, expected, atol=1e-4)
        np.testing.assert_array_equal(outputs.aux["draw"], pure.aux["draw"])
    assert len(set(pure.aux["draw"].tolist())) == 40
    assert rr.Learner(optimizer, model).update(data).aux["both"].shape == (40, 2)
    regret = rr.comparator_regret(expected, model, data, jnp.zeros(3), 40)
    assert regret.upper[0] == pytest.approx(expected.sum() - y @ y / 2, rel=1e-4)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: losses_of(rr.ogd(0.1), MODEL, (DATA[0], DATA[1][:, None])), r"\(300,\)"),
        (lambda: losses_of(rr.ogd(0.1), MODEL, (DATA[0][:, :1], DATA[1])), r"\(n, 5\)"),
        (lambda: losses_of(rr.ogd(0.1), MODEL, uneven_rows(3, 5)), "use run"),
        (lambda: losses_of(rr.ogd(0.1), MODEL, DATA, key=3), "random key"),
        (lambda: losses_of(rr.ogd, MODEL, DATA), "optax transformation"),
        (
            lambda: losses_of(rr.ogd(0.1), rr.Custom(lambda _: 0.0, min), (DATA[0], DATA[1][1:])),
            "one label",
        ),
        (lambda: jax.grad(lambda x: rr.run(rr.ogd(x), MODEL, DATA))(0.1), "scan_stream"),
        (lambda: jax.jit(lambda x: rr.window_regret(x, MODEL, DATA, 9))(DATA[1]), "window_optima"),
        (lambda: jax.jit(lambda x: rr.window_optima(LINEAR, x, 9))(SMALL), "jax_enable_x64"),
    ],
)
def test_mistakes_are_explained(call, cause):
    with pytest.raises(rr.InputError, match=cause):
        call()
