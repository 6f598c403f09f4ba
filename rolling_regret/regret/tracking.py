"""Certified regret along a stream, as functions from state to state."""

import contextvars
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from rolling_regret import domains
from rolling_regret._core import chunks, errors, hardware, machine, placement, pytrees, serialise
from rolling_regret.models import base as models
from rolling_regret.regret import bounds, comparators, problems, results, search, windows
from rolling_regret.regret.results import LOSS_SHARE, WorstSoFar
from rolling_regret.regret.solvers import neighbours

_SOLVES_PER_SEGMENT = 4096
_QUICK_LOOK_WEIGHTS = 8192
# A solve costs about the window times the weights squared, until a first-order method takes over.
_MOST_COSTLY_WEIGHTS, _LONG_WORK, _LONG_STREAM = 256, 2.5e8, 100_000
# The curve is traced in this many first segments, and in half as many per doubling after that.
_TRACED_SEGMENTS = 8


@dataclasses.dataclass(frozen=True)
class Options:
    """What to certify, and how tightly: `window_regret`'s arguments, checked.

    Attributes:
        padded_window: All windows up to this length share their compilations.
        keeps_weights: The state has the comparator of each run's worst window.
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
    comparator: comparators.ComparatorClass = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        errors.check_count("window", self.window)
        errors.check_count("burn_in", self.burn_in, least=0)
        errors.check_number("rtol", self.rtol, positive=True, below=1)
        errors.check_count("max_solves", self.budget, least=0)
        vars(self).update(comparator=comparators.choose(self.model, self.domain, self.radius))

    @property
    def budget(self) -> int:
        """The most solves per segment."""
        if self.max_solves is not None:
            return self.max_solves
        return _SOLVES_PER_SEGMENT + self.every_window * 4 * windows.starts_per_segment(self.window)


class TrackerState(NamedTuple):
    """All that is kept of a stream. `runs` is the losses' shape before their last axis.

    `tally` counts the solves, the segments that used up their budget, and the windows that
    `every_window` left loose.
    """

    buffer: windows.Buffer = windows.Buffer()
    worst: WorstSoFar = WorstSoFar.empty(0)
    tally: np.ndarray = np.zeros(3, np.int64)
    runs: np.ndarray | None = None

    @property
    def single(self) -> bool:
        """Whether the losses came without an axis of runs."""
        return self.runs is not None and not self.runs.size

    def to_arrays(self) -> serialise.Arrays:
        totals = self.worst._asdict() | {"tally": self.tally, "runs": self.runs}
        return self.buffer.to_arrays() | serialise.to_arrays(totals)

    @staticmethod
    def from_arrays(arrays: serialise.Arrays, like: "TrackerState") -> "TrackerState":
        buffer = serialise.from_arrays(arrays, like.buffer)
        worst = serialise.from_arrays(arrays, like.worst)
        return TrackerState(buffer, worst, arrays["tally"], arrays.get("runs"))


def forewarning(options: Options, samples: int | None) -> str | None:
    """If certifying is likely to take minutes: a sentence that says why, and what to set."""
    (rows, width), window = options.comparator.model.shape, options.window
    weights = rows * width
    share = min((samples or math.inf) / _LONG_STREAM, 1)
    work = share * window * weights * min(weights, _MOST_COSTLY_WEIGHTS)
    if options.comparator.closed_form or not options.budget:
        return None
    if options.every_window and weights > neighbours.MOST_WEIGHTS:
        return f"With {weights:,} weights, every_window takes a solve per window. Turn it off."
    if work < _LONG_WORK:
        return None
    return (
        f"Certifying windows of {window:,} samples and {weights:,} weights may take minutes. To "
        "spend less, raise rtol, lower max_solves, or use a shorter window."
    )


def update(
    options: Options, state: TrackerState, losses: Any, chunk: Any
) -> tuple[TrackerState, results.Windows]:
    """Takes the next samples and their losses, and also gives the windows that are now settled."""
    columns = checked_columns(options.comparator, chunk, state.buffer)
    losses = checked_losses(losses, len(columns["labels"]))
    if state.runs is None:
        runs = np.array(losses.shape[:-1], np.int64)
        state = state._replace(runs=runs, worst=WorstSoFar.empty(int(runs.prod())))
    elif losses.shape[:-1] != tuple(state.runs):
        raise errors.InputError("Every chunk needs losses for the same number of runs.")
    parts = [_no_windows(state)]
    buffer, whole = windows.push(
        state.buffer, options.window, losses=np.atleast_2d(losses).T, **columns
    )
    workers = placement.workers() or _own_cores(options)
    open_one = functools.partial(_opened, options, options.budget)
    while segments := list(itertools.islice(whole, workers.number)):
        for segment, opened in zip(segments, workers.map(open_one, segments), strict=True):
            state, settled = _settled(options, state, segment, opened, quick=False)
            parts.append(settled)
    return state._replace(buffer=buffer), _as_given(state, parts)


def result(options: Options, state: TrackerState, *, quick: bool = False) -> results.Regret:
    """The verdict so far, with the windows that `update` has not given yet."""
    windows.check_candidates(state.buffer.samples, options.window, options.burn_in)
    rest = _no_windows(state)
    if state.buffer.samples - state.buffer.first >= options.window:
        segment = state.buffer.held()
        opened = _opened(options, _budget(options, quick), segment)
        state, rest = _settled(options, state, segment, opened, quick)
    return results.Regret(
        **vars(_as_given(state, [rest])),
        worst=state.worst.verdict(options.rtol, single=state.single),
        domain=options.comparator.stated,
        solves=int(state.tally[0]),
        message=_message(options, state, quick),
    )


class _Opened(NamedTuple):
    """What is known of a segment's windows whatever came before them, on the host."""

    loss: np.ndarray
    bounds: bounds.Bounds
    witnesses: tuple[np.ndarray | None, ...]
    solves: int


