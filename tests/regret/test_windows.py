import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rolling_regret as rr
from rolling_regret.regret import windows
from tests import reference


@pytest.mark.parametrize("window", [1, 2, 5, 6, 11, 12])
def test_matches_direct_sums_also_under_jit_and_vmap(window):
    values = np.random.default_rng(0).normal(size=(12, 2, 3))
    expected = reference.sums(values, window)
    np.testing.assert_allclose(rr.window_sums(values, window, axis=0), expected, atol=1e-14)
    moved = rr.window_sums(np.moveaxis(values, 0, 2), window, axis=-1)
    np.testing.assert_allclose(np.moveaxis(moved, 2, 0), expected, atol=1e-14)
    batched = jax.jit(jax.vmap(lambda x: rr.window_sums(x, window, axis=0), 1, 1))(values)
    np.testing.assert_allclose(batched, expected, atol=1e-5)


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
class TestAwkwardValues:
    def test_zeros_after_large_losses_sum_to_zero(self, array):
        values = np.append(np.random.default_rng(0).uniform(100, 900, 100_003), np.zeros(3000))
        sums = np.asarray(rr.window_sums(array(values.astype(np.float32)), 1000))
        assert sums.min() == 0 and not sums[100_003:].any()

    @pytest.mark.parametrize("bad", [np.inf, np.nan])
    def test_a_bad_value_touches_only_its_windows(self, array, bad):
        sums = np.asarray(rr.window_sums(array(np.where(np.arange(50) == 23, bad, 1)), 10))
        assert np.flatnonzero(sums != 10).tolist() == list(range(14, 24))

    def test_narrow_types_do_not_overflow(self, array):
        for dtype in (bool, np.uint8, np.float16):
            assert rr.window_sums(array(np.ones(2049, dtype)), 2049).tolist() == [2049]


@pytest.mark.parametrize("window", [0, -1, 2.5, 4])
def test_bad_window(window):
    with pytest.raises(rr.InputError, match="window"):
        rr.window_sums(np.ones(3), window)


@pytest.mark.parametrize(("capacity", "shared"), [(64, True), (2**15, False)])
def test_the_devices_sums_of_any_number_of_series(capacity, shared, compilations):
    values = np.random.default_rng(0).normal(size=(50, 17))
    for series in (1, 8, 17):
        compilations.clear()
        found = windows.device_window_sums(values[:, :series], 7, capacity)
        np.testing.assert_allclose(found, reference.sums(values[:, :series], 7), atol=1e-13)
    assert bool(compilations) != shared
