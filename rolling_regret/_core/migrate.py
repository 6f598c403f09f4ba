"""Upgrades the arrays that the library's own objects stored in earlier formats."""

import numpy as np

from rolling_regret._core import serialise


def upgrade_tracker(arrays: serialise.Arrays, problem: bytes) -> serialise.Arrays:
    """Brings the result of any release's `RegretTracker.to_arrays` to the present format.

    Args:
        arrays: The stored state, which is left as it is.
        problem: The description of the restoring tracker's arguments. The first format stored
            none, so such a state is taken to have this one.
    """
    if "problem" in arrays:
        return arrays
    return {**arrays, "problem": np.frombuffer(problem, np.uint8)}
