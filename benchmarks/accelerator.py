"""Times the work that should suit an accelerator: 1,024 stacked runs, and all windows' optima.

A fresh process does the same on the CPU, and the two must agree. Without an accelerator, the first
column is the accelerator's way of working, but on the CPU.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from absl import app, flags

import rolling_regret as rr
from experiments import common
from rolling_regret._core import hardware
from rolling_regret.regret.solvers import batches
from rolling_regret.scan import sweep

_AS_CPU = flags.DEFINE_bool("as_cpu", False, "Only print the CPU's figures, as JSON.")
_RUNS = 1024
_SAMPLES = 16_384
_WINDOW = 1000
_FEATURES = 10
_CLASSES = 3
_WIDTHS = (2**9, 2**11, 2**13, 2**15)  # Around the size from which `placement` picks a GPU.


class _Timing(NamedTuple):
    """A job's answer, and its time once compiled."""

    answer: float
    seconds: float


def _prepare_stacked_runs(data: common.Data) -> Callable[[], float]:
    model = rr.Linear("logistic", _FEATURES, _CLASSES)
    rules = [rr.convg_adam(step) for step in np.geomspace(1e-4, 0.1, _RUNS).tolist()]
    members = [sweep.Member(rule, model, rr.init_state(rule, model)) for rule in rules]
    return lambda: float(sweep.Sweep(members).update(data).losses.mean())


def _prepare_all_optima(data: common.Data) -> Callable[[], float]:
    model = rr.Linear("logistic", _FEATURES, _CLASSES, l2=0.001)
    return lambda: float(rr.window_optima(model, data, _WINDOW).upper.mean())


def _prepare_worst_window(data: common.Data) -> Callable[[], float]:
    model = common.linear_model(data, l2=0.001)
    losses = rr.run(rr.convg_adam(0.01), model, data).losses
    return lambda: float(rr.window_regret(losses, model, data, _WINDOW).worst.lower)


def _prepare_one_run(data: common.Data, width: int) -> Callable[[], float]:
    """Widens the first rows by repeating their features. Such runs show where to place one."""
    features, labels = (part[:_WINDOW] for part in data)
    wide = np.resize(features.T, (width, _WINDOW)).T * _FEATURES / width
    model = rr.Linear("logistic", width, _CLASSES)

    def run() -> float:
        with jax.default_device(jax.devices()[0]):  # Or a small run would go to the CPU.
            return float(rr.run(rr.convg_adam(0.01), model, (wide, labels)).losses.mean())

    return run


def _time_jobs(data: common.Data) -> dict[str, _Timing]:
    jobs = {
        f"{_RUNS:,} runs of ConvgAdam": _prepare_stacked_runs(data),
        "every window's optimum, logistic": _prepare_all_optima(data),
        "the worst window, hinge": _prepare_worst_window(data),
    }
    for width in _WIDTHS:
        jobs[f"one run of {_CLASSES * width:,} weights"] = _prepare_one_run(data, width)
    return {name: _Timing(job(), common.seconds(job, repeats=2)) for name, job in jobs.items()}


def _time_jobs_on_cpu() -> dict[str, _Timing]:
    call = [sys.executable, "-m", "benchmarks.accelerator", "--as_cpu"]
    output = subprocess.check_output(call, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    return {name: _Timing(*values) for name, values in json.loads(output).items()}


def main(_: Sequence[str]) -> None:
    """Prints both ways' times, and how full the batches of solves were."""
    data = rr.streams.generate("abrupt_classes").take(_SAMPLES).arrays()
    if _AS_CPU.value:
        print(json.dumps(_time_jobs(data)))
        return
    common.print_machine()
    with mock.patch.object(hardware, "current", lambda: hardware.ACCELERATOR):
        as_accelerator = _time_jobs(data)
        with mock.patch.object(batches, "solve", wraps=batches.solve) as solve:
            _prepare_worst_window(data)()
    on_cpu = _time_jobs_on_cpu()
    rows = []
    for name, timing in as_accelerator.items():
        cpu = on_cpu[name]
        np.testing.assert_allclose(timing.answer, cpu.answer, rtol=0.011, err_msg=name)
        ratio = timing.seconds / cpu.seconds
        rows.append((name, f"{timing.seconds:.2f}", f"{cpu.seconds:.2f}", f"{ratio:.2f}"))
    common.print_table((f"{_SAMPLES:,} samples", "as an accelerator, s", "CPU, s", "ratio"), rows)
    windows_per_batch = np.mean([len(call.args[2]) for call in solve.call_args_list])
    share = windows_per_batch / hardware.ACCELERATOR.cheap_solves
    print(f"\nThe worst window took {solve.call_count} batches of solves, {share:.0%} full.")


if __name__ == "__main__":
    app.run(main)
