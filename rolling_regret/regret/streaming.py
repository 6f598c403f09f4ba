"""Certified regret along a stream, as functions from state to state."""

import contextvars
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from rolling_regret import domains
from rolling_regret._core import chunks, errors, hardware, machine, placement, pytrees, serialise
from rolling_regret.data.batch import Batch
from rolling_regret.models import base as models
from rolling_regret.regret import (
    bounds,
    comparators,
    results,
    search,
    segments,
    tightening,
    windows,
)
from rolling_regret.regret.results import LOSS_SHARE, WorstSoFar
from rolling_regret.regret.solvers import neighbours
from rolling_regret.regret.tightening import Method

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

LOOSE_RTOL = 0.25
_FAR_BEHIND = 1.1  # Times the worst window loss of its learner's best step.
_SOLVES_PER_SEGMENT = 4096
_SOLVES_PER_WINDOW = 4  # In addition, with `every_window`.
_QUICK_LOOK_WEIGHTS = 8192  # A quick look's solves, times the number of weights.
_MIN_QUICK_SOLVES = 8
# A solve costs about the window times the weights squared, until a first-order method takes over.
_MAX_COSTLY_WEIGHTS = 256
# That cost, on a stream of this many samples, takes minutes.
_LONG_WORK = 2.5e8
_LONG_STREAM = 100_000
# The curve is traced in this many first segments, and in half as many per doubling after that.
_TRACED_SEGMENTS = 8


@dataclasses.dataclass(frozen=True)
class Options:
    """What to certify, and how tightly: `window_regret`'s arguments, checked.

    Attributes:
        padded_window: All windows up to this length share their compilations.
        keeps_weights: The state has the comparator of each run's worst window.
        families: For each run, a number that it shares with its learner's other step sizes. If
            given, and solves are costly, a step that is far behind gets `LOOSE_RTOL`.
    """

    model: models.Model
    window: int
    domain: domains.Domain | None = None
    burn_in: int = 0
    rtol: float = 0.01
    radius: float = 100.0
    max_solves: int | None = None
    every_window: bool = False
    curve: bool = False
    padded_window: int | None = None
    keeps_weights: bool = True
    families: tuple[int, ...] = ()
    comparator: comparators.ComparatorClass = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        errors.check_count("window", self.window)
        errors.check_count("burn_in", self.burn_in, least=0)
        errors.check_number("rtol", self.rtol, positive=True, below=1)
        errors.check_count("max_solves", self.budget, least=0)
        vars(self).update(comparator=comparators.choose(self.model, self.domain, self.radius))

    @property
    def budget(self) -> int:
        """The maximum number of solves per segment."""
        if self.max_solves is not None:
            return self.max_solves
        if not self.every_window:
            return _SOLVES_PER_SEGMENT
        return _SOLVES_PER_SEGMENT + _SOLVES_PER_WINDOW * windows.starts_per_segment(self.window)


class Tally(NamedTuple):
    """The solves, the segments that used up their budget, and what `every_window` left loose.

    They are stored as one array, in this order.
    """

    solves: int = 0
    exhausted_segments: int = 0
    loose_windows: int = 0


class TrackerState(NamedTuple):
    """All that is kept of a stream.

    Attributes:
        buffer: The losses and rows of the unfinished segment.
        worst: Each run's worst window in the finished segments.
        tally: The work on those segments.
        runs: The losses' shape before their last axis. None before the first chunk.
    """

    buffer: windows.Buffer = windows.Buffer()
    worst: WorstSoFar = WorstSoFar.empty(0)
    tally: Tally = Tally()
    runs: np.ndarray | None = None

    @property
    def single(self) -> bool:
        """Whether the losses came without an axis of runs."""
        return self.runs is not None and not self.runs.size

    def to_arrays(self) -> serialise.Arrays:
        """Returns the state in its stored layout, which is flat."""
        totals = serialise.to_arrays({"tally": np.array(self.tally, np.int64), "runs": self.runs})
        return self.buffer.to_arrays() | serialise.to_arrays(self.worst) | totals

    @staticmethod
    def from_arrays(arrays: serialise.Arrays, like: "TrackerState") -> "TrackerState":
        """Inverts `to_arrays`."""
        return TrackerState(
            buffer=serialise.from_arrays(arrays, like.buffer),
            worst=serialise.from_arrays(arrays, like.worst),
            tally=Tally(*arrays["tally"].tolist()),
            runs=arrays.get("runs"),
        )


