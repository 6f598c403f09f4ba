"""Bounds the optimum of every window in a box by a term in its start plus a term in its end.

A box's windows all hold its core, and up to `width - 1` further samples on each side. This file
drives the sums from the host, in batches of a fixed shape, and knows nothing of any learner.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from rolling_regret._core import chunks, pytrees
from rolling_regret.data.batch import Batch
from rolling_regret.losses.base import Curved
from rolling_regret.regret.comparators import ComparatorClass
from rolling_regret.regret.curve import sums
from rolling_regret.regret.curve.sums import CoreFit, Cores, Halves, Terms
from rolling_regret.regret.segments import SegmentProblems
from rolling_regret.regret.solvers import design
from rolling_regret.regret.solvers.problem import SegmentData

_Result = TypeVar("_Result")

_MAX_WEIGHTS = 256  # A box costs their cube.
_MIN_PADDED_SAMPLES = 1024  # All shorter streams share their compilations.
_SAFE_RANGE = 1e8  # A column's largest magnitude over its median one.
_MAX_NEWTON_STEPS = 30
_ROOM = 2.0  # The lower parabolas are flatter than the loss, so their steps are longer.
_ANCHOR_SHARE = (
    0.1  # An anchor stays, once moving it gains this share of what its box's noise does.
)


class _BatchShape(NamedTuple):
    """The boxes in a call, and the rows in a tile of their cores and of their sides."""

    boxes: int
    core_tile: int
    side_tile: int


_NARROW = _BatchShape(boxes=128, core_tile=32, side_tile=4)
_WIDE = _BatchShape(boxes=32, core_tile=128, side_tile=32)


class Boxes(NamedTuple):
    """Boxes of one width, in order of their cores' lengths.

    Attributes:
        first: Each core's first sample, and `samples` its length.
        anchors: Weights to start Newton's method from.
        initial_losses: Each core's loss at the model's initial weights.
        gaps: An error in the optimum that is too small to matter.
    """

    first: np.ndarray
    samples: np.ndarray
    anchors: np.ndarray
    initial_losses: np.ndarray
    gaps: np.ndarray


class BoxBounds(NamedTuple):
    """`Halves.lower` and `Halves.upper`, each `(boxes, sides, width)`, with the boxes' anchors."""

    lower: np.ndarray
    upper: np.ndarray
    anchors: np.ndarray
    non_convex: bool


def pose_problems(comparator: ComparatorClass, batch: Batch) -> SegmentProblems | None:
    """Poses a stream as one segment with a window of one sample, if boxes suit it."""
    loss = comparator.model.score_loss
    if not (isinstance(loss, Curved) or loss.closed_form) or design.stays_sparse(batch.features):
        return None
    if math.prod(comparator.model.shape) > _MAX_WEIGHTS:
        return None
    if comparator.domain is None and not comparator.model.penalised:
        batch = _standardise(batch)
        sizes = np.abs(batch.features)
        # Huge values in two columns of a row would make those parallel, but for rounding.
        if any(x.max() > _SAFE_RANGE * np.median(x[x > 0]) for x in sizes.T if x.any()):
            return None
    longest = max(chunks.next_power_of_two(batch.size), _MIN_PADDED_SAMPLES)
    return SegmentProblems(comparator, batch, window=1, longest=longest)


def _standardise(batch: Batch) -> Batch:
    """Centres and scales the columns, which changes no optimum over all weights."""
    features = chunks.dense(batch.features).astype(np.float64)
    labels = batch.labels.astype(np.float64)
    is_constant = (features == features[0]).all(axis=0) & (features[0] != 0)
    if is_constant.any():  # The intercept takes up the offsets.
        features -= np.where(is_constant, 0, np.quantile(features, 0.5, axis=0, method="lower"))
        labels -= np.quantile(labels, 0.5, axis=0, method="lower")
    _, exponents = np.frexp(np.abs(features).mean(axis=0))
    return batch._replace(features=np.ldexp(features, -exponents), labels=labels)


