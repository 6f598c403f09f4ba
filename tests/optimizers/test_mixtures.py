"""`fixed_share` against its proof, and `auto` on many losses, late labels and sparse rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import sparse

import rolling_regret as rr
from experiments import common
from tests import reference
from tests.cases import exhaustive, exhaustive_except
from tests.optimizers.cases import generate

WINDOW = 2000
LINEAR = rr.Linear("linear", 4)


def vertex(index):
    """An expert that plays one corner of the simplex, from its second sample on."""
    return optax.stateless(lambda _, params: jnp.eye(4)[index][None] - params)


CORNERS = rr.fixed_share([vertex(index) for index in range(4)], WINDOW)


def proven_rule(losses_at, count):
    """The docs' recursion in float64, against an adversary who sees the mixture."""
    mixture = np.full(4, 0.25)
    gap = 0.0
    table = [np.zeros(4)]
    played = [0.0]
    for t in range(1, count):
        losses = losses_at(t, mixture)
        prior = (1 - 1 / WINDOW) * mixture + 1 / (4 * WINDOW)
        temperature = max(3 * gap / np.log(4 * WINDOW), 1e-300)
        evidence = prior * np.exp((losses.min() - losses) / temperature)
        mix_loss = losses.min() - temperature * np.log(evidence.sum())
        table.append(losses)
        played.append(mixture @ losses)
        gap = (1 - 1 / WINDOW) * gap + max(played[-1] - mix_loss, 0)
        mixture = evidence / evidence.sum()
    return np.array(table), np.array(played)