def describe_long_work(options: Options, samples: int | None) -> str | None:
    """Says why certifying is likely to take minutes, and what to set. Otherwise returns None."""
    if options.comparator.closed_form or not options.budget:
        return None
    weights = math.prod(options.comparator.model.shape)
    if options.every_window and weights > neighbours.MAX_WEIGHTS:
        return f"With {weights:,} weights, every_window takes a solve per window. Turn it off."
    share = min((samples or math.inf) / _LONG_STREAM, 1)
    if share * options.window * weights * min(weights, _MAX_COSTLY_WEIGHTS) < _LONG_WORK:
        return None
    return (
        f"Certifying windows of {options.window:,} samples and {weights:,} weights may take "
        "minutes. To spend less, raise rtol, lower max_solves, or use a shorter window."
    )


def update(
    options: Options, state: TrackerState, losses: ArrayLike, chunk: chunks.Chunk
) -> tuple[TrackerState, results.Windows]:
    """Takes the next samples and their losses, and also returns the windows that they settle."""
    batch = read_chunk(options.comparator, chunk, state.buffer)
    losses = check_losses(losses, batch.size)
    if state.runs is None:
        runs = np.array(losses.shape[:-1], np.int64)
        state = state._replace(runs=runs, worst=WorstSoFar.empty(int(runs.prod())))
    elif losses.shape[:-1] != tuple(state.runs):
        raise errors.InputError("Every chunk needs losses for the same number of runs.")

    parts = [_no_windows(state)]
    buffer, complete = windows.push(
        state.buffer, options.window, losses=np.atleast_2d(losses).T, **batch.columns()
    )
    workers = placement.workers() or _local_threads(options)
    prepare = functools.partial(_prepare_segment, options, options.budget)
    while wave := list(itertools.islice(complete, workers.number)):
        for segment, head_start in zip(wave, workers.map(prepare, wave), strict=True):
            state, settled = _settle_segment(options, state, segment, head_start, quick=False)
            parts.append(settled)
    return state._replace(buffer=buffer), _join_windows(state, parts)


def result(options: Options, state: TrackerState, *, quick: bool = False) -> results.Regret:
    """Returns the verdict so far, with the windows that `update` has not returned yet."""
    windows.check_candidates(state.buffer.samples, options.window, options.burn_in)
    rest = _no_windows(state)
    if state.buffer.num_held >= options.window:
        segment = state.buffer.held()
        head_start = _prepare_segment(options, _budget(options, quick), segment)
        state, rest = _settle_segment(options, state, segment, head_start, quick)
    return results.Regret(
        **vars(_join_windows(state, [rest])),
        worst=state.worst.verdict(options.rtol, single=state.single),
        domain=options.comparator.stated,
        solves=state.tally.solves,
        message=_explain_looseness(options, state, quick),
    )


def read_chunk(
    comparator: comparators.ComparatorClass, chunk: chunks.Chunk, buffer: windows.Buffer
) -> Batch:
    """Checks the chunk that follows the buffer's samples: all its windows need an optimum."""
    batch = Batch.from_chunk(comparator.model.checked(chunk))
    values = batch.features
    if sparse.issparse(values):
        values = values.data
    if not (np.isfinite(values).all() and np.isfinite(batch.labels).all()):
        label_sizes = np.abs(batch.labels).reshape(batch.size, -1).sum(axis=1)
        sizes = abs(batch.features).sum(axis=1) + label_sizes
        raise errors.InputError(
            f"Sample {buffer.samples + int(np.isfinite(sizes).argmin()):,} has a feature or label "
            "that is inf or NaN, so its windows have no optimum."
        )
    if buffer.parts and ("weights" in buffer.parts[0]) != (batch.weights is not None):
        raise errors.InputError("Either every chunk has sample weights, or none does.")
    return batch


def check_losses(losses: ArrayLike, length: int | None = None) -> np.ndarray:
    """Checks that the losses are `(n,)` or `(runs, n)`, and returns them in float64."""
    if pytrees.is_traced(losses):
        raise errors.InputError(
            "This searches from the host, so it cannot be traced. Under jit, vmap or grad, use "
            "window_sums(losses, window) - window_optima(model, data, window).lower."
        )
    try:
        losses = np.asarray(losses, np.float64)
    except (TypeError, ValueError) as error:
        raise errors.InputError(f"losses must be an array, like result.losses: {error}") from error
    if losses.ndim not in (1, 2) or length not in (None, losses.shape[-1]):
        n = "n" if length is None else length
        raise errors.InputError(f"losses must be ({n},) or (runs, {n}), not {losses.shape}.")
    return losses


