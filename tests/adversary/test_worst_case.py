"""`worst_case` against theorems, exhaustive search, and learners written out in NumPy."""

import itertools
import math

import cvxpy
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rolling_regret as rr
from experiments import common
from rolling_regret import theory
from rolling_regret.adversary import game as game_lib
from rolling_regret.optimizers import base as optimizers
from tests.cases import exhaustive

BOX = rr.Box(1.0)
DOMAINS = {
    "box": rr.Box(0.5),
    "ball": rr.Ball(2.0),
    "l1_ball": rr.L1Ball(3.0),
    "simplex": rr.Simplex(),
}
CONSTRAINTS = {
    "box": lambda w: [cvxpy.abs(w) <= 0.5],
    "ball": lambda w: [cvxpy.norm(w) <= 2],
    "l1_ball": lambda w: [cvxpy.norm1(w) <= 3],
    "simplex": lambda w: [w >= 0, cvxpy.sum(w) == 1],
}


def linear_regrets(losses, gradients, window):
    """Each window's regret on the unit box."""
    return np.array(
        [
            losses[start : start + window].sum()
            + np.abs(gradients[start : start + window].sum(0)).sum()
            for start in range(len(losses) - window + 1)
        ]
    )


def replay(found, window):
    losses = np.float64(rr.run(found.optimizer, found.model, found.data).losses)
    return linear_regrets(losses, np.float64(found.data[0]), window)


def by_hand(update):
    """Makes a transformation without a state."""
    return optax.GradientTransformationExtraArgs(lambda params: (), update)


@pytest.mark.parametrize("window", [16, exhaustive(64), exhaustive(256)])
def test_b1_is_reached(window):
    found = rr.worst_case(rr.ogd(2 / window**0.5, BOX), window)
    assert 0.99 <= found.regret / (2 * window**0.5) <= 1 + 1e-5
    assert found.data[0].shape == (3 * window, 1)


def test_the_bound_and_the_radius_scale_the_regret():
    found = rr.worst_case(rr.ogd(15.0, rr.Box(3.0)), 16, domain=rr.Box(3.0), gradient_bound=0.1)
    assert found.regret == pytest.approx(6 * 0.1 * 4, rel=1e-3)
    assert np.abs(np.float64(found.data[0])).max() <= 0.1  # Float32's nearest to it is above.


