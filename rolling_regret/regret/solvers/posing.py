"""A segment's samples on the device, from which problems are cut."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import chunks, domains, hardware, pytrees
from rolling_regret.models import linear
from rolling_regret.regret.solvers import design, problem


@pytrees.traced("model", "domain", "window", "rows", "labels", "counts", "row_sizes")
@dataclasses.dataclass(frozen=True)
class Posed:
    """All the windows' problems. Only `longest`, not the window itself, is compiled in.

    Attributes:
        labels: With the samples on the last axis.
        counts: The samples' weights, and 0 for padding.
        row_sizes: Bounds on the rows' L1 norms.
    """

    model: linear.Linear
    domain: domains.Domain | None
    window: Any
    longest: int
    rows: design.Design
    labels: jax.Array
    counts: jax.Array
    row_sizes: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        """Of the weights, without any features that the segment never uses."""
        return self.model.shape[0], self.rows.shape[1]

    @property
    def suits_newton(self) -> bool:
        """Whether the interior-point method can work on it, given the time."""
        constrained = self.domain is None or isinstance(self.domain, domains.Constrained)
        return constrained and isinstance(self.rows, design.DenseRows)

    @property
    def size(self) -> int:
        """The number of weights."""
        return math.prod(self.shape)

    def start(self) -> jax.Array:
        """The model's initial weights, moved into the domain."""
        weights = jnp.full(self.shape, self.model.score_loss.initial_total / self.shape[1])
        return weights if self.domain is None else self.domain.project(weights)

    def cut(
        self, offset: Any, length: int, dtype: Any = np.float64, *, lazily: bool = False
    ) -> tuple[problem.Problem, Any]:
        """The problem on `length` rows from `offset`, with a window's penalty; and their sizes.

        Rows that are cut `lazily` serve only for the two products, but are never copied whole.
        """
        labels, counts, sizes = (
            jax.lax.dynamic_slice_in_dim(values, offset, length, axis=-1)
            for values in (self.labels, self.counts, self.row_sizes)
        )
        labels = labels if self.model.classifies else labels.astype(dtype)
        rest = (counts, self.window * self.model.l2, self.domain, 0.0, 0.0)
        rest = jax.tree.map(lambda x: jnp.asarray(x, dtype), rest)
        rows: design.Design = self.rows.cut(offset, length, dtype)
        if lazily and isinstance(self.rows, design.DenseRows) and hardware.current().sequential:
            rows = design.LazyRows(self.rows.matrix, offset, length)
        return problem.Problem(self.model.score_loss, rows, labels, *rest), sizes


def restricted(whole: problem.Problem, first: Any, length: Any) -> problem.Problem:
    """The problem on `length` of its samples from `first`."""
    places = jnp.arange(len(whole.counts)) - first
    inside = (places >= 0) & (places < length)
    return dataclasses.replace(whole, counts=jnp.where(inside, whole.counts, 0))


def posed(
    model: linear.Linear,
    domain: domains.Domain | None,
    chunk: chunks.Chunk,
    window: int,
    longest: int,
    length: int,
) -> Posed:
    """The chunk, padded to `length`. It may be traced, if it is dense. Needs x64."""
    features, labels, weights = chunks.parts(chunk)
    xp: Any = jnp if pytrees.is_traced(chunk) else np

    def padded(values: Any) -> jax.Array:
        return jnp.asarray(design.padded(values, length).T)

    # A product is quicker than a sum along rows. The factor covers its rounding in float32.
    row_sizes = (abs(features) @ xp.ones(features.shape[1], features.dtype)).astype(np.float64)
    row_sizes *= 1 + max(1e-3, features.shape[1] * 2.0**-22)
    counts = xp.ones(len(labels)) if weights is None else weights
    rows = design.on_device(features, length, longest)
    return Posed(model, domain, window, longest, rows, *map(padded, (labels, counts, row_sizes)))