def choose_device(options: Options) -> placement.DeviceAddress | None:
    """Chooses the device for the windows' sums and solves."""
    numbers = options.window * math.prod(options.comparator.model.shape)
    return placement.choose(f"Windows of {options.window:,} samples", numbers)


def pose_problems(options: Options, segment: windows.Segment) -> segments.SegmentProblems:
    """Poses the problems of a segment whose rows came from `read_chunk`."""
    columns = segment.columns
    batch = Batch(columns["features"], columns["labels"], columns.get("weights"))
    longest = options.padded_window or options.window
    return segments.SegmentProblems(options.comparator, batch, options.window, longest)


class _HeadStart(NamedTuple):
    """What is known of a segment's windows whatever came before them, on the host."""

    loss: np.ndarray
    bounds: bounds.Bounds
    witnesses: tuple[np.ndarray | None, ...]
    solves: int


def _prepare_segment(options: Options, budget: int, segment: windows.Segment) -> _HeadStart:
    """Does the work on a segment that needs no earlier one, so that any process can do it."""
    problems = pose_problems(options, segment)
    with placement.on(choose_device(options)):
        losses = segment.columns["losses"]
        loss = windows.device_window_sums(losses, options.window, problems.capacity)
        loss = np.ascontiguousarray(loss.T)
        eligible = _is_past_burn_in(options, segment, problems.num_windows) & np.isfinite(loss)
        work = search.start(problems, budget, candidates=np.where(eligible, loss, -np.inf))
        # A loss that can be negative allows no groups, so finding its worst window takes them all.
        if options.every_window or not options.comparator.model.score_loss.nonnegative:
            work = tightening.tighten(work, _tolerance(options, loss), Method.WALK | Method.GROUPS)
        elif work.budget and problems.walks_cheaply:
            work = tightening.tighten(work, _tolerance(options, loss), Method.WALK)
    return _HeadStart(loss, jax.device_get(work.bounds), work.witnesses, work.solves)


def _settle_segment(
    options: Options,
    state: TrackerState,
    segment: windows.Segment,
    head_start: _HeadStart,
    quick: bool,
) -> tuple[TrackerState, results.Windows]:
    """Returns the state after one segment, and that segment's windows, `(runs, starts)`."""
    problems = pose_problems(options, segment)
    loss = head_start.loss
    tolerance = _tolerance(options, loss)
    eligible = _is_past_burn_in(options, segment, problems.num_windows)
    # Once a run has a window whose loss is not finite, its worst window is known.
    alive = (np.isfinite(loss) | ~eligible).all(axis=1) & (state.worst.lower < np.inf)
    candidates = np.where(alive[:, None] & eligible, loss, -np.inf)
    work = search.start(problems, _budget(options, quick), candidates, known=head_start.bounds)
    work = work._replace(witnesses=head_start.witnesses, solves=head_start.solves)
    with placement.on(choose_device(options)):
        # The worst window comes first, so that it is settled even if the budget runs out.
        rtol = _choose_rtols(options, problems, candidates)
        work = tightening.settle_worst(work, state.worst.lower, rtol)
        if options.every_window:
            work = tightening.tighten(work, tolerance, Method.SINGLE_SOLVES)
        elif _has_curve(options, segment) and alive.any() and work.budget and not quick:
            min_loss = np.nan_to_num(loss[alive], nan=np.inf).min(axis=0)
            work = tightening.trace_curve(work, min_loss)
        if options.keeps_weights:
            work = search.score_witnesses(work)

    optima = work.optima
    settled = results.Windows(segment.first, loss, loss - optima.upper, loss - optima.lower)
    worst = state.worst.update(settled, np.asarray(optima.rounding), options.burn_in)
    if options.keeps_weights:
        worst = worst._replace(weights=_update_comparators(work, worst, segment.first))
    tally = _update_tally(options, state.tally, work, tolerance)
    return state._replace(worst=worst, tally=tally), settled