def test_a_seed_gives_one_stream():
    first, again, other = (rr.worst_case(rr.ogd(0.5, BOX), 16, seed=x).data[0] for x in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.exhaustive
def test_b1_is_reached_with_several_weights():
    found = rr.worst_case(optax.sgd(0.5), 16, num_weights=5)
    assert 0.99 <= found.regret / theory.ogd_bound(theory.Setting(16, 5, 2, 1), 0.5) <= 1 + 1e-5


@pytest.mark.exhaustive
def test_convg_adam_is_hurt_as_much_as_by_plain_ascent():
    found = rr.worst_case(rr.convg_adam(0.25, domain=BOX), 64)
    assert 42.4 <= found.regret <= theory.convg_adam_bound(theory.Setting(64, 1, 2, 1), 0.25)


def test_plain_adam_is_projected_hurt_and_replayed():
    found = rr.worst_case(optax.adam(0.25), 64)
    gradients = np.float64(found.data[0])
    weight = mean = square = 0.0
    losses = []
    for count, (gradient,) in enumerate(gradients, 1):
        losses.append(gradient * weight)
        mean = 0.9 * mean + 0.1 * gradient
        square = 0.999 * square + 0.001 * gradient**2
        direction = mean / (1 - 0.9**count) / (math.sqrt(square / (1 - 0.999**count)) + 1e-8)
        weight = np.clip(weight - 0.25 * direction, -1, 1)
    regrets = linear_regrets(np.array(losses), gradients, 64)
    assert found.regret >= 54.7
    assert found.regret == pytest.approx(regrets[found.start], rel=1e-4)
    assert found.regret == pytest.approx(replay(found, 64).max(), rel=1e-8)
    assert found.regret <= replay(found, 64)[found.start]


@pytest.mark.exhaustive
def test_adams_regret_grows_linearly_and_convg_adams_does_not():
    """With the same step sizes and the same short averages."""
    windows = (64, 256, 1024)
    adam, on_adams_stream, convg_adam = [], [], []
    for window in windows:
        step = 2 / window**0.5
        found = rr.worst_case(optax.adam(step, b1=0.0, b2=0.1), window)
        rule = rr.convg_adam(step, b1=0.0, b2=0.1, domain=BOX)
        losses = np.float64(rr.run(rule, found.model, found.data).losses)
        adam.append(found.regret)
        on_adams_stream.append(linear_regrets(losses, found.data[0], window).max())
        convg_adam.append(rr.worst_case(rule, window).regret)
    assert common.slope(windows, adam) > 0.9
    assert min(np.divide(adam, windows)) > 0.5
    assert common.slope(windows, convg_adam) < 0.55
    assert max(np.divide(on_adams_stream, np.sqrt(windows))) < 2.2


def sign_step(gradient):
    return -0.5 * jnp.sign(gradient)


def with_nan_derivative(gradient):
    return sign_step(gradient) + jnp.sqrt(jnp.square(gradient) * 0)


@pytest.mark.parametrize("step", [exhaustive(sign_step), with_nan_derivative])
def test_a_rule_without_a_useful_derivative_is_still_searched(step):
    """The best of all 65,536 streams of four values, which is the worst case but for 1e-6."""
    streams = np.array(list(itertools.product([-1, -1e-6, 1e-6, 1], repeat=8)))
    weights = np.zeros_like(streams)
    for t in range(7):
        weights[:, t + 1] = np.clip(weights[:, t] - 0.5 * np.sign(streams[:, t]), -1, 1)
    best = max(
        np.max((weights * streams)[:, x : x + 6].sum(1) + np.abs(streams[:, x : x + 6].sum(1)))
        for x in range(3)
    )
    rule = by_hand(lambda gradient, state, params: (step(gradient), state))
    assert rr.worst_case(rule, window=6, length=8).regret == pytest.approx(best, rel=0.01)


@pytest.mark.exhaustive
def test_edits_alone_reach_b1_where_jax_has_no_gradient():
    def update(gradient, state, params):
        """OGD at a step size of 1/4, through a loop that cannot be run backwards."""
        _, step = jax.lax.while_loop(
            lambda x: x[0] < 2, lambda x: (x[0] + 1, x[1] / 2), (0, -gradient)
        )
        return step, state

    with pytest.raises(ValueError, match="Reverse-mode"):
        jax.grad(lambda gradient: update(gradient, (), None)[0])(1.0)
    assert rr.worst_case(by_hand(update), 64).regret > 0.99 * 16


@pytest.mark.exhaustive
def test_streams_that_break_the_optimizer_are_passed_over():
    def update(gradient, state, params):
        return jnp.where(gradient > 0.5, jnp.nan, -0.5 * gradient), state

    found = rr.worst_case(by_hand(update), 8)
    assert found.data[0][:-1].max() <= 0.5
    assert 3 < found.regret == pytest.approx(replay(found, 8).max())


@pytest.mark.exhaustive
def test_an_optimizer_that_always_breaks_is_refused():
    with pytest.raises(rr.InputError, match="NaN on every stream"):
        rr.worst_case(optax.scale(math.nan), 4)


def needs_the_value(gradient, state, params, *, value):
    return -gradient / (1 + jnp.abs(value)), state


OPTIMIZERS = {
    "auto": lambda: rr.auto(8),
    "extra argument": lambda: by_hand(needs_the_value),
    "line search": optax.lbfgs,
    "multi steps": lambda: optax.MultiSteps(optax.sgd(0.5), 2),
    "chain": lambda: optax.chain(optax.clip(0.5), optax.lion(optax.linear_schedule(1, 0.1, 20))),
    "wider domain": lambda: rr.ogd(2.0, rr.Box(5.0)),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_transformation_does_worse_than_on_random_streams(name):
    found = rr.worst_case(OPTIMIZERS[name](), 8)
    assert found.regret == pytest.approx(replay(found, 8)[found.start])
    assert np.abs(rr.run(found.optimizer, found.model, found.data).losses).max() <= 1 + 1e-6
    for signs in np.random.default_rng(0).choice([-1.0, 1.0], (30, 24, 1)):
        losses = rr.run(found.optimizer, found.model, (signs, np.ones(24))).losses
        assert linear_regrets(losses, signs, 8).max() <= found.regret + 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize("loss", ["linear", "squared"])
@pytest.mark.parametrize("name", DOMAINS)
def test_the_regret_is_that_of_an_independent_solver(name, loss):
    domain = DOMAINS[name]
    found = rr.worst_case(optax.sgd(0.3), 8, 20, 3, domain, gradient_bound=2.0, loss=loss)
    features, labels = map(np.float64, found.data)
    weights = np.float64(domain.project(jnp.zeros(3)))
    losses = []
    for row, label in zip(features, labels, strict=True):
        residual = weights @ row - label
        losses.append(residual**2 / 2 if loss == "squared" else label * weights @ row)
        gradient = (residual if loss == "squared" else label) * row
        assert np.abs(gradient).max() <= 2
        weights = np.float64(domain.project(jnp.array(weights - 0.3 * gradient)))

    rows = slice(found.start, found.start + 8)
    comparator = cvxpy.Variable(3)
    scores = features[rows] @ comparator
    total = cvxpy.sum_squares(scores - labels[rows]) / 2 if loss == "squared" else cvxpy.sum(scores)
    optimum = cvxpy.Problem(cvxpy.Minimize(total), CONSTRAINTS[name](comparator)).solve()
    assert found.regret == pytest.approx(sum(losses[rows]) - optimum, rel=1e-3)

    # Shuffled samples keep the same bound, so a search that works has nothing to learn from them.
    for seed in range(10):
        order = np.random.default_rng(seed).permutation(20)
        shuffled = tuple(part[order] for part in found.data)
        losses = rr.run(found.optimizer, found.model, shuffled).losses
        regret = rr.window_regret(losses, found.model, shuffled, 8, domain=domain)
        assert regret.worst.lower <= 1.001 * found.regret


def make_squared_game(domain):
    rule = rr.ogd(0.3, domain)
    model = rr.Linear("squared", 3)
    state = rr.init_state(rule, model)
    return game_lib.Game(optimizers.get_recipe(rule), model, state, domain, 2.0, 8, 500)


@pytest.mark.parametrize("name", DOMAINS)
def test_a_squared_stream_keeps_the_bound_all_over_the_domain(name):
    game = make_squared_game(DOMAINS[name])
    controls = np.clip(np.random.default_rng(0).normal(0, 2, game.shape), -1, 1)
    features, labels = map(np.float64, jax.jit(game.family.make_data)(game, controls))
    corners = {
        "box": 0.5 * np.array(list(itertools.product([-1, 1], repeat=3))),
        "ball": np.vstack([features, -features]),
        "l1_ball": 3 * np.vstack([np.eye(3), -np.eye(3)]),
        "simplex": np.eye(3),
    }[name]
    if name == "ball":
        corners *= 2 / np.linalg.norm(corners, axis=1, keepdims=True)
    largest = np.abs((corners @ features.T - labels)[:, :, None] * features[None]).max()
    assert 1.99 < largest <= 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer": optax.adam}, "optimizer must be an optax transformation"),
        ({"optimizer": optax.lookahead(optax.sgd(0.1), 2, 0.5)}, "lookahead"),
        ({"window": 0}, "window must be a whole number"),
        ({"window": 8.5}, "window must be a whole number"),
        ({"length": 7}, "length, which must hold a window, must be a whole number, at least 8"),
        ({"num_weights": 0}, "num_weights must be"),
        ({"domain": None}, "without one, regret has no worst case"),
        ({"domain": rr.Box(1e30)}, "radius must be a number from"),
        ({"gradient_bound": 0}, "gradient_bound must be a number from"),
        ({"gradient_bound": math.nan}, "gradient_bound must be a number from"),
        ({"gradient_bound": np.ones(2)}, "gradient_bound must be a number from"),
        ({"loss": "square"}, "Did you mean 'squared'"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(rr.InputError, match=message):
        rr.worst_case(**{"optimizer": rr.ogd(0.1), "window": 8} | arguments)


def test_a_trace_is_refused():
    with pytest.raises(rr.InputError, match="not under jit"):
        jax.jit(lambda step: rr.worst_case(rr.ogd(step), 8).regret)(0.1)
