"""The field's learners against their papers' pseudocode and bounds; and dynamic regret."""

import functools
import inspect
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rolling_regret as rr
from benchmarks import field
from experiments import common
from rolling_regret.config import keys
from rolling_regret.pipeline import learners
from tests import reference
from tests.cases import exhaustive_except

ROWS, LABELS, PATH = field.stream(field.HORIZON)
LINEAR_LEARNERS = [x for x in learners.LEARNERS if not x.startswith(("dnn", "ensemble"))]


@functools.cache
def losses(name, count=field.HORIZON):
    return np.float64(
        rr.run(field.LEARNERS[name][0], field.MODEL, (ROWS[:count], LABELS[:count])).losses
    )


def least_squares(rows=slice(None)):
    """No weights do better, in or out of the ball."""
    weights, (residual,), *_ = np.linalg.lstsq(ROWS[rows], LABELS[rows])
    return weights, residual / 4


@pytest.mark.parametrize("name", field.LEARNERS)
def test_it_takes_its_papers_steps(name):
    expected = field.losses_of(name, ROWS[:2100], LABELS[:2100])
    np.testing.assert_allclose(losses(name, 2100), expected, atol=2e-4)


def test_the_newton_step_projects_in_its_own_norm():
    found = rr.run(field.LEARNERS["ons"][0], field.MODEL, (ROWS[:300], ROWS[:300] @ [3, 1, 0]))
    assert np.linalg.norm(found.params) == pytest.approx(1, abs=1e-4)
    np.testing.assert_allclose(
        found.losses, field.losses_of("ons", ROWS[:300], ROWS[:300] @ [3, 1, 0]), atol=2e-3
    )


def test_hedges_bound():
    costs = np.random.default_rng(0).random((2000, 5)) * [1, 1, 0.8, 1, 1]
    step = 0.08
    total = rr.run(rr.hedge(step), rr.Linear("linear", 5), (costs, np.ones(2000))).losses.sum()
    assert 0 < total - costs.sum(axis=0).min() <= math.log(5) / step + step * 2000 / 8


def test_the_newton_learners_bounds():
    weights, best = least_squares()
    assert losses("ons").sum() - best <= 5 * (2 + 2) * 3 * math.log(field.HORIZON)
    own = losses("discounted_vaw")
    discounted = 0.99 ** np.arange(field.HORIZON)[::-1] @ np.sum(ROWS**2 / 2, 1)
    bound = (
        weights @ weights / 2
        + 3 * own.max() * math.log1p(discounted / 3)
        + 3 * -math.log(0.99) * own.sum()
    )
    assert own.sum() - best <= bound


def test_the_bounds_against_a_path():
    def regret(name):
        return rr.dynamic_regret(losses(name), field.MODEL, (ROWS, LABELS), PATH[:, None])

    (found,), (length,) = regret("ader")
    root = math.sqrt(field.HORIZON)
    assert (
        found
        <= 1.5 * root * math.sqrt(28 + 8 * length) + root * math.sqrt(2) * (1 + 2 * math.log(9)) / 2
    )
    gradients = (
        (np.sum(np.array(list(field.sword(ROWS, LABELS))) * ROWS, 1) - LABELS)[:, None] * ROWS / 2
    )
    variation = np.sum(np.diff(gradients, axis=0) ** 2)
    assert regret("sword").regret[0] <= 2 * math.sqrt((1 + length + variation) * (1 + length))


def test_saols_bound_on_windows():
    own = losses("saol")
    window = 400
    worst = max(
        own[x : x + window].sum() - least_squares(slice(x, x + window))[1]
        for x in range(0, 9600, 100)
    )
    log = math.log2(field.HORIZON)
    assert worst <= 2 * ((20 + 40 * log) * math.sqrt(window) + 4 * log**2)
    # And far less than that, as a fresh expert alone has.
    assert worst < 3 * 2 * math.sqrt(window) / 10


@pytest.mark.exhaustive
def test_pynols_totals(real_data, tmp_path):
    path = {"data.path": real_data / "drift" / "pynol_regression.csv.gz"}
    table = rr.run_config(common.CONFIGS / "pynol.py", tmp_path, overrides=path).table().to_pylist()
    published = {"ogd": 144, "anytime_ader": 91, "sword": 66, "saol": 34}
    assert {x["learner"]: 1e4 * x["mean_loss"] for x in table} == pytest.approx(published, rel=0.02)


