"""One segment's problems: what is known of them before any solve, and their form on the device."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

from rolling_regret import domains
from rolling_regret._core import chunks, errors, pytrees
from rolling_regret.data.batch import Batch
from rolling_regret.losses.base import Conjugate, Curved, PiecewiseLinear
from rolling_regret.models import linear
from rolling_regret.regret import anchors, bounds, comparators, windows
from rolling_regret.regret.solvers import batches, design, neighbours, problem

_MIN_GROUP_SIZE = 8
_MAX_WEIGHTS_NEAR_KINKS = 64
_MAX_WEIGHTS_CHEAP_WALK = 64


def make_overflow_error(model: linear.Linear) -> errors.InputError:
    """Words the refusal of data on which the solvers have nowhere to start."""
    return errors.InputError(
        f"The {model.score_loss.name} loss must be finite at the initial weights, but on some "
        "samples it is not. Check the data, and the domain."
    )


class _CompactRows(NamedTuple):
    """A segment's rows as the solvers take them, and which of the model's features they have."""

    batch: Batch
    columns: np.ndarray


@dataclasses.dataclass(frozen=True)
class SegmentProblems:
    """The problem of each window of a segment. What goes to the device waits until it is needed.

    Attributes:
        comparator: The weights to minimise over.
        batch: The segment's rows, which have been checked.
        window: The number of samples in a window.
        longest: All windows up to this length share their compilations.
    """

    comparator: comparators.ComparatorClass
    batch: Batch
    window: int
    longest: int

    @property
    def num_windows(self) -> int:
        """The number of whole windows."""
        return self.batch.size - self.window + 1

    @property
    def is_traced(self) -> bool:
        """Whether the rows, the penalty or the domain are unknown, as under jit."""
        return pytrees.is_traced((self.comparator, self.batch))

    @property
    def capacity(self) -> int:
        """The length that everything is padded to."""
        if pytrees.is_traced(self.batch):  # Then it is not a segment, but a whole stream.
            return self.batch.size + neighbours.MAX_WINDOWS
        return windows.padded_length(self.batch.size, self.longest)

    @functools.cached_property
    def segment(self) -> problem.SegmentData:
        """The problems on the device."""
        model, domain = self._reduce_two_classes()
        with jax.enable_x64(True):
            return problem.segment_data(
                model, domain, self._compact.batch, self.window, self.longest, self.capacity
            )

    @property
    def suits_groups(self) -> bool:
        """Whether solving a group of neighbours at once beats solving them one by one."""
        segment = self.segment
        max_weights = neighbours.MAX_WEIGHTS
        if isinstance(self.comparator.model.score_loss, PiecewiseLinear):
            max_weights = _MAX_WEIGHTS_NEAR_KINKS
        fits = segment.suits_newton and segment.size <= max_weights
        return fits and neighbours.group_size(segment) >= _MIN_GROUP_SIZE

    @property
    def solves_cheaply(self) -> bool:
        """Whether a solve takes about a millisecond."""
        return batches.is_cheap(self.segment)

    @property
    def walks_cheaply(self) -> bool:
        """Whether all windows cost little more than the worst one."""
        if not isinstance(self.comparator.model.score_loss, Curved):  # The segment can wait.
            return False
        return anchors.suits(self.segment) and self.segment.size <= _MAX_WEIGHTS_CHEAP_WALK

    def first_bounds(self) -> bounds.Bounds:
        """Returns the closed form if there is one, and else the bounds of the initial weights."""
        model = self.comparator.model
        starts_at_zero = isinstance(model.score_loss, Conjugate) and domains.holds_zero(
            self.comparator.domain
        )
        with jax.enable_x64(True):
            if self.comparator.closed_form:
                return comparators.closed_form_bounds(
                    self.comparator, self._compact.batch, self.window, self.longest, self.capacity
                )
            if starts_at_zero and not self.is_traced:
                labels = chunks.pad_rows(self.batch.labels, self.capacity)
                sample_weights = chunks.pad_rows(self.batch.weights_or_ones, self.capacity)
                return bounds.at_zero(model, labels, sample_weights, self.window)
            initial = bounds.at_weights(self.segment, self.segment.initial_weights())
        if self.is_traced:
            return initial
        if not np.isfinite(bounds.to_host(initial, self.num_windows).upper).all():
            raise make_overflow_error(model)
        return initial

    def comparator_at(self, start: int, witness: np.ndarray | None) -> np.ndarray:
        """Returns the weights behind a window's upper bound, in the user's terms.

        Args:
            start: The window's first sample in the segment.
            witness: Those weights in the solvers' terms, if a solve found them.
        """
        model = self.comparator.model
        domain = self.comparator.domain
        compact = self._compact
        with jax.enable_x64(True):
            if self.comparator.closed_form:
                rows = compact.batch.take(slice(start, start + self.window))
                witness = comparators.closed_form_weights(self.comparator, rows)
            elif witness is None:
                initial = model.init()
                if domain:
                    initial = domain.project(initial)
                return np.asarray(initial) / self.comparator.gain
        if len(witness) < model.shape[0]:  # Undoes `_reduce_two_classes`.
            witness = np.vstack([-witness, witness]) / 2
        weights = np.zeros(model.shape)
        weights[:, compact.columns] = witness[:, : len(compact.columns)]
        return weights / self.comparator.gain

    def convexity_error(self) -> errors.InputError:
        """Words the refusal of a loss that is not what it declares itself to be."""
        loss = self.comparator.model.score_loss
        fault = "is not convex"
        if loss.nonnegative:
            fault += ", or is negative"
        if isinstance(loss, Curved):
            fault += ", or leaves its curvature_range"
        return errors.InputError(
            f"The {loss.name} loss {fault}: one of its tangents lies above "
            "it, so its optima cannot be certified. If it is convex, JAX's gradient is wrong where "
            "two kinks cancel, as those of max(s, 0) and abs(s) do at 0: write it with logaddexp "
            "or softplus. Otherwise use comparator_regret."
        )

    def _reduce_two_classes(self) -> tuple[linear.Linear, domains.Domain | None]:
        """Poses a problem of two classes in the difference of two opposite rows of weights.

        Any other problem keeps its model and its domain.
        """
        model = self.comparator.model
        domain = self.comparator.domain
        loss = model.score_loss.of_difference()
        if loss is None or model.shape[0] != 2 or not domains.holds_zero(domain):
            return model, domain
        if isinstance(domain, domains.NormBall):
            domain = domain.scaled(2 / 2 ** (1 / domain.order))
        return linear.Linear(loss, model.num_features, l2=model.l2 / 2), domain

    @functools.cached_property
    def _compact(self) -> _CompactRows:
        """The rows, dense if that is quicker, or else in the columns that matter."""
        features = self.batch.features
        loss = self.comparator.model.score_loss
        columns = np.arange(features.shape[1])
        if not design.stays_sparse(features):
            features = chunks.dense(features)
        elif domains.holds_zero(self.comparator.domain) and not loss.initial_total:
            features, columns = chunks.drop_empty_columns(features)
        return _CompactRows(self.batch._replace(features=features), columns)
