"""Stacked sweeps and `shard_map`, on three virtual devices.

JAX fixes its number of devices as it starts, so the checks run in one other process.
"""

import multiprocessing
from concurrent import futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rolling_regret as rr
from rolling_regret.scan import learner, sweep
from tests import reference
from tests.scan import test_lazy_updates as lazy
from tests.scan.test_run import DATA, MODEL, cut, uneven_rows

EXHAUSTIVE = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def on_three_devices():
    """Calls a function of this module in the other process."""
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("JAX_NUM_CPU_DEVICES", "3")
            assert pool.submit(count_devices).result() == 3
        yield lambda check, *args: pool.submit(check, *args).result()


def count_devices():
    return jax.device_count()


def count_shards(runs):
    """The number of devices that each stack is on. No result shows it."""
    return [len(job.setup.recipe.args[0].sharding.device_set) for job in runs._jobs]


def check_a_sweep_is_sharded(rows):
    if rows == "dense":
        data = reference.random_data(0, 200, 5, classes=3)
        model = rr.Linear("logistic", 5, 3)
    else:
        data = uneven_rows(100)
        model = rr.Linear("logistic", 1500, 3)
    optimizers = [rr.convg_adam(step) for step in (0.01, 0.02, 0.03, 3e38)] + [rr.ogd(0.1)]
    first, second = cut(data, len(data[1]) // 2)

    runs = sweep.Sweep([(x, model, learner.initial_state(x, model, None, 0)) for x in optimizers])
    before = runs.update(first).losses
    resumed = sweep.Sweep([(x, model, s) for x, s in zip(optimizers, runs.states(), strict=True)])
    losses = np.hstack([before, resumed.update(second).losses])
    params = resumed.params()

    assert count_shards(resumed) == [3, 1]
    assert not np.isfinite(losses[3]).all()
    for index in (0, 1, 2, 4):
        alone = rr.run(optimizers[index], model, data)
        np.testing.assert_allclose(losses[index], alone.losses, atol=1e-4)
        np.testing.assert_allclose(params[index], alone.params, atol=1e-4)


@pytest.mark.parametrize("rows", ["dense", pytest.param("sparse", marks=EXHAUSTIVE)])
def test_a_sweep_is_sharded(on_three_devices, rows):
    on_three_devices(check_a_sweep_is_sharded, rows)


def check_a_stack_takes_each_runs_pending_steps(width):
    model = rr.Linear("hinge", width, 3)
    data = lazy.FEATURES[:, :width], lazy.LABELS
    step_sizes = (0.001, 0.002)
    expected = np.array(
        [
            reference.run(reference.ConvgAdam(step, 0.9, 0.95), "hinge", model.shape, *data)[0]
            for step in step_sizes
        ]
    )
    stop = 150 + np.argmin(expected[:, 149:].sum(axis=0))  # Just after a sample with no loss.
    first, rest = cut(data, stop)
    with jax.enable_x64(True):
        rules = [rr.convg_adam(step, 0.9, 0.95) for step in step_sizes]
        members = [sweep.Member(rule, model, rr.run(rule, model, first).state) for rule in rules]
        assert all(member.state.idle is not None for member in members)
        runs = sweep.Sweep(members)
        assert count_shards(runs) == [2]
        np.testing.assert_allclose(runs.update(rest).losses, expected[:, stop:], atol=1e-9)


# The first is too narrow for the sparse scan.
@pytest.mark.parametrize("width", [800, pytest.param(lazy.WIDTH, marks=EXHAUSTIVE)])
def test_a_stack_takes_each_runs_pending_steps(on_three_devices, width):
    on_three_devices(check_a_stack_takes_each_runs_pending_steps, width)


def check_shard_map(rule, sharded, options):
    """Each device gets another step size, or another stream."""
    make = {"convg_adam": rr.convg_adam, "auto": lambda step: rr.auto(10 / step)}[rule]
    step_sizes = jnp.array([0.1, 0.05, 0.02])
    streams = cut(DATA, 40)[:3]

    def losses_of(step_size, stream):
        optimizer = make(step_size)
        state = rr.init_state(optimizer, MODEL)
        return rr.scan_stream(optimizer, MODEL, state, stream, **options)[1].losses

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    split = jax.sharding.PartitionSpec("x")
    shard = jax.shard_map(mesh=mesh, in_specs=split, out_specs=split)
    alone = jax.jit(losses_of)
    if sharded == "step sizes":
        found = jax.jit(shard(lambda step: losses_of(step[0], streams[0])))(step_sizes)
        expected = [alone(step, streams[0]) for step in step_sizes]
    else:
        found = jax.jit(shard(lambda stream: losses_of(0.1, stream)))(cut(DATA, 120)[0])
        expected = [alone(step_sizes[0], stream) for stream in streams]
    assert len(found.sharding.device_set) == 3
    np.testing.assert_allclose(found, np.concatenate(expected), rtol=1e-3)


@pytest.mark.parametrize(
    ("rule", "sharded", "options"),
    [
        ("convg_adam", "step sizes", {}),
        ("convg_adam", "streams", {"batch_size": 4, "label_delay": 3}),
        pytest.param("convg_adam", "streams", {}, marks=EXHAUSTIVE),
        pytest.param("auto", "step sizes", {}, marks=EXHAUSTIVE),
        pytest.param("auto", "streams", {}, marks=EXHAUSTIVE),
    ],
)
def test_scan_stream_goes_under_shard_map(on_three_devices, rule, sharded, options):
    on_three_devices(check_shard_map, rule, sharded, options)