def bound_boxes(segment: SegmentData, boxes: Boxes, width: int) -> BoxBounds:
    """Anchors each box at its core's optimum, and bounds its halves. Needs x64."""
    shape = _WIDE if width >= _WIDE.side_tile else _NARROW
    loss = segment.model.score_loss
    cores = Cores(boxes.first, boxes.samples)
    fit = _place_anchors(segment, cores, boxes, width, shape)

    def bound(cores: Cores, fit: CoreFit) -> Halves:
        return _bound_sides(segment, cores, fit, width, shape.side_tile)

    def flatten(cores: Cores, fit: CoreFit) -> CoreFit:
        lower = sums.flatten_parabolas(segment, cores, fit.anchor, fit.parabola, shape.core_tile)
        return fit._replace(parabola=lower)

    halves = _in_batches(bound, shape.boxes, cores, fit)
    if not loss.closed_form:  # Its Hessian holds only at the anchor, so those steps were trials.
        radius = _ROOM * np.fmax.reduce(halves.step, axis=(1, 2))
        fit = fit._replace(parabola=fit.parabola._replace(radius=radius))
        fit = _in_batches(flatten, shape.boxes, cores, fit)
        halves = _in_batches(bound, shape.boxes, cores, fit)
    lower = np.asarray(halves.lower)
    if loss.nonnegative:  # Then a further sample never lowers an optimum.
        lower = np.maximum.accumulate(np.maximum(lower, 0), axis=-1)
    upper = np.where(np.isnan(halves.upper), np.inf, halves.upper)
    return BoxBounds(lower, upper, np.asarray(fit.anchor), bool(fit.non_convex.any()))


def _place_anchors(
    segment: SegmentData, cores: Cores, boxes: Boxes, width: int, shape: _BatchShape
) -> CoreFit:
    """Takes damped Newton steps on each core, until what they gain no longer matters."""

    def fit_cores(cores: Cores, anchors: np.ndarray) -> CoreFit:
        return sums.fit_cores(segment, cores, anchors, shape.core_tile)

    best = _in_batches(fit_cores, shape.boxes, cores, boxes.anchors)
    proposals = np.array(best.proposal)
    # Weights from a neighbour whose samples were separable can be far worse than none.
    is_astray = ~(best.terms.attained <= boxes.initial_losses + boxes.gaps)
    proposals[is_astray] = segment.initial_weights()
    noise = segment.size * (width - 1) / boxes.samples**2
    active = np.arange(len(proposals))
    for _ in range(_MAX_NEWTON_STEPS):
        enough = np.maximum(boxes.gaps, _ANCHOR_SHARE * noise * np.abs(best.terms.attained))
        active = active[is_astray[active] | ~(best.gain[active] <= enough[active])]
        if not len(active):
            break
        new = _in_batches(fit_cores, shape.boxes, pytrees.take(cores, active), proposals[active])
        fell = new.terms.attained <= best.terms.attained[active] + boxes.gaps[active] / 16
        fell |= is_astray[active]
        is_astray[active] = False
        for kept, values in zip(jax.tree.leaves(best), jax.tree.leaves(new), strict=True):
            kept[active[fell]] = values[fell]
        # A step that raised the objective is shortened, from the best anchor so far.
        shortened = best.anchor[active] + (new.anchor - best.anchor[active]) / 4
        proposals[active] = np.where(fell[:, None, None], new.proposal, shortened)
    return best


def _bound_sides(segment: SegmentData, cores: Cores, fit: CoreFit, width: int, tile: int) -> Halves:
    """Bounds one batch's halves, a tile at a time."""
    totals: Terms = jax.tree.map(lambda x: np.zeros((len(x), 2, *x.shape[1:])), fit.terms)
    tiles = []
    for first in range(0, width, tile):
        totals, halves = sums.bound_halves(segment, cores, fit, totals, first, tile)
        tiles.append(halves)
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1)[..., :width], *tiles)


def _in_batches(function: Callable[..., _Result], size: int, *arguments: object) -> _Result:
    """Applies a function to `size` boxes at a time, and joins its results on the host."""
    count = pytrees.length(arguments)
    results = []
    for first in range(0, count, size):
        boxes = np.minimum(first + np.arange(size), count - 1)
        results.append(function(*pytrees.take(arguments, boxes)))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)
