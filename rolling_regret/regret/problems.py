"""One segment's problems: what is known of them before any solve, and their form on the device."""

import dataclasses
import functools

import jax
import numpy as np

from rolling_regret import domains
from rolling_regret._core import chunks, errors, pytrees
from rolling_regret.losses.base import Conjugate, Curved, PiecewiseLinear
from rolling_regret.models import linear
from rolling_regret.regret import anchors, bounds, comparators, windows
from rolling_regret.regret.solvers import design, neighbours, problem

_LEAST_GROUP = 8
_MOST_WEIGHTS_NEAR_KINKS = 64
_MOST_WEIGHTS_CHEAP_SWEEP = 64


@dataclasses.dataclass(frozen=True)
class Problems:
    """The windows of a checked chunk. What goes to the device waits until a solve needs it."""

    comparator: comparators.ComparatorClass
    chunk: chunks.Chunk
    window: int
    longest: int

    @property
    def capacity(self) -> int:
        """The length that everything is padded to."""
        samples = len(self.chunk[1])
        if pytrees.is_traced(self.chunk):  # Then it is not a segment, but a whole stream.
            return samples + neighbours.MOST_WINDOWS
        return windows.padded_length(samples, self.longest)

    @functools.cached_property
    def segment(self) -> problem.SegmentData:
        """On the device."""
        model, domain = self._as_one_row() or self.comparator[:2]
        with jax.enable_x64(True):
            return problem.segment_data(
                model, domain, self._narrowed[0], self.window, self.longest, self.capacity
            )

    @property
    def solves_groups(self) -> bool:
        """Whether solving a group of neighbours at once beats solving them one by one."""
        segment = self.segment
        most = _MOST_WEIGHTS_NEAR_KINKS if self._has_kinks else neighbours.MOST_WEIGHTS
        fits = segment.suits_newton and segment.size <= most
        return fits and neighbours.group_size(segment) >= _LEAST_GROUP

    @property
    def sweeps_cheaply(self) -> bool:
        """Whether all windows cost little more than the worst one."""
        if not isinstance(self.comparator.model.score_loss, Curved):  # The segment can wait.
            return False
        return anchors.suits(self.segment) and self.segment.size <= _MOST_WEIGHTS_CHEAP_SWEEP

    def first_bounds(self) -> bounds.Bounds:
        """The closed form if there is one, and else the bounds of the initial weights."""
        (model, domain, *_), (_, labels, weights) = self.comparator, chunks.parts(self.chunk)
        traced = pytrees.is_traced((self.comparator, self.chunk))
        with jax.enable_x64(True):
            if self.comparator.closed_form:
                sizes = (self.window, self.longest, self.capacity)
                return comparators.closed_form_bounds(self.comparator, self._narrowed[0], *sizes)
            if (
                isinstance(model.score_loss, Conjugate)
                and domains.holds_zero(domain)
                and not traced
            ):
                sample_weights = np.ones(len(labels)) if weights is None else weights
                padded = (
                    chunks.padded(values, self.capacity) for values in (labels, sample_weights)
                )
                return bounds.at_zero(model, *padded, self.window)
            found = bounds.at_weights(self.segment, self.segment.start())
        count = len(labels) - self.window + 1
        if not traced and not np.isfinite(bounds.on_host(found, count).upper).all():
            raise errors.InputError(
                f"The {model.score_loss.name} loss must be finite at the initial weights, but on "
                "some samples it is not. Check the data, and the domain."
            )
        return found

    def comparator_at(self, start: int, solved: np.ndarray | None) -> np.ndarray:
        """In the user's terms, the weights behind a window's upper bound: `solved`, if any are."""
        (chunk, columns), (model, domain, _, gain) = self._narrowed, self.comparator
        with jax.enable_x64(True):
            if self.comparator.closed_form:
                own = pytrees.take(chunk, slice(start, start + self.window))
                solved = comparators.closed_form_weights(self.comparator, own)
            elif solved is None:
                initial = model.init()
                return np.asarray(domain.project(initial) if domain else initial) / gain
        solved = np.vstack([-solved, solved]) / 2 if len(solved) < model.shape[0] else solved
        weights = np.zeros(model.shape)
        weights[:, columns] = solved[:, : len(columns)]
        return weights / gain

    def not_convex(self) -> errors.InputError:
        """The refusal of a loss that broke its promise."""
        loss = self.comparator.model.score_loss
        negative = ", or is negative" * loss.nonnegative
        curved = ", or leaves its curvature_range" * isinstance(loss, Curved)
        return errors.InputError(
            f"The {loss.name} loss is not convex{negative}{curved}: one of its tangents lies above "
            "it, so its optima cannot be certified. If it is convex, JAX's gradient is wrong where "
            "two kinks cancel, as those of max(s, 0) and abs(s) do at 0: write it with logaddexp "
            "or softplus. Otherwise use comparator_regret."
        )

    def _as_one_row(self) -> tuple[linear.Linear, domains.Domain | None] | None:
        """For two classes, the same problem in the difference of two opposite rows."""
        model, domain, *_ = self.comparator
        loss = model.score_loss.of_difference()
        if loss is None or model.shape[0] != 2 or not domains.holds_zero(domain):
            return None
        if isinstance(domain, domains.NormBall):
            domain = domain.scaled(2 / 2 ** (1 / domain.order))
        return linear.Linear(loss, model.num_features, l2=model.l2 / 2), domain

    @property
    def _has_kinks(self) -> bool:
        return isinstance(self.comparator.model.score_loss, PiecewiseLinear)

    @functools.cached_property
    def _narrowed(self) -> tuple[chunks.Chunk, np.ndarray]:
        """The chunk, dense if that is quicker or else in the columns that matter; and those."""
        features, *rest = self.chunk
        model, domain, *_ = self.comparator
        columns = np.arange(features.shape[1])
        if not design.stays_sparse(features):
            features = chunks.dense(features)
        elif domains.holds_zero(domain) and not model.score_loss.initial_total:
            features, columns = chunks.without_empty_columns(features)
        return (features, *rest), columns
