"""Refuses, before anything is allocated, a group that cannot fit in memory."""

import contextlib
import math
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import jax

from rolling_regret import errors
from rolling_regret.regret import segments

_STATE_COPIES = 4  # The initial state, the live one, and a checkpoint's two.
_SEGMENT_COPIES = 3
_DUAL_COPIES = 12


def check(learners: Sequence[tuple[Any, Any]], windows: Sequence[int], row_bytes: float) -> None:
    """Takes each `(optimizer, model)`, and the window of each scoreboard that certifies regret."""

    def state(optimizer: Any, model: Any) -> Any:
        params = model.init(jax.random.key(0))
        return params, optimizer.init(params)

    leaves = jax.tree.leaves([jax.eval_shape(lambda pair=pair: state(*pair)) for pair in learners])
    weights = _STATE_COPIES * sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
    model = learners[0][1]
    classes = getattr(model, "num_classes", None) or 1
    rows = sum(segments.starts_per_segment(window) + window for window in windows)
    regret = rows * (_SEGMENT_COPIES * row_bytes + _DUAL_COPIES * 8 * classes)
    if weights + regret <= (memory := available_bytes()):
        return
    cause = (
        f"{len(learners)} learners of {classes:,} x {model.num_features:,} weights each. Use fewer "
        "step sizes or learners, or check the data's largest index and its classes"
        if weights > regret
        else f"regret over windows of {max(windows):,} samples of {model.num_features:,} features. "
        "Lower window, or set regret.enabled to False"
    )
    raise errors.InputError(
        f"This needs about {(weights + regret) / 1e9:,.1f} GB, and the machine has "
        f"{memory / 1e9:,.1f} GB. Most of it is for {cause}."
    )


def available_bytes() -> float:
    """The machine's memory, or its container's."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(ValueError, OSError):
        limits.append(int(pathlib.Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
