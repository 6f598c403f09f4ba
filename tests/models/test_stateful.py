"""Networks with state, and continual backpropagation."""

import pathlib
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rolling_regret as rr
from experiments import common
from tests import reference
from tests.experiment.test_resume import wait_for

nn = pytest.importorskip("flax.linen")
NETWORK = """
import flax.linen as nn, jax.numpy as jnp, optax, rolling_regret as rr

class Net(nn.Module):
    rate: float
    @nn.compact
    def __call__(self, rows):
        hidden = nn.relu(nn.BatchNorm(use_running_average=False, momentum=0.9)(nn.Dense(8)(rows)))
        return nn.Dense(3)(nn.Dropout(self.rate, deterministic=False)(hidden)), hidden

def model(rate):
    def init(key):
        found = Net(rate).init(key, jnp.zeros((2, 10)))
        return found["params"], found["batch_stats"]
    def loss(params, state, rows, labels, key):
        (scores, hidden), new = Net(rate).apply(
            {"params": params, "batch_stats": state}, rows, rngs={"dropout": key},
            mutable="batch_stats")
        losses = optax.softmax_cross_entropy_with_integer_labels(scores, labels)
        return losses, new["batch_stats"], [hidden]
    return rr.Stateful(init, loss)

def get_config():
    return {"data": {"generator": "abrupt_classes", "limit": 200_000}, "model.name": "net",
            "batch_size": 16, "learners": "convg_adam", "step_sizes": (0.01, 0.03)}
def models():
    return {"net": lambda config, stream: model(0.1)}
"""


def model(rate=0.0):
    exec(NETWORK, names := {"__name__": __name__})
    return names["model"](rate)


def test_batch_norm_equals_a_plain_loop_in_any_chunks():
    net, optimizer, (rows, labels) = model(), optax.adam(0.01), reference.random_data(0, 160, 10, 3)
    params, state = start = jax.jit(net.init)(jax.random.key(0))
    moments, expected = optimizer.init(params), []

    def mean_loss(params, state, rows, labels):
        losses, new_state, _ = net.loss(params, state, rows, labels, jax.random.key(0))
        return losses.mean(), (losses, new_state)

    @jax.jit
    def step(params, state, moments, rows, labels):
        gradient, (losses, state) = jax.grad(mean_loss, has_aux=True)(params, state, rows, labels)
        updates, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(params, updates), state, moments, losses

    for batch in np.split(np.arange(160), 10):
        for place in range(16):
            so_far = np.append(
                batch[: place + 1], np.maximum(batch - 16, 0)[place + 1 :] * (batch[0] > 0)
            )
            expected.append(step(params, state, moments, rows[so_far], labels[so_far])[-1][place])
        params, state, moments, _ = step(params, state, moments, rows[batch], labels[batch])
    found = rr.run(optimizer, net, (rows, labels), params=tuple(start), batch_size=16)
    np.testing.assert_allclose(found.losses, expected, atol=1e-4)
    np.testing.assert_allclose(
        found.params.state["BatchNorm_0"]["var"], state["BatchNorm_0"]["var"], 1e-4
    )
    cut = rr.run(
        optimizer,
        net,
        [(rows[:41], labels[:41]), (rows[41:], labels[41:])],
        params=start,
        batch_size=16,
    )
    jax.tree.map(np.testing.assert_array_equal, cut.params, found.params)
    np.testing.assert_array_equal(cut.losses, found.losses)
    pure = rr.scan_stream(
        optimizer, net, rr.init_state(optimizer, net, start), (rows, labels), batch_size=16
    )
    np.testing.assert_allclose(pure[1].losses, expected, atol=1e-4)


def centred_loss(weight, mean, rows, labels, key):
    """Centres a feature on the batch's mean, as BatchNorm does."""
    losses = (weight * (rows[:, 0] - rows.mean()) - labels) ** 2 / 2
    return losses, (mean + rows.mean()) / 2, None


def centred_score(weight, mean, rows, labels, key):
    return (weight * (rows[:, 0] - mean) - labels) ** 2 / 2


def centred_by_hand(values, labels, size, delay, has_score):
    weight, mean, waiting, losses, last = 1.0, 0.0, [], [], [0] * size
    for row, value in enumerate(values):
        centre = mean if has_score else values[[*waiting, row, *last[len(waiting) + 1 :]]].mean()
        losses.append((weight * (value - centre) - labels[row]) ** 2 / 2)
        if row >= delay:
            waiting.append(row - delay)
        if len(waiting) == size:
            centred = values[waiting] - values[waiting].mean()
            weight -= 0.1 * np.mean((weight * centred - labels[waiting]) * centred)
            mean = (mean + values[waiting].mean()) / 2
            last, waiting = waiting, []
    return losses


@pytest.mark.parametrize("delay", [0, 3])
@pytest.mark.parametrize("score", [None, centred_score])
def test_a_score_depends_on_no_later_row_and_on_no_cut(score, delay):
    values, labels = np.random.default_rng(0).normal(size=(2, 30))
    rows, optimizer = values[:, None], rr.ogd(0.1)
    net = rr.Stateful(lambda key: (1.0, 0.0), centred_loss, score)
    expected = centred_by_hand(values, labels, 4, delay, has_score=bool(score))
    options = {"batch_size": 4, "label_delay": delay}

    parts = [(rows[x], labels[x]) for x in np.split(np.arange(30), [1, 2, 7, 8, 18])]
    losses = rr.run(optimizer, net, parts, **options).losses
    if not delay:
        learner = rr.Learner(optimizer, net, batch_size=4)
        by_learner = np.concatenate([learner.update(part).losses for part in parts])
        np.testing.assert_array_equal(by_learner, losses)
    np.testing.assert_allclose(losses, expected, atol=1e-5)
    np.testing.assert_array_equal(rr.run(optimizer, net, (rows, labels), **options).losses, losses)

    state = rr.init_state(optimizer, net)
    losses = []
    for part in np.split(np.arange(30), [] if delay else [7, 12]):
        state, outputs = rr.scan_stream(
            optimizer, net, state, (rows[part], labels[part]), **options
        )
        losses += outputs.losses.tolist()
    np.testing.assert_allclose(losses, expected, atol=1e-5)


