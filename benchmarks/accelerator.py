"""Times the work that should suit an accelerator: 1,024 stacked runs, and all windows' optima.

A fresh process does the same on the CPU, and the two must agree. Without an accelerator, the first
column is the accelerator's way of working, but on the CPU.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from unittest import mock

import numpy as np
from absl import app, flags

import rolling_regret as rr
from experiments import common
from rolling_regret._core import hardware
from rolling_regret.regret.solvers import batches
from rolling_regret.scan import sweep

_AS_CPU = flags.DEFINE_bool("as_cpu", False, "Only print the CPU's figures, as JSON.")
_RUNS, _SAMPLES, _WINDOW = 1024, 16_384, 1000
_DATA = rr.streams.generate("abrupt_classes").take(_SAMPLES).arrays()


def _stacked_runs() -> Callable[[], float]:
    model = rr.Linear("logistic", _DATA[0].shape[1], 3)
    rules = [rr.convg_adam(step) for step in np.geomspace(1e-4, 0.1, _RUNS).tolist()]
    members = [sweep.Member(x, model, rr.init_state(x, model)) for x in rules]
    return lambda: float(sweep.Sweep(members).update(_DATA).losses.mean())


def _all_optima() -> Callable[[], float]:
    model = rr.Linear("logistic", _DATA[0].shape[1], 3, l2=0.001)
    return lambda: float(rr.window_optima(model, _DATA, _WINDOW).upper.mean())


def _worst_window() -> Callable[[], float]:
    model = common.linear_model(_DATA, l2=0.001)
    losses = rr.run(rr.convg_adam(0.01), model, _DATA).losses
    return lambda: float(rr.window_regret(losses, model, _DATA, _WINDOW).worst.lower)


def _measured() -> dict[str, tuple[float, float]]:
    """Each job's answer, and its seconds once compiled."""
    jobs = {
        f"{_RUNS:,} runs of ConvgAdam": _stacked_runs(),
        "every window's optimum, logistic": _all_optima(),
        "the worst window, hinge": _worst_window(),
    }
    return {name: (job(), common.seconds(job, 2)) for name, job in jobs.items()}


def main(_: Sequence[str]) -> None:
    if _AS_CPU.value:
        print(json.dumps(_measured()))
        return
    common.print_machine()
    with mock.patch.object(hardware, "current", lambda: hardware.ACCELERATOR):
        ours = _measured()
        with mock.patch.object(batches, "solve", wraps=batches.solve) as solve:
            _worst_window()()
    call = [sys.executable, "-m", "benchmarks.accelerator", "--as_cpu"]
    cpu = json.loads(subprocess.check_output(call, env=os.environ | {"JAX_PLATFORMS": "cpu"}))
    rows = []
    for name, (answer, seconds) in ours.items():
        np.testing.assert_allclose(answer, cpu[name][0], rtol=0.011, err_msg=name)
        rows.append((name, *(f"{x:.2f}" for x in (seconds, cpu[name][1], seconds / cpu[name][1]))))
    common.print_table((f"{_SAMPLES:,} samples", "as an accelerator, s", "CPU, s", "ratio"), rows)
    filled = np.mean([len(x.args[2]) for x in solve.call_args_list])
    share = filled / hardware.ACCELERATOR.cheap_solves
    print(f"\nThe worst window took {solve.call_count} batches of solves, {share:.0%} full.")


if __name__ == "__main__":
    app.run(main)