@pytest.mark.parametrize(
    "name", exhaustive_except(LINEAR_LEARNERS, ["convg_adam", "kalman", "hedge", "saol"])
)
def test_every_named_learner_goes_under_jit_and_vmap_chains_and_resumes(name):
    config = keys.Config.of({"window": 50, "domain.kind": "simplex" if name == "hedge" else "ball"})
    config = config.replace({"optimizer.gradient_bound": 2, "optimizer.smoothness": 1})
    optimizer = learners.build_optimizer(name, 0.1, config, None)
    model = rr.Linear("squared", 3)
    data = (ROWS[:40], LABELS[:40])
    first = rr.init_state(optimizer, model)
    head = rr.run(optimizer, model, jax.tree.map(lambda x: x[:15], data))
    tail = rr.run(optimizer, model, jax.tree.map(lambda x: x[15:], data), state=head.state)
    chained = optax.chain(optax.clip_by_global_norm(1e9), optimizer)
    state = rr.init_state(chained, model, first.params)
    both = jax.jit(
        jax.vmap(lambda y: rr.scan_stream(chained, model, state, (data[0], y))[1].losses)
    )
    expected = np.append(head.losses, tail.losses)
    np.testing.assert_allclose(
        both(jnp.stack([data[1], -data[1]]))[0], expected, rtol=1e-3, atol=1e-5
    )


@pytest.mark.parametrize("name", exhaustive_except([*field.LEARNERS, "auto"], ["hedge", "ader"]))
def test_its_numbers_can_be_injected(name):
    known = {
        "step_size": 0.1,
        "domain": field.BALL,
        "horizon": 500,
        "gradient_bound": 1.0,
        "smoothness": 1.0,
    }
    make = getattr(rr, name)
    data = (ROWS[:30], LABELS[:30])
    given = {
        x: known[x]
        for x, own in inspect.signature(make).parameters.items()
        if own.default is own.empty
    }
    start = np.full((1, 3), 1 / 3, np.float32)
    found, expected = (
        rr.run(x(**given), field.MODEL, data, params=start).losses
        for x in (optax.inject_hyperparams(make), make)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", ["gradual_regression", "recurring_regression", "teacher"])
def test_dynamic_regret_against_a_generators_truth(name):
    stream = rr.streams.generate(name, period=100)
    features, labels = (x[250:] for x in stream.take(700).arrays())
    path = stream.truth(250, 450)
    theirs = (np.sum(features * path[:, 0], axis=1) - labels) ** 2 / 2
    assert theirs.mean() < 0.007  # Only the noise is left.
    model = rr.Linear("squared", stream.num_features)
    own = np.random.default_rng(0).random((2, 450))
    found = jax.jit(lambda x: rr.dynamic_regret(x, model, (features, labels), path, 60))(own)
    np.testing.assert_allclose(found.regret[1], reference.sums(own[1] - theirs, 60), rtol=1e-4)
    moves = np.linalg.norm(np.diff(path[:, 0], axis=0), axis=1)
    np.testing.assert_allclose(found.path_length, reference.sums(moves, 59), atol=1e-4)


@pytest.mark.exhaustive
def test_autos_bounds_from_its_gap_and_under_a_domain():
    window = 200
    model = rr.Linear("squared", 3)
    data = (ROWS[:1500], LABELS[:1500])
    optimizer = rr.auto(window, field.BALL)

    def step(state, sample):
        experts = jnp.concatenate(
            [jax.vmap(model, (0, None, None))(x, *sample) for x in state.opt_state.weights]
        )
        after, outputs = rr.scan_stream(
            optimizer, model, state, jax.tree.map(lambda x: x[None], sample)
        )
        return after, (
            outputs.losses[0],
            experts,
            jnp.maximum(state.opt_state.gap, after.opt_state.gap),
        )

    own, experts, gaps = map(
        np.float64, jax.lax.scan(step, rr.init_state(optimizer, model), data)[1]
    )
    largest = np.lib.stride_tricks.sliding_window_view(gaps, window).max(axis=1)
    allowed = np.array([rr.theory.mixture_bound(window, experts.shape[1], x) for x in largest])
    excess = reference.sums(own, window) - reference.sums(experts, window).min(axis=1)
    assert (excess <= allowed).all()
    assert allowed.max() < rr.theory.fixed_share_bound(window, 24, 2) / 10

    step_size = 2 / math.sqrt(window)
    fixed = rr.run(rr.convg_adam(step_size, 0.0, domain=field.BALL), model, data).losses
    np.testing.assert_allclose(experts[:, -1], fixed, atol=1e-4)
    regret, alone = (
        rr.window_regret(x, model, data, window, domain=field.BALL, every_window=True)
        for x in (own, fixed)
    )
    assert (regret.lower <= alone.upper + allowed).all()
    assert alone.upper.max() <= 3 * 2 * (2**2 / (2 * step_size) + step_size * window)