def _opened(options: Options, budget: int, segment: windows.Segment) -> _Opened:
    """The work on a segment that any process can do."""
    posed = problems_of(options, segment)
    with placement.on(place_of(options)):
        loss = windows.device_window_sums(segment.columns["losses"], options.window, posed.capacity)
        loss = np.ascontiguousarray(loss.T)
        counts = segment.first + np.arange(loss.shape[1]) >= options.burn_in
        work = search.start(posed, np.where(counts & np.isfinite(loss), loss, -np.inf), budget)
        # A loss that can be negative allows no groups, so finding its worst window takes them all.
        needs_all = options.every_window or not options.comparator.model.score_loss.nonnegative
        if work.budget and (needs_all or posed.sweeps_cheaply):
            work = search.sweep(work, _tolerance(options, loss))
        if needs_all:
            work = search.solve_groups(work, _tolerance(options, loss))
    return _Opened(loss, jax.device_get(work.bounds), work.witnesses, work.solves)


def _settled(
    options: Options, state: TrackerState, segment: windows.Segment, opened: _Opened, quick: bool
) -> tuple[TrackerState, results.Windows]:
    """The state after one segment, and that segment's windows, `(runs, starts)`."""
    loss, tolerance = opened.loss, _tolerance(options, opened.loss)
    counts = segment.first + np.arange(loss.shape[1]) >= options.burn_in
    # Once a run has a window whose loss is not finite, its worst window is known.
    alive = (np.isfinite(loss) | ~counts).all(axis=1) & (state.worst.lower < np.inf)
    candidates = np.where(alive[:, None] & counts, loss, -np.inf)
    work = search.start(
        problems_of(options, segment), candidates, _budget(options, quick), opened.bounds
    )
    work = work._replace(witnesses=opened.witnesses, solves=opened.solves)
    curve = options.curve and alive.any() and work.budget and not quick
    with placement.on(place_of(options)):
        work = search.settle_worst(work, state.worst.lower, options.rtol)
        if options.every_window:
            work = search.settle_all(work, tolerance)
        elif (
            curve
            and options.comparator.model.score_loss.nonnegative
            and _has_curve(options, segment)
        ):
            work = search.trace_curve(work, np.nan_to_num(loss[alive], nan=np.inf).min(axis=0))
        if options.keeps_weights:
            work = search.score_witnesses(work)

    optima = work.optima
    settled = results.Windows(segment.first, loss, loss - optima.upper, loss - optima.lower)
    exhausted = not options.comparator.closed_form and work.solves >= options.budget
    loose = np.sum(optima.upper - optima.lower > tolerance.allowed(optima)) * options.every_window
    tally = np.add(state.tally, (work.solves, exhausted, loose))
    worst = state.worst.including(settled, optima.rounding, options.burn_in)
    if options.keeps_weights:
        worst = worst._replace(weights=_witnesses(work, worst, segment.first))
    return state._replace(worst=worst, tally=tally), settled


