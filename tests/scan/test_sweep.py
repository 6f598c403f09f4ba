import os
import subprocess
import sys

import jax
import numpy as np

import rolling_regret as rr
from rolling_regret.scan import learner, sweep
from tests import reference
from tests.scan import test_run


def check_on_three_devices():
    assert jax.device_count() == 3
    dense = reference.random_data(0, 200, 5, classes=3), rr.Linear("logistic", 5, 3)
    for data, model in (dense, (test_run.uneven_rows(100), rr.Linear("logistic", 1500, 3))):
        steps = (0.01, 0.02, 0.03, float("3e38"))
        optimizers = [rr.convg_adam(step) for step in steps] + [rr.ogd(0.1)]
        runs = sweep.Sweep(
            [(x, model, learner.initial_state(x, model, None, 0)) for x in optimizers]
        )
        first, second = test_run.cut(data, len(data[1]) // 2)
        before = runs.update(first).losses
        resumed = sweep.Sweep(
            [(x, model, s) for x, s in zip(optimizers, runs.states(), strict=True)]
        )
        losses = np.hstack([before, resumed.update(second).losses])
        assert [len(team.setup.recipe.args[0].sharding.device_set) for team in resumed._teams] == [
            3,
            1,
        ]
        assert not np.isfinite(losses[3]).all()
        for index in (0, 1, 2, 4):
            alone = rr.run(optimizers[index], model, data)
            np.testing.assert_allclose(losses[index], alone.losses, atol=1e-4)
            np.testing.assert_allclose(resumed.params()[index], alone.params, atol=1e-4)


def test_a_sweep_is_sharded_over_virtual_devices():
    code = f"import {__name__} as module; module.check_on_three_devices()"
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"JAX_NUM_CPU_DEVICES": "3"}, check=True
    )
