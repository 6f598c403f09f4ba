"""Mistakes that would otherwise give plausible numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rolling_regret as rr
from tests import reference

MODEL, DATA = rr.Linear("logistic", 3, 2), reference.random_data(0, 40, 3, 2)


def scanned(optimizer, data, **options):
    return rr.scan_stream(optimizer, MODEL, rr.init_state(optimizer, MODEL), data, **options)


def test_a_label_that_is_no_class_has_no_loss():
    losses = scanned(rr.ogd(0.1), (DATA[0][:4], np.array([0, -1, 2, 1])))[1].losses
    assert np.isnan(losses).tolist() == [False, True, True, False]


def test_window_sums_of_several_axes_need_one_named():
    with pytest.raises(rr.InputError, match="axis="):
        rr.window_sums(np.ones((3, 10)), 2)


def test_a_path_that_is_too_short():
    path = jnp.zeros((30, 2, 3))
    with pytest.raises(rr.InputError, match="too short"):
        rr.comparator_regret(np.ones(40), MODEL, DATA, lambda t: path[t], 10)
    with pytest.raises(rr.InputError, match="each of the 40"):
        rr.dynamic_regret(np.ones(40), MODEL, DATA, path)


@pytest.mark.parametrize("delay", [3, 50])
def test_late_labels_in_the_pure_scan(delay):
    state, outputs = scanned(rr.ogd(0.1), DATA, label_delay=delay)
    expected, _ = reference.run(reference.OGD(0.1), "logistic", (2, 3), *DATA, delay=delay)
    np.testing.assert_allclose(outputs.losses, expected, rtol=1e-4)
    assert state.position == max(40 - delay, 0)


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("transform", [jax.grad, jax.vmap])
def test_a_tracer_in_an_optimizers_closure_is_refused(transform):
    def total(step_size):
        return rr.run(optax.sgd(step_size), MODEL, DATA).losses.sum()

    with pytest.raises(rr.InputError, match="scan_stream"):
        transform(total)(0.1 if transform is jax.grad else jnp.array([0.1, 0.2]))


def test_a_value_error_of_ones_own_is_not_taken_for_a_tracer():
    def fail(gradient, params):
        raise ValueError("Ours, although it speaks of a top-level jax.jit.")

    with pytest.raises(ValueError, match="Ours"):
        rr.run(optax.stateless(fail), MODEL, DATA)


def test_a_custom_loss_without_its_key():
    with pytest.raises(rr.InputError, match="must take"):
        rr.Custom(lambda key: 0.0, lambda params, features, label: 0.0)


@pytest.mark.exhaustive
def test_kinks_that_cancel_are_named():
    def loss(scores, label):
        return jnp.maximum(scores[0], 0) - scores[0] * label + jnp.log1p(jnp.exp(-abs(scores[0])))

    with pytest.raises(rr.InputError, match=r"gradient is wrong .* at 0"):
        rr.window_regret(np.ones(40), rr.Linear(loss, 3), (DATA[0], 1.0 * DATA[1]), 20)