def _own_cores(options: Options) -> placement.Workers:
    """Threads, where a segment is many small steps, which XLA takes on one core."""
    place = place_of(options)
    with placement.on(place):
        lanes = min(hardware.current().lanes, machine.usable_cores())

    def in_threads(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        if len(items) == 1:
            return [function(*items)]
        placed = placement.bound(place, function)
        with machine.one_blas_thread(), futures.ThreadPoolExecutor(lanes) as pool:
            calls = [pool.submit(contextvars.copy_context().run, placed, x) for x in items]
            return [call.result() for call in calls]

    return placement.Workers(1 if options.comparator.closed_form else lanes, in_threads)


def _tolerance(options: Options, loss: np.ndarray) -> bounds.Tolerance:
    return bounds.Tolerance(loss, LOSS_SHARE * np.abs(loss), options.rtol)


def place_of(options: Options) -> placement.Place | None:
    """The device for the windows' sums and solves."""
    numbers = options.window * math.prod(options.comparator.model.shape)
    return placement.choose(f"Windows of {options.window:,} samples", numbers)


def problems_of(options: Options, segment: windows.Segment) -> problems.Problems:
    """The problems of a segment whose columns are from `checked_columns`."""
    chunk = chunks.of(*map(segment.columns.get, ("features", "labels", "weights")))
    return problems.Problems(
        options.comparator, chunk, options.window, options.padded_window or options.window
    )


def checked_columns(
    comparator: comparators.ComparatorClass, chunk: Any, buffer: windows.Buffer
) -> windows.Columns:
    """The chunk that follows the buffer's samples, if all its windows have an optimum."""
    features, labels, weights = chunks.parts(comparator.model.checked(chunk))
    values = features.data if sparse.issparse(features) else features
    if not (np.isfinite(values).all() and np.isfinite(labels).all()):
        sizes = abs(features).sum(axis=1) + np.abs(labels).reshape(len(labels), -1).sum(axis=1)
        raise errors.InputError(
            f"Sample {buffer.samples + int(np.isfinite(sizes).argmin()):,} has a feature or label "
            "that is inf or NaN, so its windows have no optimum."
        )
    if buffer.parts and ("weights" in buffer.parts[0]) != (weights is not None):
        raise errors.InputError("Either every chunk has sample weights, or none does.")
    return {"features": features, "labels": labels} | (
        {} if weights is None else {"weights": weights}
    )


def _witnesses(work: search.Search, worst: WorstSoFar, first: int) -> np.ndarray:
    """Each run's comparator, replaced where its worst window is in the segment from `first`."""
    shape = (len(worst.start), *work.problems.comparator.model.shape)
    weights = np.full(shape, np.nan) if worst.weights is None else worst.weights.copy()
    for run in np.flatnonzero((worst.start >= first) & np.isfinite(worst.lower)):
        weights[run] = work.problems.comparator_at(worst.start[run] - first, work.witnesses[run])
    return weights


def checked_losses(losses: Any, length: int | None = None) -> np.ndarray:
    """The losses in float64, as `(n,)` or `(runs, n)`."""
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


def _budget(options: Options, quick: bool) -> int:
    """A quick look takes fewer solves, the more weights there are."""
    few = max(_QUICK_LOOK_WEIGHTS // math.prod(options.comparator.model.shape), 8)
    return min(options.budget, few) if quick else options.budget


def _has_curve(options: Options, segment: windows.Segment) -> bool:
    index = segment.first // windows.starts_per_segment(options.window)
    return index % (1 << (index // _TRACED_SEGMENTS).bit_length()) == 0


def _message(options: Options, state: TrackerState, quick: bool) -> str | None:
    converged = state.worst.verdict(options.rtol, single=False).converged
    unsettled = (~converged & np.isfinite(state.worst.lower)).any()
    _, exhausted, loose = state.tally.tolist()
    if not unsettled and not loose:
        return None
    what = "the worst window" if unsettled else f"{loose:,} windows"
    why = "the gap would not close. Scale the data, remove huge outliers, or raise rtol."
    if exhausted:
        why = f"{options.budget:,} solves per segment were not enough. Raise max_solves, or rtol."
    elif quick:
        why = "the latest windows have had only a quick look so far."
    return f"The regret of {what} is valid but wider than rtol = {options.rtol:g}: {why}"


def _no_windows(state: TrackerState) -> results.Windows:
    empty = np.zeros((len(state.worst.lower), 0))
    return results.Windows(state.buffer.first, empty, empty, empty)


def _as_given(state: TrackerState, parts: Sequence[results.Windows]) -> results.Windows:
    """The windows as one, without an axis of runs if the losses had none."""
    whole = results.concatenated(parts)
    if not state.single:
        return whole
    return results.Windows(whole.first, whole.loss[0], whole.lower[0], whole.upper[0])
