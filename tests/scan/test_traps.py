"""Mistakes that would otherwise give plausible numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rolling_regret as rr
from tests import reference

pytestmark = pytest.mark.usefixtures("quick_compilation")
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


@pytest.mark.parametrize("make", [rr.convg_adam, lambda step: rr.auto(10 / step)])
def test_shard_map_over_step_sizes_or_streams(make):
    mesh, split = (
        jax.sharding.Mesh(np.array(jax.devices()[:1]), ("x",)),
        jax.sharding.PartitionSpec("x"),
    )
    expected = scanned(make(0.1), DATA)[1].losses
    for function, argument in (
        (lambda step: scanned(make(step[0]), DATA)[1].losses, jnp.array([0.1])),
        (lambda rows: scanned(make(0.1), (rows, DATA[1]))[1].losses, jnp.asarray(DATA[0])),
    ):
        found = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=split, out_specs=split))(
            argument
        )
        np.testing.assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.parametrize("delay", [3, 50])
def test_late_labels_in_the_pure_scan(delay):
    state, outputs = scanned(rr.ogd(0.1), DATA, label_delay=delay)
    expected, _ = reference.run(reference.OGD(0.1), "logistic", (2, 3), *DATA, delay=delay)
    np.testing.assert_allclose(outputs.losses, expected, rtol=1e-4)
    assert state.position == max(40 - delay, 0)


def test_a_custom_loss_without_its_key():
    with pytest.raises(rr.InputError, match="must take"):
        rr.Custom(lambda key: 0.0, lambda params, features, label: 0.0)


def test_kinks_that_cancel_are_named():
    def loss(scores, label):
        return jnp.maximum(scores[0], 0) - scores[0] * label + jnp.log1p(jnp.exp(-abs(scores[0])))

    with pytest.raises(rr.InputError, match=r"gradient is wrong .* at 0"):
        rr.window_regret(np.ones(40), rr.Linear(loss, 3), (DATA[0], 1.0 * DATA[1]), 20)
