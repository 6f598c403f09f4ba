"""With two CPU devices, of which the second stands in for an accelerator."""

import os
import subprocess
import sys

import pytest

SETUP = """
import logging, jax, numpy as np, rolling_regret as rr
from rolling_regret._core import placement
from rolling_regret.regret import anchors
logging.basicConfig(level=logging.INFO)
placement.accelerator = lambda: placement.DeviceAddress("cpu", 1)
"""

RUNS = """
def device_of_run(width):
    data = np.ones((4, width), np.float32), np.ones(4, np.float32)
    (device,) = rr.run(rr.ogd(1e-5), rr.Linear("squared", width), data).params.devices()
    return device.id

assert (device_of_run(5), device_of_run(10_000)) == (0, 1)
with jax.default_device(jax.devices()[1]):
    assert device_of_run(5) == 1
with jax.default_device(jax.devices()[0]):
    assert device_of_run(10_000) == 0
"""

CERTIFICATES = """
walk, seen = anchors.walk, []
anchors.walk = lambda *x: (found := walk(*x), seen.extend(found.weights.devices()))[0]
rng = np.random.default_rng(0)
data, model = (rng.normal(size=(1200, 5)), rng.integers(0, 2, 1200)), rr.Linear("logistic", 5, 2)
placed = rr.window_regret(np.ones(1200), model, data, 1000)
with jax.default_device(jax.devices()[0]):
    overruled = rr.window_regret(np.ones(1200), model, data, 1000)
assert [x.id for x in seen] == [1, 0] and (placed.upper == overruled.upper).all()
"""


def log_with_two_devices(script):
    flags = os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=2"
    settings = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-c", SETUP + script], env=settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_a_narrow_run_stays_on_the_cpu_and_a_wide_one_moves_unless_the_user_says_otherwise():
    assert "A run: 5 numbers a step, so on cpu:0" in log_with_two_devices(RUNS)


@pytest.mark.exhaustive
def test_long_windows_move_unless_the_user_says_otherwise():
    log = log_with_two_devices(CERTIFICATES)
    assert "Windows of 1,000 samples: 10,000 numbers a step, so on cpu:1" in log
