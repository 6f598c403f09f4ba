"""The accelerator's code paths, on whatever device is at hand, with XLA's optimisations on."""

import time
import types
from concurrent import futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rolling_regret as rr
from rolling_regret._core import hardware
from rolling_regret.experiment import capacity
from rolling_regret.regret.solvers import batches
from rolling_regret.scan import learner, sweep
from tests import reference
from tests.regret.test_certificates import assert_certified
from tests.scan.test_run import DATA, MODEL, uneven_rows

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")


@pytest.mark.parametrize("rows", ["dense", pytest.param("sparse", marks=pytest.mark.exhaustive)])
def test_the_accelerators_scan_alone_and_stacked(rows, monkeypatch):
    monkeypatch.setattr(hardware, "current", lambda: hardware.ACCELERATOR)
    wide = rr.Linear("logistic", 1500, 3), uneven_rows(40)
    model, data = (MODEL, DATA) if rows == "dense" else wide
    dense = data[0] if rows == "dense" else data[0].toarray()

    def expected(step, delay):
        rule = reference.ConvgAdam(step)
        return reference.run(rule, "logistic", model.shape, dense, data[1], model.l2, delay)[0]

    alone = rr.run(rr.convg_adam(0.01), model, data, label_delay=2)
    np.testing.assert_allclose(alone.losses, expected(0.01, 2), atol=1e-4)
    rules = [rr.convg_adam(0.01), rr.convg_adam(0.03)]
    runs = sweep.Sweep([(x, model, learner.initial_state(x, model, None, 0)) for x in rules])
    found = runs.update(data).losses
    np.testing.assert_allclose(found, [expected(0.01, 0), expected(0.03, 0)], atol=1e-4)


@pytest.mark.parametrize(
    ("device", "loss", "width", "l2"),
    [
        ("ACCELERATOR", "hinge", 3, 0.05),
        pytest.param("ACCELERATOR", "squared", 3, 0.0, marks=pytest.mark.exhaustive),
        pytest.param("ACCELERATOR", "logistic", 520, 0.05, marks=pytest.mark.exhaustive),
        pytest.param("CPU", "hinge", 3, 0.05, marks=pytest.mark.exhaustive),
        ("CPU", "squared", 3, 0.0),
        pytest.param("CPU", "logistic", 520, 0.05, marks=pytest.mark.exhaustive),
    ],
)
def test_certificates_hold(device, loss, width, l2, monkeypatch):
    monkeypatch.setattr(hardware, "current", lambda: getattr(hardware, device))
    classes = None if loss == "squared" else 3
    model, data = rr.Linear(loss, width, classes, l2), reference.random_data(7, 40, width, classes)
    regret = rr.window_regret(np.ones(40), model, data, 16, every_window=True)
    starts = [0, 9, 17, 24]
    optima = reference.optima(model, data, 16, None, starts)
    assert_certified(regret, np.ones(40), optima, 16, 0.01, starts)


def test_a_certificates_product_and_reduction_are_compiled_rightly():
    @hardware.certifying_jit()
    @jax.vmap
    def squared_lengths(row):
        return jnp.sum((jnp.diag(jnp.arange(1.0, 4)) @ row) ** 2)

    rows = np.random.default_rng(0).normal(size=(16_385, 3))
    with jax.enable_x64(True):
        np.testing.assert_allclose(squared_lengths(rows), np.square(rows) @ [1, 4, 9], rtol=1e-12)


@pytest.mark.exhaustive
def test_in_lockstep_the_solvers_batches_are_filled_and_the_worst_window_is_the_same(monkeypatch):
    model, data = rr.Linear("hinge", 3, 3, 0.01), reference.random_data(3, 900, 3, 3)
    losses = rr.run(rr.ogd(0.1), model, data).losses
    expected, sizes, solve = rr.window_regret(losses, model, data, 200).worst, [], batches.solve

    def counted(posed, warm, jobs, effort):
        assert len({job[:2] for job in jobs}) == len(jobs)
        sizes.append(len(jobs))
        return solve(posed, warm, jobs, effort)

    monkeypatch.setattr(hardware, "current", lambda: hardware.ACCELERATOR)
    monkeypatch.setattr(batches, "solve", counted)
    found = rr.window_regret(losses, model, data, 200).worst
    assert found.converged and found.lower <= expected.upper and expected.lower <= found.upper
    assert np.mean(sizes) > 0.6 * hardware.ACCELERATOR.cheap_solves


def test_a_sweep_that_does_not_fit_on_the_accelerators_is_refused(monkeypatch):
    def refusal(*used):
        stats = [{"bytes_limit": 10**8, "bytes_in_use": x} for x in used]
        devices = [types.SimpleNamespace(memory_stats=x.copy) for x in stats]
        monkeypatch.setattr(jax, "local_devices", lambda: devices)
        capacity.check(
            capacity.measure_budget([(rr.ogd(0.1), rr.Linear("squared", 10**6))] * 10, [])
        )

    refusal(0, 0)
    for used in ([0], [0, 9 * 10**7]):  # The weights alone take 40 MB.
        with pytest.raises(rr.InputError, match=r"0\.1 GB on the accelerator.*fewer step sizes"):
            refusal(*used)


def test_threads_that_ask_at_once_get_the_same_kernel():
    kernel = hardware.cache_without_lock(lambda: time.sleep(0.05) or object())
    with futures.ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: kernel(), range(2))
    assert first is second
