"""ConvgAdam on the hinge loss, where steps with a zero gradient are put off."""

import jax
import numpy as np
import pytest
from scipy import sparse

import rolling_regret as rr
from tests import reference
from tests.scan.test_run import cut

WIDTH = 1031
MODEL, OPTIMIZER = rr.Linear("hinge", WIDTH, 3), rr.convg_adam(0.001, 0.9, 0.95)
RNG = np.random.default_rng(0)
LABELS = RNG.integers(0, 3, 300)
FEATURES = RNG.normal(size=(300, WIDTH)) + 0.25 * RNG.normal(size=(3, WIDTH))[LABELS]
DATA = FEATURES, LABELS


@pytest.mark.parametrize("b1", [0.0, 0.9])
def test_is_exactly_algorithm_2(b1):
    losses, weights = reference.run(
        reference.ConvgAdam(0.001, b1, 0.95), "hinge", (3, WIDTH), *DATA
    )
    with jax.enable_x64(True):
        result = rr.run(rr.convg_adam(0.001, b1, 0.95), MODEL, DATA)
    assert (result.state.idle is not None) == (losses[-1] == 0)
    assert 0.2 < np.mean(losses == 0) < 0.9
    assert result.state.opt_state.count == 300
    np.testing.assert_allclose(result.losses, losses, atol=1e-10)
    np.testing.assert_allclose(result.params, weights, atol=1e-10)


def test_chunks_and_checkpoints_change_nothing():
    state, losses = rr.run(OPTIMIZER, MODEL, []).state, []
    for chunk in cut(DATA, 7):
        state = rr.RunState.from_arrays(state.to_arrays(), like=state)
        result = rr.run(OPTIMIZER, MODEL, chunk, state=state)
        state, losses = result.state, [*losses, *result.losses]
    np.testing.assert_array_equal(losses, rr.run(OPTIMIZER, MODEL, DATA).losses)


def test_the_sparse_scan_takes_over_its_pending_steps():
    chunks = cut(DATA, 30)
    mixed = [(sparse.csr_array(x) if i % 2 else x, y) for i, (x, y) in enumerate(chunks)]
    with jax.enable_x64(True):
        whole = rr.run(OPTIMIZER, MODEL, DATA).losses
        np.testing.assert_allclose(rr.run(OPTIMIZER, MODEL, mixed).losses, whole, atol=1e-9)


def test_rows_that_are_only_scored():
    learn = np.arange(300) % 3 > 0
    found = rr.Learner(OPTIMIZER, MODEL).update(DATA, learn=learn).losses
    kept = rr.run(OPTIMIZER, MODEL, tuple(part[learn] for part in DATA))
    np.testing.assert_array_equal(found[learn], kept.losses)
