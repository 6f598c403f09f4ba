"""Estimates a group's peak memory, and refuses one that cannot fit before it takes any."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import optax
from scipy import sparse

from rolling_regret._core import chunks, errors, hardware, machine, pytrees
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.pipeline import robust
from rolling_regret.pipeline import scale as scaling
from rolling_regret.regret import windows

_FIXED_BYTES = 5e8  # Compiled code, the chunks that are read ahead, and the report.
_STATE_COPIES = 4.5  # The live state, a checkpoint's, scratch, and what the allocator keeps back.
_WEIGHT_COPIES = 2  # The initial weights, and those for the models' files.
_BYTES_PER_FEATURE = 150  # The scaler's statistics, and each sparse run's times.
_RAW_ENTRY_BYTES = 24  # A kept raw value, its successor and a checkpoint's copy.
_SORTED_ENTRY_BYTES = 48  # While the ranges of such rows are measured.
_DEVICE_STATE_COPIES = 3  # Each run's own, their stack, and a checkpoint's.
_SEGMENT_COPIES = 8
_DUAL_COPIES = 12
_SOLVER_WEIGHT_COPIES = 40  # The warm starts, and a solve's iterates.


class Budget(NamedTuple):
    """The bytes that were free before a group was made, and the sizes that decide its needs.

    Attributes:
        state_bytes: Of all the learners' weights and optimizers; `weight_bytes` of the former.
        windows: That of each scope that certifies regret.
        raw_bytes: For the raw rows that the scale keeps, per entry of a row.
        on_device: The bytes that were free in the accelerators' own memory.
    """

    available: float
    learners: int
    classes: int
    features: int
    state_bytes: int
    weight_bytes: int
    windows: Sequence[int]
    raw_bytes: int
    on_device: float


def budget(
    learners: Sequence[tuple[optax.GradientTransformation, models.Model]],
    windows: Sequence[int],
    scale: str = "none",
    length: int | None = None,
) -> Budget:
    """Takes each `(optimizer, model)`, `data.scale` and the stream's length. Allocates nothing."""

    def start(optimizer: optax.GradientTransformation, model: models.Model) -> PyTree:
        params = model.init(jax.random.key(0))
        return params, optimizer.init(models.trained(params))

    states = [jax.eval_shape(lambda pair=pair: start(*pair)) for pair in learners]
    model = learners[0][1]
    shape = getattr(model, "num_classes", None) or 1, getattr(model, "num_features", 1)
    sizes = pytrees.size_in_bytes(states), pytrees.size_in_bytes([params for params, _ in states])
    kept = min(robust.BLOCK, length or robust.BLOCK) * bool(scaling.SCALES[scale].refresh)
    raw_bytes = (_RAW_ENTRY_BYTES + _SORTED_ENTRY_BYTES) * kept
    free, on_device = machine.available_bytes(), hardware.free_bytes()
    return Budget(free, len(learners), *shape, *sizes, windows, raw_bytes, on_device)


def needs(budget: Budget, rows: chunks.Rows | None = None) -> tuple[float, float, float]:
    """The bytes for learning, the regret and the raw rows, on rows like these or else the least."""
    learning = _STATE_COPIES * budget.state_bytes + _WEIGHT_COPIES * budget.weight_bytes
    learning += _BYTES_PER_FEATURE * budget.features + _FIXED_BYTES
    # Numbers per row, and those that a solve holds for them: per class, if the rows are sparse.
    entries, per_entry = 1.0, 4 * _SEGMENT_COPIES
    if rows is not None:
        entries = rows.size / rows.shape[0]
        per_entry += (4 * _SEGMENT_COPIES + 16 * budget.classes) * sparse.issparse(rows)
    regret = 0.0
    for window in budget.windows:
        samples = windows.starts_per_segment(window) + window
        used_features = min(budget.features, samples * entries)
        regret += samples * (entries * per_entry + 8 * _DUAL_COPIES * budget.classes)
        regret += 8 * _SOLVER_WEIGHT_COPIES * budget.classes * used_features
    return learning, regret, entries * budget.raw_bytes


def check(budget: Budget, rows: chunks.Rows | None = None) -> None:
    """Refuses a group whose `needs` exceed what is available."""
    learning, regret, raw = needs(budget, rows)
    _check_device(budget, regret)
    if (total := learning + regret + raw) <= budget.available:
        return
    cause = "compiled code and buffers, which any run needs. Raise the limit on memory"
    if raw > max(regret, learning - _FIXED_BYTES, _FIXED_BYTES):
        cause = (
            f"the rows of {budget.features:,} features that are kept to judge their scale. Use "
            "fewer features, or set data.scale to none"
        )
    elif regret > max(learning - _FIXED_BYTES, _FIXED_BYTES):
        cause = (
            f"regret over windows of {max(budget.windows):,} samples of {budget.features:,} "
            "features. Lower window, or set regret.enabled to False"
        )
    elif learning > 2 * _FIXED_BYTES:
        cause = (
            f"{budget.learners} learners of {budget.classes:,} x {budget.features:,} weights each. "
            "Use fewer step sizes or learners, or check the data's largest index and its classes"
        )
    raise errors.InputError(
        f"This needs about {total / 1e9:,.1f} GB more, and the machine and its "
        f"limits leave {budget.available / 1e9:,.1f} GB. Most of it is for {cause}."
    )


def _check_device(budget: Budget, regret: float) -> None:
    learning = _DEVICE_STATE_COPIES * budget.state_bytes
    if learning + regret <= budget.on_device:
        return
    remedy = "Use fewer step sizes or learners" if learning > regret else "Lower window"
    raise errors.InputError(
        f"This needs about {(learning + regret) / 1e9:,.1f} GB on the accelerator, which has "
        f"{budget.on_device / 1e9:,.1f} GB free. {remedy}, or set JAX_PLATFORMS=cpu."
    )
