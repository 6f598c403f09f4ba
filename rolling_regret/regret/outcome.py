"""What the regret functions return."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from rolling_regret import domains


@dataclasses.dataclass(frozen=True)
class Worst:
    """The largest regret of any window. With several runs, each field has an entry per run.

    Attributes:
        lower: The largest regret is at least this.
        upper: The largest regret is at most this.
        start: The first sample, from 0, of a window whose regret is at least `lower`.
        converged: Whether `upper - lower <= rtol * max(|lower|, |window loss| / 100)`.
        weights: The comparator that attains `lower` in the window from `start`, `(rows, features)`.
            For a `Network` it is `w2^T w1`. None from `comparator_regret`.
        loss: The learner's loss in the window from `start`.
    """

    lower: Any
    upper: Any
    start: Any
    converged: Any
    weights: Any = dataclasses.field(default=None, compare=False, repr=False)
    loss: Any = dataclasses.field(default=None, compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class Windows:
    """Consecutive windows along the last axis, with `lower <= regret <= upper` in each.

    Attributes:
        first: The start of the first of them.
        loss: The learner's total loss.
        lower: A lower bound on the regret, which can be negative.
        upper: An upper bound on the regret.
    """

    first: int
    loss: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


@dataclasses.dataclass(frozen=True)
class Regret(Windows):
    """`Windows`, and the verdict on the whole stream.

    Attributes:
        worst: The worst window, among those that start at or after the burn-in.
        domain: The set that the comparator ranged over. None is all weights.
        solves: How many convex problems were solved.
        message: Why the result is looser than asked for, and what to change. Otherwise None.
    """

    worst: Worst
    domain: domains.Domain | None
    solves: int
    message: str | None


def concatenated(parts: Sequence[Windows]) -> Windows:
    """Consecutive windows as one."""
    fields = zip(*((part.loss, part.lower, part.upper) for part in parts), strict=True)
    return Windows(parts[0].first, *(np.concatenate(field, axis=-1) for field in fields))
