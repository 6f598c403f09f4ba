"""Flag files, a config's imports, exhausted resources, and several devices."""

import errno
import os
import pathlib
import subprocess
import sys

import jax
import pytest
import threadpoolctl

import rolling_regret as rr
from rolling_regret.cli import flags
from rolling_regret.config import config_file
from rolling_regret.experiment import launcher


def test_a_flagfile_gives_config_flags_in_its_place(tmp_path):
    (inner := tmp_path / "inner").write_text("--config.seed=3\n--config.burn_in=1\n")
    (outer := tmp_path / "outer").write_text(
        f"# Mine.\r\n--config.window=100\r\n--flagfile={inner}\r\n--workdir=out\r\n"
    )
    given = flags.split(["x", "--config.seed=1", "--flagfile", str(outer), "--config.burn_in=2"])
    assert given.overrides == {"window": 100, "seed": 3, "burn_in": 2}
    assert given.rest == ["x", "--workdir=out"]
    with pytest.raises(rr.InputError, match="--flagfile cannot be read"):
        flags.split(["x", f"--flagfile={tmp_path}/none"])


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("from optax import adam as make", "from optax import nadam as make", False),
        ("from optax import make", "from mine import make", False),
        ("import optax as make", "import optax.contrib as make", False),
        ("from optax import *", "from mine import *", False),
        ("import a as b\nmake = b.sgd", "import c as b\nmake = b.sgd", False),
        ("try: from a import make\nexcept: pass", "try: from b import make\nexcept: pass", False),
        ("A = 1\nif A: from a import make", "A = 0\nif A: from a import make", False),
        ("from optax import make", "import os\nfrom optax import make, sgd", True),
        ("import a as make", "import a as make\ndef f(): import b as make", True),
    ],
)
def test_only_the_imports_that_learners_uses_count(old, new, same):
    before, after = (
        config_file.imports_of(f"{x}\ndef learners(): return {{'own': make}}", "learners")
        for x in (old, new)
    )
    assert (before == after) == same


def wrapped(cause):
    error = rr.InputError("x.csv is damaged")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 8 bytes"), "out of memory"),
        (RuntimeError("can't start new thread"), "out of memory"),
        (wrapped(OSError(errno.ENOMEM, "Cannot allocate memory")), "out of memory"),
        (wrapped(MemoryError()), "out of memory"),
        (rr.InputError("No column 'RESOURCE_EXHAUSTED'."), "No column"),
    ],
)
def test_exhaustion_is_one_line(command, monkeypatch, error, message):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(launcher, "launch", fail)
    assert command(status=2).startswith(f"rolling-regret: {message}")


def test_another_error_keeps_its_traceback(command, monkeypatch):
    monkeypatch.setattr(launcher, "launch", lambda *arguments, **options: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        command()


def test_blas_has_one_thread_during_the_command_only(command, monkeypatch):
    def threads():
        pools = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        return {pool["num_threads"] for pool in pools}

    during = []

    def launch(*arguments, **options):
        during.append(threads())
        raise rr.InputError("Enough.")

    monkeypatch.setattr(launcher, "launch", launch)
    with threadpoolctl.threadpool_limits(2, user_api="blas"):
        before = threads()  # One that CVXPY brings is built for a single thread.
        command(status=2)
        assert 2 in before and (during, threads()) == ([{1}], before)


@pytest.mark.exhaustive
def test_an_optimizer_with_a_random_key_runs_and_resumes_on_two_devices():
    program = """
import jax, numpy as np, optax, rolling_regret as rr
from rolling_regret._core import serialise
from rolling_regret.scan import learner, sweep
assert jax.local_device_count() == 2
model, chunk = rr.Linear("squared", 2), (np.eye(2, dtype="f4"), np.ones(2, "f4"))
noisy = optax.noisy_sgd(0.1, key=jax.random.key(0))
starts = [learner.initial_state(noisy, model, np.full(model.shape, x, "f4"), 0) for x in (0, 1, 2)]
first = sweep.Sweep([(noisy, model, start) for start in starts])
first.update(chunk)
states = serialise.from_arrays(serialise.to_arrays(first.states()), starts)
second = sweep.Sweep([(noisy, model, state) for state in states])
second.update(chunk)
for start, params in zip(starts, second.params(), strict=True):
    alone = rr.run(noisy, model, [chunk, chunk], state=start)
    np.testing.assert_allclose(params, alone.params, rtol=1e-5)
"""
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    root = pathlib.Path(rr.__file__).parent.parent
    subprocess.run([sys.executable, "-c", program], env=os.environ | devices, cwd=root, check=True)