def _choose_rtols(
    options: Options, problems: segments.SegmentProblems, candidates: np.ndarray
) -> float | np.ndarray:
    """Spares the solves of steps that can hardly win. The smallest steps need by far the most."""
    if not options.families or options.comparator.closed_form or problems.solves_cheaply:
        return options.rtol
    # The first windows may only show which step starts fastest, so the later half must agree.
    is_behind = np.ones(len(candidates), bool)
    for losses in (candidates, candidates[:, candidates.shape[1] // 2 :]):
        worst = losses.max(axis=1)
        worst = np.where(worst > 0, worst, np.inf)
        is_sibling = np.equal.outer(options.families, options.families)
        is_behind &= worst > _FAR_BEHIND * np.where(is_sibling, worst, np.inf).min(axis=1)
    return np.where(is_behind, max(options.rtol, LOOSE_RTOL), options.rtol)


def _update_tally(
    options: Options, tally: Tally, work: search.Search, tolerance: bounds.Tolerance
) -> Tally:
    tally = tally._replace(solves=tally.solves + work.solves)
    if not options.comparator.closed_form and work.solves >= options.budget:
        tally = tally._replace(exhausted_segments=tally.exhausted_segments + 1)
    if options.every_window:
        loose = int(tolerance.is_loose(work.optima).sum())
        tally = tally._replace(loose_windows=tally.loose_windows + loose)
    return tally


def _update_comparators(work: search.Search, worst: WorstSoFar, first: int) -> np.ndarray:
    """Replaces the comparator of each run whose worst window is in the segment from `first`."""
    if worst.weights is None:
        weights = np.full((len(worst.start), *work.problems.comparator.model.shape), np.nan)
    else:
        weights = worst.weights.copy()
    for run in np.flatnonzero((worst.start >= first) & np.isfinite(worst.lower)):
        weights[run] = work.problems.comparator_at(worst.start[run] - first, work.witnesses[run])
    return weights


def _local_threads(options: Options) -> placement.Workers:
    """Makes workers of threads, as a segment is many small steps, which XLA takes on one core."""
    device = choose_device(options)
    with placement.on(device):
        lanes = min(hardware.current().lanes, machine.usable_cores())

    def map_in_threads(function: Callable[[_Item], _Result], items: list[_Item]) -> list[_Result]:
        """Applies the function to the items side by side, and keeps their order."""
        if len(items) == 1:
            return [function(items[0])]
        on_device = placement.bind_to_device(device, function)
        with machine.one_blas_thread(), futures.ThreadPoolExecutor(lanes) as pool:
            calls = [pool.submit(contextvars.copy_context().run, on_device, x) for x in items]
            return [call.result() for call in calls]

    if options.comparator.closed_form:
        return placement.Workers(1, map_in_threads)
    return placement.Workers(lanes, map_in_threads)


def _tolerance(options: Options, loss: np.ndarray) -> bounds.Tolerance:
    return bounds.Tolerance(loss, LOSS_SHARE * np.abs(loss), options.rtol)


def _is_past_burn_in(options: Options, segment: windows.Segment, num_windows: int) -> np.ndarray:
    return segment.first + np.arange(num_windows) >= options.burn_in


def _budget(options: Options, quick: bool) -> int:
    """Returns a segment's budget. A quick look takes fewer solves, the more weights there are."""
    if not quick:
        return options.budget
    weights = math.prod(options.comparator.model.shape)
    return min(options.budget, max(_QUICK_LOOK_WEIGHTS // weights, _MIN_QUICK_SOLVES))


def _has_curve(options: Options, segment: windows.Segment) -> bool:
    """Says whether the curve is traced in this segment."""
    if not (options.curve and options.comparator.model.score_loss.nonnegative):
        return False
    index = segment.first // windows.starts_per_segment(options.window)
    spacing = 2 ** (index // _TRACED_SEGMENTS).bit_length()
    return index % spacing == 0


def _explain_looseness(options: Options, state: TrackerState, quick: bool) -> str | None:
    """Says why the bounds are wider than asked for, if they are."""
    worst = state.worst
    if (~worst.has_converged(options.rtol) & np.isfinite(worst.lower)).any():
        what = "the worst window"
    elif state.tally.loose_windows:
        what = f"{state.tally.loose_windows:,} windows"
    else:
        return None
    if state.tally.exhausted_segments:
        why = f"{options.budget:,} solves per segment were not enough. Raise max_solves, or rtol."
    elif quick:
        why = "the latest windows have had only a quick look so far."
    else:
        why = "the gap would not close. Scale the data, remove huge outliers, or raise rtol."
    return f"The regret of {what} is valid but wider than rtol = {options.rtol:g}: {why}"


def _no_windows(state: TrackerState) -> results.Windows:
    empty = np.zeros((len(state.worst.lower), 0))
    return results.Windows(state.buffer.first, empty, empty, empty)


def _join_windows(state: TrackerState, parts: Sequence[results.Windows]) -> results.Windows:
    """Joins consecutive windows, without an axis of runs if the losses had none."""
    whole = results.concatenate(parts)
    if not state.single:
        return whole
    return results.Windows(whole.first, whole.loss[0], whole.lower[0], whole.upper[0])
