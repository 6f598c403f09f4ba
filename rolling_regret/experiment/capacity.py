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
from rolling_regret.regret import windows as regret_windows

_FLOAT32_BYTES = 4
_FLOAT64_BYTES = 8

_FIXED_BYTES = 5e8  # Compiled code, the chunks that are read ahead, and the report.
_STATE_COPIES = 4.5  # The live state, a checkpoint's, scratch, and what the allocator keeps back.
_WEIGHT_COPIES = 2  # The initial weights, and those for the models' files.
_BYTES_PER_FEATURE = 150  # The scaler's statistics, and each sparse run's times.
_RAW_ENTRY_BYTES = 24  # A kept raw value, its successor and a checkpoint's copy.
_SORTED_ENTRY_BYTES = 48  # While the ranges of such rows are measured.
_DEVICE_STATE_COPIES = 3  # Each run's own, their stack, and a checkpoint's.

_SEGMENT_COPIES = 8  # Of the rows whose windows are searched together.
_SPARSE_ENTRY_BYTES_PER_CLASS = 16  # What a solve holds for each entry of a sparse row.
_DUAL_COPIES = 12  # Of a solve's numbers per sample and class.
_SOLVER_WEIGHT_COPIES = 40  # The warm starts, and a solve's iterates.


class Budget(NamedTuple):
    """The bytes that were free before a group was made, and the sizes that decide its needs.

    Attributes:
        available: The bytes that were free on the machine, within its limits.
        state_bytes: Of all the learners' weights and optimizer states.
        weight_bytes: Of their weights alone.
        windows: The window of each scope that certifies regret.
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


class MemoryNeeds(NamedTuple):
    """A group's estimated peak in bytes, by what it is for, apart from what any run needs."""

    learning: float
    regret: float
    raw_rows: float

    @property
    def total(self) -> float:
        """All of it, with what any run needs."""
        return self.learning + _FIXED_BYTES + self.regret + self.raw_rows


def measure_budget(
    learners: Sequence[tuple[optax.GradientTransformation, models.Model]],
    windows: Sequence[int],
    scale: str = "none",
    length: int | None = None,
) -> Budget:
    """Measures the free memory and the learners' sizes, without allocating anything.

    Args:
        learners: Each one's optimizer and model.
        windows: The window of each scope that certifies regret.
        scale: The name of the features' scale.
        length: The stream's, if it is known.
    """
    states = [_trace_initial_state(optimizer, model) for optimizer, model in learners]
    _, first_model = learners[0]
    kept_rows = 0
    if scaling.SCALES[scale].refresh:
        kept_rows = min(robust.BLOCK, length or robust.BLOCK)
    return Budget(
        available=machine.available_bytes(),
        learners=len(learners),
        # A custom model has neither attribute.
        classes=getattr(first_model, "num_classes", None) or 1,
        features=getattr(first_model, "num_features", 1),
        state_bytes=pytrees.size_in_bytes(states),
        weight_bytes=pytrees.size_in_bytes([params for params, _ in states]),
        windows=windows,
        raw_bytes=(_RAW_ENTRY_BYTES + _SORTED_ENTRY_BYTES) * kept_rows,
        on_device=hardware.free_bytes(),
    )


def _trace_initial_state(
    optimizer: optax.GradientTransformation, model: models.Model
) -> tuple[PyTree, PyTree]:
    """Returns the shapes of a learner's weights and of its optimizer's state."""

    def init() -> tuple[PyTree, PyTree]:
        params = model.init(jax.random.key(0))
        return params, optimizer.init(models.trainable_part(params))

    return jax.eval_shape(init)


def estimate(budget: Budget, rows: chunks.Rows | None = None) -> MemoryNeeds:
    """Estimates what a group needs on rows like these; without any, on rows of one entry."""
    learning = (
        _STATE_COPIES * budget.state_bytes
        + _WEIGHT_COPIES * budget.weight_bytes
        + _BYTES_PER_FEATURE * budget.features
    )
    entries_per_row = 1.0 if rows is None else rows.size / rows.shape[0]
    bytes_per_entry = _FLOAT32_BYTES * _SEGMENT_COPIES
    if sparse.issparse(rows):
        bytes_per_entry *= 2  # Each value has an index of its own size.
        bytes_per_entry += _SPARSE_ENTRY_BYTES_PER_CLASS * budget.classes
    dual_bytes_per_row = _FLOAT64_BYTES * _DUAL_COPIES * budget.classes

    regret = 0.0
    for window in budget.windows:
        segment_rows = regret_windows.starts_per_segment(window) + window
        used_features = min(budget.features, segment_rows * entries_per_row)
        regret += segment_rows * (entries_per_row * bytes_per_entry + dual_bytes_per_row)
        regret += _FLOAT64_BYTES * _SOLVER_WEIGHT_COPIES * budget.classes * used_features
    return MemoryNeeds(learning, regret, raw_rows=entries_per_row * budget.raw_bytes)


def check(budget: Budget, rows: chunks.Rows | None = None) -> None:
    """Raises an `InputError` if the `estimate` exceeds what is available."""
    needs = estimate(budget, rows)
    _check_accelerator(budget, needs)
    if needs.total > budget.available:
        raise errors.InputError(
            f"This needs about {needs.total / 1e9:,.1f} GB more, and the machine and its limits "
            f"leave {budget.available / 1e9:,.1f} GB. "
            f"Most of it is for {_explain_largest_need(budget, needs)}."
        )


def _explain_largest_need(budget: Budget, needs: MemoryNeeds) -> str:
    """Names what takes the most memory, and how to need less."""
    if needs.raw_rows > max(needs.regret, needs.learning, _FIXED_BYTES):
        return (
            f"the rows of {budget.features:,} features that are kept to judge their scale. Use "
            "fewer features, or set data.scale to none"
        )
    if needs.regret > max(needs.learning, _FIXED_BYTES):
        return (
            f"regret over windows of {max(budget.windows):,} samples of {budget.features:,} "
            "features. Lower window, or set regret.enabled to False"
        )
    if needs.learning > _FIXED_BYTES:
        return (
            f"{budget.learners} learners of {budget.classes:,} x {budget.features:,} weights each. "
            "Use fewer step sizes or learners, or check the data's largest index and its classes"
        )
    return "compiled code and buffers, which any run needs. Raise the limit on memory"


def _check_accelerator(budget: Budget, needs: MemoryNeeds) -> None:
    learning = _DEVICE_STATE_COPIES * budget.state_bytes
    total = learning + needs.regret
    if total <= budget.on_device:
        return
    if learning > needs.regret:
        remedy = "Use fewer step sizes or learners"
    else:
        remedy = "Lower window"
    raise errors.InputError(
        f"This needs about {total / 1e9:,.1f} GB on the accelerator, which has "
        f"{budget.on_device / 1e9:,.1f} GB free. {remedy}, or set JAX_PLATFORMS=cpu."
    )