@pytest.mark.exhaustive
def test_a_sweep_resumes_to_the_same_bits_after_a_kill(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pathlib.Path("c.py").write_text(NETWORK)
    call = common.command("killed", "--config=c.py", "--save_seconds=0")
    with subprocess.Popen(call) as process:
        wait_for(pathlib.Path("killed/summary.json").exists, process)
        process.kill()
    assert not rr.load("killed").summary["complete"]
    subprocess.run(call, check=True)
    subprocess.run(common.command("whole", "--config=c.py"), check=True)
    for killed, whole in zip(rr.load("killed").runs, rr.load("whole").runs, strict=True):
        assert killed.summary == whole.summary
        jax.tree.map(np.testing.assert_array_equal, killed.params, whole.params)
    assert rr.load("whole").best.params["state"]["BatchNorm_0"]["mean"].any()


def test_a_recurrent_state_of_integers_and_a_wrong_result():
    def loss(weight, seen, rows, labels, key):
        return (weight - labels) ** 2, seen + len(labels), None

    data = np.zeros((9, 1)), np.ones(9)
    found = rr.run(rr.ogd(0.1), rr.Stateful(lambda key: (0.0, 0), loss), data, batch_size=2)
    assert found.params.state == 8 and found.params.state.dtype == jnp.int32
    with pytest.raises(rr.InputError, match="losses, state, aux"):
        rr.run(rr.ogd(0.1), rr.Stateful(lambda key: (0.0, 0), lambda *x: loss(*x)[0]), data)


def test_continual_backprop_replaces_the_least_useful_mature_unit():
    params = [
        {"kernel": jnp.ones((2, 4)), "bias": jnp.ones(4)},
        {"kernel": jnp.array([[1.0], [2], [0.1], [3]])},
    ]
    rule, active = (
        optax.chain(optax.sgd(0.1), rr.continual_backprop(1 / 8, maturity=2)),
        jnp.array([[1.0, 1, 1, 1]]),
    )
    state, zeros = rule.init(params), optax.tree.zeros_like(params)
    for _ in range(4):  # Half a unit is owed for each of the last two.
        assert (params[0]["kernel"] == 1).all()
        updates, state = rule.update(zeros, state, params, aux=[active])
        params = optax.apply_updates(params, updates)
    assert (params[0]["kernel"] != 1).all(axis=0).tolist() == [False, False, True, False]
    assert params[1]["kernel"].ravel().tolist() == [1, 2, 0, 3] and params[0]["bias"][2] == 0
    with pytest.raises(rr.InputError, match="aux="):
        rule.update(zeros, state, params)
    data = reference.random_data(0, 640, 10, 3)
    found = rr.run(
        optax.chain(optax.sgd(0.1), rr.continual_backprop(0.05, 5)), model(), data, batch_size=16
    )
    assert found.state.opt_state[1].layers[0].age.min() < 10


def test_continual_backprop_takes_equinoxs_layers():
    eqx = pytest.importorskip("equinox")
    params = [eqx.nn.Linear(*x, key=jax.random.key(0)) for x in ((3, 5), (5, 3))]
    rule, active = rr.continual_backprop(1 / 5, maturity=0), jnp.array([1.0, 0, 1, 1, 1])
    updates, _ = rule.update(optax.tree.zeros_like(params), rule.init(params), params, aux=active)
    assert updates[0].weight.any(axis=1).tolist() == [False, True, False, False, False]
    assert not optax.apply_updates(params, updates)[1].weight[:, 1].any()


@pytest.mark.parametrize("has_score", [False, True])
def test_the_accuracy_is_that_of_the_largest_logit(has_score):
    features, labels = reference.random_data(0, 24, 4, classes=3)
    weights = np.random.default_rng(0).normal(size=(4, 3))

    def score(params, state, rows, labels, key):
        return optax.softmax_cross_entropy_with_integer_labels(rows @ params, labels)

    def loss(params, state, *batch):
        return score(params, state, *batch), state, None

    model = rr.Stateful(
        lambda key: (weights, ()), loss, score if has_score else None, num_classes=3
    )
    result = rr.run(rr.ogd(0.0), model, (features, labels), batch_size=4)
    np.testing.assert_array_equal(result.aux["accuracy"], (features @ weights).argmax(1) == labels)


def test_the_last_batch_is_stored_with_the_state():
    values, labels = np.random.default_rng(0).normal(size=(2, 20))
    net, optimizer = rr.Stateful(lambda key: (1.0, 0.0), centred_loss), rr.ogd(0.1)
    first = rr.run(optimizer, net, (values[:8, None], labels[:8]), batch_size=4)
    state = rr.RunState.from_arrays(first.state.to_arrays(), rr.init_state(optimizer, net))
    rest = rr.run(optimizer, net, (values[8:, None], labels[8:]), batch_size=4, state=state)
    expected = centred_by_hand(values, labels, 4, 0, has_score=False)
    np.testing.assert_allclose(rest.losses, expected[8:], atol=1e-5)
