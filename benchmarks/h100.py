"""Compiles our programs for an H100, and counts kernels and host reads. Nothing runs on a GPU.

It needs no card, but it does need `jax[cuda12]`, which is large, so give it its own environment.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"  # The plugin then compiles without looking for a driver.

import jax
import numpy as np
import optax
from absl import app
from jax.experimental import topologies

import rolling_regret as rr
from rolling_regret._core import placement

_SAMPLES = 1024
_FEATURES = 20
_CLASSES = 3
_WINDOW = 256
# The card's published figures, in the text form of XLA's GpuTargetConfigProto.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
}
"""
_HEADING = re.compile(r"(ENTRY )?%(?P<name>\S+) \(.*\{$")
_KERNEL = re.compile(r" (fusion|copy|custom-call|sort)\(")
_CALLED = re.compile(
    r"(?:body|true_computation|false_computation)=%\S+|branch_computations=\{.*?\}"
)
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


class Cost(NamedTuple):
    """The kernels that a program launches, and the conditions that its host reads.

    A loop of unknown length counts as one iteration, and a conditional as its cheapest branch.
    """

    kernels: int
    reads: int


def _compile(program: Callable[..., object], *arguments: object) -> dict[str, list[str]]:
    """Gives the instructions of each computation in the optimised HLO. The main one is "entry"."""
    topology = topologies.get_topology_desc(platform="cuda", target_config=_H100, topology="1x1x1")
    on_card = jax.sharding.SingleDeviceSharding(topology.devices[0])
    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=on_card), arguments
    )
    computations: dict[str, list[str]] = {}
    lines: list[str] = []
    for line in (jax.jit(program).lower(*shapes).compile().as_text() or "").splitlines():
        heading = _HEADING.match(line)
        if heading:
            lines = computations["entry" if heading[1] else heading["name"]] = []
        else:
            lines.append(line)
    return computations


def _count(computations: dict[str, list[str]], name: str = "entry") -> Cost:
    kernels = 0
    reads = 0
    for line in computations[name]:
        kernels += bool(_KERNEL.search(line))
        names = re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(line)))
        if not names:
            continue
        inner = min(_count(computations, each) for each in names)
        trips = _TRIPS.search(line)
        times = int(trips[1]) if trips else 1
        kernels += times * inner.kernels
        reads += times * inner.reads + (trips is None)
    return Cost(kernels, reads)


def _count_scan(optimizer: optax.GradientTransformation) -> Cost:
    model = rr.Linear("logistic", _FEATURES, _CLASSES)
    data = np.zeros((_SAMPLES, _FEATURES), np.float32), np.zeros(_SAMPLES, np.int32)

    def scan(data: tuple[jax.Array, jax.Array]) -> object:
        return rr.scan_stream(optimizer, model, rr.init_state(optimizer, model), data)

    total = _count(_compile(scan, data))
    return Cost(total.kernels // _SAMPLES, total.reads // _SAMPLES)


def _count_optima(loss: str) -> Cost:
    model = rr.Linear(loss, _FEATURES, 2, l2=0.001)
    data = np.zeros((_WINDOW + 8, _FEATURES)), np.zeros(_WINDOW + 8, np.int32)
    with jax.enable_x64(True):
        return _count(_compile(lambda data: rr.window_optima(model, data, _WINDOW).lower, data))


def _measure() -> Iterator[tuple[str, Cost]]:
    optimizers = {
        "OGD": rr.ogd(0.1),
        "ConvgAdam": rr.convg_adam(0.1),
        "OGD in a ball": rr.ogd(0.1, rr.Ball(1.0)),
        "ConvgAdam in a ball": rr.convg_adam(0.1, domain=rr.Ball(1.0)),
        "OGD in a simplex": rr.ogd(0.1, rr.Simplex()),
        "kalman": rr.kalman(1e-4),
        "auto": rr.auto(_WINDOW),
    }
    for name, optimizer in optimizers.items():
        yield f"{name}, per sample", _count_scan(optimizer)
    for loss in ("logistic", "hinge"):
        yield f"window_optima, {loss}, one pass of each loop", _count_optima(loss)


def main(_: Sequence[str]) -> None:
    """Prints each program's counts, traced as it would be on a GPU."""
    print(f"JAX {jax.__version__}\n\n| program | kernels | host reads |\n|---|---|---|")
    with mock.patch.object(placement, "platform", lambda: "gpu"):
        for name, cost in _measure():
            print(f"| {name} | {cost.kernels} | {cost.reads} |", flush=True)


if __name__ == "__main__":
    app.run(main)
