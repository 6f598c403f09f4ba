import jax
import numpy as np
import pytest

import rolling_regret as rr
from tests import reference
from tests.regret.test_least_squares import awkward, exact_optimum
from tests.scan.test_run import cut


@pytest.mark.exhaustive
def test_the_squared_loss_under_jit_with_traced_data():
    optima = jax.jit(lambda data: rr.window_optima(rr.Linear("squared", 5), data, 24))
    for kind in ("plain", "dependent", "timestamp", "outliers", "fill value"):
        features, labels = awkward(kind)
        features[50, 1:3] += 1e20 * (kind == "fill value")
        with jax.enable_x64(True):
            lower, upper = map(np.asarray, optima((features, labels)))
        truth = [exact_optimum(features[x : x + 24], labels[x : x + 24], 0) for x in range(77)]
        assert (lower <= truth).all() and (truth <= upper).all()
        np.testing.assert_allclose(lower[:27], truth[:27], rtol=2e-6)


@pytest.mark.parametrize(("loss", "classes"), [("hinge", 3), ("linear", None), ("squared", None)])
def test_known_data_gives_float32_bounds_that_hold_also_inside_jit(loss, classes):
    model, data = rr.Linear(loss, 3, classes, 0.05), reference.random_data(0, 40, 3, classes)
    lower, upper = jax.jit(lambda: rr.window_optima(model, cut(data, 7), 16))()
    truth = reference.optima(model, data, 16, None)
    assert lower.dtype == np.float32 and (lower < upper).all()
    assert (lower <= truth + 1e-6).all() and (truth <= upper + 1e-6).all()
    np.testing.assert_allclose(lower, truth, rtol=1.01e-3)


def test_no_cumulative_sum_runs_on_the_host(monkeypatch):
    model, data = rr.Linear("hinge", 3, 3, 0.05), reference.random_data(0, 40, 3, 3)
    monkeypatch.setattr(np, "cumsum", None)
    assert rr.window_regret(np.ones(40), model, data, 16, curve=True).solves > 0
