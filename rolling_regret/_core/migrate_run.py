"""Upgrades the arrays of a `RunState` that an earlier release stored."""

import numpy as np

from rolling_regret._core.serialise import Arrays


def upgrade(arrays: Arrays, expected: Arrays) -> Arrays:
    """Adds the largest gradient of `ader`, `sword` and `saol`, which is then watched from here on.

    Args:
        arrays: What was stored.
        expected: The arrays of any of today's states of the same optimizer and model.
    """
    added = {
        name: np.zeros_like(values)
        for name, values in expected.items()
        if name.startswith("opt_state/") and name.endswith("/max_gradient_norm")
    }
    return added | arrays
