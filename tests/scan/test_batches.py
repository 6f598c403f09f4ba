"""Mini-batches, alone and with late labels, in `run` and in `scan_stream`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import rolling_regret as rr
from tests import reference

DATA = reference.random_data(0, 103, 3, classes=3)
MODEL, SIZE = rr.Linear("logistic", 3, 3, l2=0.01), 8


def expected(delay=0, counts=None):
    """A batch is learnt when the label of its last sample arrives."""
    rule, weights, losses = reference.ConvgAdam(0.1), np.zeros((3, 3)), []
    counts = np.ones(103) if counts is None else counts

    def evaluated(t):
        loss, gradient = reference.loss_and_gradient("logistic", weights, DATA[0][t], DATA[1][t])
        return counts[t] * loss + 0.005 * np.sum(weights**2), counts[t] * gradient + 0.01 * weights

    for t in range(103):
        losses.append(evaluated(t)[0])
        if (known := t + 1 - delay) > 0 and known % SIZE == 0:
            gradients = [evaluated(s)[1] for s in range(known - SIZE, known)]
            weights = rule.step(weights, np.mean(gradients, axis=0))
    return losses, weights


@pytest.mark.parametrize("delay", [0, 3, 20])
def test_every_sample_is_scored_before_its_batch_is_learnt(delay):
    found = rr.run(rr.convg_adam(0.1), MODEL, DATA, batch_size=SIZE, label_delay=delay)
    losses, weights = expected(delay)
    np.testing.assert_allclose(found.losses, losses, rtol=1e-4)
    np.testing.assert_allclose(found.params, weights, atol=1e-5)


def test_sample_weights_and_sparse_rows():
    counts = np.random.default_rng(1).uniform(0, 2, 103)
    data = sparse.csr_array(DATA[0]), DATA[1], counts
    found = rr.run(rr.convg_adam(0.1), MODEL, data, batch_size=SIZE)
    np.testing.assert_allclose(found.losses, expected(counts=counts)[0], rtol=1e-4)


def test_chunks_and_saved_states_may_end_within_a_batch():
    optimizer, state, parts = rr.convg_adam(0.1), None, []
    for rows in np.split(np.arange(103), [3, 5, 5, 29, 64]):
        learner = rr.Learner(optimizer, MODEL, state=state, batch_size=SIZE)
        parts.append(learner.update((DATA[0][rows], DATA[1][rows])).losses)
        state = rr.RunState.from_arrays(learner.state.to_arrays(), rr.init_state(optimizer, MODEL))
    whole = rr.run(optimizer, MODEL, DATA, batch_size=SIZE)
    np.testing.assert_array_equal(np.concatenate(parts), whole.losses)


def test_the_pure_scan_takes_the_same_batches():
    optimizer = rr.convg_adam(0.1)
    scan = jax.jit(lambda *x: rr.scan_stream(optimizer, MODEL, *x, batch_size=SIZE))
    state, first = scan(rr.init_state(optimizer, MODEL), tuple(x[:21] for x in DATA))
    state, second = scan(state, tuple(x[21:] for x in DATA))
    losses, weights = expected()
    np.testing.assert_allclose(np.append(first.losses, second.losses), losses, rtol=1e-4)
    np.testing.assert_allclose(state.params, weights, atol=1e-5)


def test_each_sample_of_a_batch_has_a_key_of_its_own():
    def loss(weight, features, label, key):
        return weight, {"draw": jax.random.bits(key)}

    model = rr.Custom(lambda key: 0.0, loss)
    alone, together = (rr.run(rr.ogd(1.0), model, DATA, batch_size=x) for x in (1, SIZE))
    assert len(set(together.aux["draw"])) == 103
    np.testing.assert_array_equal(alone.aux["draw"], together.aux["draw"])
    assert together.params == -(103 // SIZE)


@pytest.mark.parametrize("size", [0, -1, 2.5, "8"])
def test_a_wrong_size_is_refused(size):
    with pytest.raises(rr.InputError, match="batch_size"):
        rr.run(rr.ogd(0.1), MODEL, DATA, batch_size=size)


def scan_losses(optimizer, model, data, **options):
    state = rr.init_state(optimizer, model)
    return rr.scan_stream(optimizer, model, state, data, **options)[1].losses


def noisy_loss(weights, features, label, key):
    return (weights @ features - label + jax.random.normal(key)) ** 2 / 2, {}


NOISY = rr.Custom(lambda key: jnp.zeros(3), noisy_loss)


@pytest.mark.parametrize(
    ("size", "delay", "num_before"),
    [
        (SIZE, 3, 21),
        (1, 3, 21),
        pytest.param(SIZE, 20, 0, marks=pytest.mark.exhaustive),
        pytest.param(SIZE, 200, 21, marks=pytest.mark.exhaustive),
        pytest.param(SIZE, 7, 0, marks=pytest.mark.exhaustive),
    ],
)
def test_the_pure_scan_takes_batches_and_late_labels_as_run_does(size, delay, num_before):
    """The model is random, and the state may hold the samples of an unfinished batch."""
    optimizer = rr.ogd(0.05)
    data = *DATA, np.linspace(0, 2, 103)
    before = tuple(part[:num_before] for part in data)
    start = rr.run(optimizer, NOISY, before, batch_size=SIZE).state
    options = {"batch_size": size, "label_delay": delay}

    expected = rr.run(optimizer, NOISY, data, state=start, **options)
    state, outputs = jax.jit(lambda x: rr.scan_stream(optimizer, NOISY, start, x, **options))(data)
    np.testing.assert_allclose(outputs.losses, expected.losses, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(state.params, expected.params, atol=1e-5)
    assert state.position == expected.state.position
    chex.assert_trees_all_close(state.pending, expected.state.pending, rtol=1e-6)


def test_batches_with_late_labels_go_under_vmap_and_grad():
    options = {"batch_size": SIZE, "label_delay": 3}

    def total(step_size):
        return scan_losses(rr.ogd(step_size), MODEL, DATA, **options).sum()

    def total_of_run(step_size):
        return rr.run(rr.ogd(step_size), MODEL, DATA, **options).losses.sum()

    step_sizes = [0.1, 0.5]
    with jax.enable_x64(True):
        totals, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(jnp.array(step_sizes))
        expected = [total_of_run(x) for x in step_sizes]
        differences = [(total_of_run(x + 1e-6) - total_of_run(x - 1e-6)) / 2e-6 for x in step_sizes]
    np.testing.assert_allclose(totals, expected, rtol=1e-10)
    np.testing.assert_allclose(slopes, differences, rtol=1e-5)