NOISE = np.random.default_rng(0).random((20_000, 4))
ADVERSARIES = {
    "punishes the leader": lambda t, mixture: (
        1.0 * (np.arange(4) == (mixture + 1e-3 * NOISE[t]).argmax())
    ),
    "switches late": lambda t, _: 1.0 * (np.arange(4) != (t > 15_000)),
    "noise, then a new best": lambda t, _: (
        1.0 * (NOISE[t] < 0.5) * (np.arange(4) != 3 - (t < 12_000) * 9)
    ),
    "tiny losses, then large": lambda t, _: (
        NOISE[t] * (np.arange(4) != t // 5000) * (t > 9000 or 1e-6)
    ),
}


@pytest.mark.parametrize("name", exhaustive_except(ADVERSARIES, ["punishes the leader"]))
def test_what_runs_is_what_is_proven_and_keeps_its_bound_in_every_window(name):
    table, expected = proven_rule(ADVERSARIES[name], 20_000)
    with jax.enable_x64(True):
        found = rr.run(CORNERS, LINEAR, (table, np.ones(20_000))).losses
    np.testing.assert_allclose(found, expected, atol=1e-6)
    regret = rr.window_sums(found, WINDOW) - rr.window_sums(table, WINDOW, axis=0).min(axis=1)
    assert regret.max() <= rr.theory.fixed_share_bound(WINDOW, 4, 1.0) < WINDOW / 7


@pytest.mark.exhaustive
def test_with_ogd_among_the_experts_the_regret_is_within_b1_plus_b4():
    box = rr.Box(1.0)
    data = rr.streams.generate("flip", period=9000).take(14_000).arrays()
    model = rr.Linear("linear", 1)
    setting = rr.theory.Setting(WINDOW, 1, 2.0, 1.0)
    step = rr.theory.best_step_size(rr.theory.ogd_bound, setting)
    stuck = rr.ogd(lambda count: 1 / (count + 1.0), box)
    bound = rr.theory.ogd_bound(setting, step) + rr.theory.fixed_share_bound(WINDOW, 2, 2.0)
    mixed, alone = (
        rr.window_regret(rr.run(x, model, data).losses, model, data, WINDOW, domain=box).worst.upper
        for x in (rr.fixed_share([stuck, rr.ogd(step, box)], WINDOW), stuck)
    )
    assert mixed <= bound < alone


def test_an_expert_that_diverges_does_no_harm():
    data = generate("gradual_regression")
    model = rr.Linear("squared", 11)
    mixed = rr.run(rr.fixed_share([rr.ogd(0.01), optax.sgd(30.0)], 1000), model, data).losses
    assert np.median(mixed) < 1.1 * np.median(rr.run(rr.ogd(0.01), model, data).losses)


@pytest.mark.parametrize("name", [exhaustive("abrupt_classes"), "recurring_regression"])
def test_auto_keeps_up_with_the_best_step_in_hindsight_in_any_units(name):
    features, labels = data = generate(name)
    best = min(common.tune_step_size(rule, data, 1000)[0] for rule in (rr.ogd, rr.convg_adam))
    for scale in (1, np.geomspace(1e-3, 1e3, 11)):
        assert common.worst_loss(rr.auto(1000), (features * scale, labels), 1000) <= 1.1 * best


def test_with_late_labels_auto_does_not_chase_what_will_have_passed():
    # Spells of 20 equal labels: the last label tells of the next, but not of one 60 later.
    labels = np.repeat(np.random.default_rng(0).normal(size=300), 20)
    data = (np.ones((6000, 1)), labels)
    model = rr.Linear("squared", 1)
    told, untold = (
        rr.run(rr.auto(500, label_delay=x), model, data, label_delay=60).losses[1000:].mean()
        for x in (60, 0)
    )
    assert told < 1.2 * labels.var() / 2 < untold


@pytest.mark.parametrize(
    ("loss", "domain"),
    [
        exhaustive("poisson", None),
        exhaustive(rr.losses.Pinball(0.9), None),
        exhaustive("huber", rr.Ball(2.0)),
        exhaustive("log_wealth", rr.Simplex()),
        ("linear", rr.Simplex()),
    ],
)
def test_auto_learns_every_loss(loss, domain):
    rng = np.random.default_rng(0)
    features = np.exp(0.2 * rng.normal(size=(1500, 3)) + [0.1, 0, -0.1])
    labels = np.ones(1500) if loss == "linear" else rng.poisson(np.exp(features @ [1, -1, 1])) * 1.0
    model = rr.Linear(loss, 3)
    late = (features[1000:], labels[1000:])
    losses = rr.run(rr.auto(500, domain), model, (features, labels)).losses[1000:]
    (best,) = reference.optima(model, late, 500, domain)
    start = np.sum(jax.vmap(model, (None, 0, 0))(jnp.full((1, 3), bool(domain) / 3), *late))
    assert losses.sum() - best < 0.15 * (start - best)


@pytest.mark.parametrize(
    "optimizer",
    [
        pytest.param(rr.auto(100), id="auto", marks=pytest.mark.exhaustive),
        pytest.param(rr.kalman(0.01), id="kalman"),
        pytest.param(
            rr.fixed_share([rr.ogd(0.1), rr.convg_adam(0.3)], 100),
            id="fixed_share",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_sparse_rows_give_the_dense_result_also_across_a_checkpoint(optimizer):
    rng = np.random.default_rng(0)
    model = rr.Linear("logistic", 1100, 3)
    rows = rng.normal(size=(300, 1100)) * (rng.random((300, 1100)) < 1 / np.arange(1, 1101))
    rows[290, :100] = 1  # Longer than the others' padding.
    data = sparse.csr_array(rows), rows[:, :3].argmax(axis=1), rng.random(300)
    learn = rng.random(300) < 0.9
    with jax.enable_x64(True):
        expected = rr.Learner(optimizer, model)
        first = rr.Learner(optimizer, model)
        losses = expected.update((rows, *data[1:]), learn=learn).losses
        before = first.update(tuple(x[:20] for x in data), learn=learn[:20]).losses
        assert first.state.idle.max() == learn[:20].sum()
        saved = rr.RunState.from_arrays(first.state.to_arrays(), expected.state)
        second = rr.Learner(optimizer, model, state=saved)
        after = second.update(tuple(x[20:] for x in data), learn=learn[20:]).losses
        np.testing.assert_allclose(np.append(before, after), losses, atol=1e-8)
        np.testing.assert_allclose(second.params, expected.params, atol=1e-8)


@pytest.mark.exhaustive
def test_auto_does_not_pay_for_its_boldest_experts_in_its_first_samples():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        data = rng.normal(size=(20, 10)), rng.integers(2, size=20)
        losses = rr.run(rr.auto(), rr.Linear("logistic", 10, 2), data).losses
        assert losses.sum() < 2.5 * 20 * np.log(2)
