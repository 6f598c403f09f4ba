"""Upgrades an audit's state from the layout of formats 1 and 2.

It is here, and not with the other migrations, because `Auditor.restore` needs it too.
"""

import numpy as np

from rolling_regret._core.serialise import Arrays

# The first columns of the matrix "held". The losses of the refits followed them.
_HELD_COLUMNS = ("challenger_loss", "weight", "delay", "time", "loss")


def upgrade(arrays: Arrays) -> Arrays:
    """Returns an audit's arrays in today's layout, whichever they are in."""
    if "held" not in arrays:
        return arrays
    arrays = dict(arrays)
    held = arrays.pop("held")
    arrays["buffer/start"] = np.asarray(arrays.pop("position") - len(held))
    for index, name in enumerate(_HELD_COLUMNS):
        arrays[f"buffer/rows/{name}"] = held[:, index]
    arrays["buffer/rows/refit_losses"] = held[:, len(_HELD_COLUMNS) :]
    arrays["typical_loss"] = arrays.pop("usual", np.array(0.0))
    return arrays
