"""Certified regret along a stream, as functions from state to state."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret import chunks, domains, errors, pytrees, serialise
from rolling_regret.models import base as models
from rolling_regret.regret import bounds, comparators, outcome, problems, search, segments, windows
from rolling_regret.regret.solvers import neighbours
from rolling_regret.regret.worst import LOSS_SHARE, WorstSoFar

_SOLVES_PER_SEGMENT = 4096
_QUICK_LOOK_WEIGHTS = 8192
# A solve costs about the window times the weights squared, until a first-order method takes over.
_MOST_COSTLY_WEIGHTS, _LONG_WORK, _LONG_STREAM = 256, 2.5e8, 100_000
# The curve is traced in this many first segments, and in half as many per doubling after that.
_TRACED_SEGMENTS = 8


class Plan(NamedTuple):
    """What to certify, and how tightly. The fields are `window_regret`'s arguments, checked.

    All windows up to `longest` share their compilations. If it `keeps_weights`, the state has the
    comparator of each run's worst window.
    """

    comparator: comparators.ComparatorClass
    window: int
    burn_in: int
    rtol: float
    max_solves: int
    every_window: bool
    curve: bool
    longest: int
    keeps_weights: bool = False

    @property
    def domain(self) -> domains.Domain | None:
        """The set that the comparator ranges over. None is all weights."""
        return self.comparator.stated


class Tally(NamedTuple):
    """Solves so far; segments that used up their budget; windows that `every_window` left loose."""

    solves: int = 0
    exhausted: int = 0
    loose: int = 0

    def to_arrays(self) -> serialise.Arrays:
        return {"tally": np.array(self)}

    @staticmethod
    def from_arrays(arrays: serialise.Arrays, like: "Tally") -> "Tally":
        return Tally(*serialise.from_arrays(arrays, np.array(like), "tally").tolist())


@serialise.names(buffer="", worst="", tally="")
class TrackerState(NamedTuple):
    """All that is kept of a stream. `runs` is the losses' shape before their last axis."""

    buffer: segments.Buffer = segments.Buffer()
    worst: WorstSoFar = WorstSoFar.empty(0)
    tally: Tally = Tally()
    runs: np.ndarray | None = None

    @property
    def single(self) -> bool:
        """Whether the losses came without an axis of runs."""
        return self.runs is not None and not self.runs.size


def plan(
    model: models.Model,
    window: int,
    *,
    domain: domains.Domain | None = None,
    burn_in: int = 0,
    rtol: float = 0.01,
    radius: float = 100.0,
    max_solves: int | None = None,
    every_window: bool = False,
    curve: bool = False,
) -> Plan:
    """Checks `window_regret`'s arguments, and fills in those that are left open."""
    errors.check_count("window", window)
    errors.check_count("burn_in", burn_in, least=0)
    errors.check_number("rtol", rtol, positive=True, below=1)
    if max_solves is None:
        max_solves = _SOLVES_PER_SEGMENT + every_window * 4 * segments.starts_per_segment(window)
    errors.check_count("max_solves", max_solves, least=0)
    comparator = comparators.choose(model, domain, radius)
    return Plan(comparator, window, burn_in, rtol, max_solves, every_window, curve, window)


def forewarning(plan: Plan, samples: int | None) -> str | None:
    """If certifying is likely to take minutes: a sentence that says why, and what to set."""
    (rows, width), window = plan.comparator.model.shape, plan.window
    weights = rows * width
    share = min((samples or math.inf) / _LONG_STREAM, 1)
    work = share * window * weights * min(weights, _MOST_COSTLY_WEIGHTS)
    if plan.comparator.closed_form or not plan.max_solves:
        return None
    if plan.every_window and weights > neighbours.MOST_WEIGHTS:
        return f"With {weights:,} weights, every_window takes a solve per window. Turn it off."
    if work < _LONG_WORK:
        return None
    return (
        f"Certifying windows of {window:,} samples and {weights:,} weights may take minutes. To "
        "spend less, raise rtol, lower max_solves, or use a shorter window."
    )


def update(
    plan: Plan, state: TrackerState, losses: Any, chunk: Any
) -> tuple[TrackerState, outcome.Windows]:
    """Takes the next samples and their losses, and also gives the windows that are now settled."""
    columns = checked_columns(plan.comparator, chunk, state.buffer)
    losses = checked_losses(losses, len(columns["labels"]))
    if state.runs is None:
        runs = np.array(losses.shape[:-1], np.int64)
        state = state._replace(runs=runs, worst=WorstSoFar.empty(int(runs.prod())))
    elif losses.shape[:-1] != tuple(state.runs):
        raise errors.InputError("Every chunk needs losses for the same number of runs.")
    parts = [_no_windows(state)]
    buffer, whole = segments.push(
        state.buffer, plan.window, losses=np.atleast_2d(losses).T, **columns
    )
    for segment in whole:
        state, settled = settle(plan, state, segment)
        parts.append(settled)
    return state._replace(buffer=buffer), _as_given(state, parts)


def result(plan: Plan, state: TrackerState, *, quick: bool = False) -> outcome.Regret:
    """The verdict so far, with the windows that `update` has not given yet."""
    windows.check_candidates(state.buffer.samples, plan.window, plan.burn_in)
    rest = _no_windows(state)
    if state.buffer.samples - state.buffer.first >= plan.window:
        state, rest = settle(plan, state, state.buffer.held(), quick=quick)
    return outcome.Regret(
        **vars(_as_given(state, [rest])),
        worst=state.worst.verdict(plan.rtol, single=state.single),
        domain=plan.domain,
        solves=state.tally.solves,
        message=_message(plan, state, quick),
    )


def settle(
    plan: Plan, state: TrackerState, segment: segments.Segment, *, quick: bool = False
) -> tuple[TrackerState, outcome.Windows]:
    """The state after one segment, and that segment's windows, `(runs, starts)`."""
    posed = problems_of(plan, segment)
    loss = windows.device_window_sums(segment.columns["losses"], plan.window, posed.capacity)
    loss = np.ascontiguousarray(loss.T)
    counts = segment.first + np.arange(loss.shape[1]) >= plan.burn_in
    # Once a run has a window whose loss is not finite, its worst window is known.
    alive = (np.isfinite(loss) | ~counts).all(axis=1) & (state.worst.lower < np.inf)
    candidates = np.where(alive[:, None] & counts, loss, -np.inf)
    tolerance = bounds.Tolerance(loss, LOSS_SHARE * np.abs(loss), plan.rtol)
    work = search.start(
        posed, candidates, min(plan.max_solves, _quick_solves(plan)) if quick else plan.max_solves
    )
    curve = plan.curve and alive.any() and work.budget

    # A loss that can be negative allows no groups, so finding its worst window takes them all.
    # A quick look sweeps too, as another way to solve would take seconds to compile.
    nonnegative = plan.comparator.model.score_loss.nonnegative
    if plan.every_window or not nonnegative or (curve and posed.sweeps_cheaply):
        work = search.sweep(work, tolerance)
    work = search.settle_worst(work, state.worst.lower, plan.rtol)
    if plan.every_window:
        work = search.settle_all(work, tolerance)
    elif curve and not quick and nonnegative and _has_curve(plan, segment):
        work = search.trace_curve(work, np.nan_to_num(loss[alive], nan=np.inf).min(axis=0))

    optima = work.optima
    settled = outcome.Windows(segment.first, loss, loss - optima.upper, loss - optima.lower)
    exhausted = not plan.comparator.closed_form and work.solves >= plan.max_solves
    loose = np.sum(optima.upper - optima.lower > tolerance.allowed(optima)) * plan.every_window
    tally = Tally(*np.add(state.tally, (work.solves, exhausted, loose)).tolist())
    worst = state.worst.including(settled, optima.rounding, plan.burn_in)
    if plan.keeps_weights:
        worst = worst._replace(weights=_witnesses(work, worst, segment.first))
    return state._replace(worst=worst, tally=tally), settled


def problems_of(plan: Plan, segment: segments.Segment) -> problems.Problems:
    """The problems of a segment whose columns are from `checked_columns`."""
    chunk = chunks.of(*map(segment.columns.get, ("features", "labels", "weights")))
    return problems.Problems(plan.comparator, chunk, plan.window, plan.longest)


def checked_columns(
    comparator: comparators.ComparatorClass, chunk: Any, buffer: segments.Buffer
) -> segments.Columns:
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


def _quick_solves(plan: Plan) -> int:
    """A solve's cost grows with the number of weights."""
    return max(_QUICK_LOOK_WEIGHTS // math.prod(plan.comparator.model.shape), 8)


def _has_curve(plan: Plan, segment: segments.Segment) -> bool:
    index = segment.first // segments.starts_per_segment(plan.window)
    return index % (1 << (index // _TRACED_SEGMENTS).bit_length()) == 0


def _message(plan: Plan, state: TrackerState, quick: bool) -> str | None:
    converged = state.worst.verdict(plan.rtol, single=False).converged
    unsettled = (~converged & np.isfinite(state.worst.lower)).any()
    if not unsettled and not state.tally.loose:
        return None
    what = "the worst window" if unsettled else f"{state.tally.loose:,} windows"
    why = "the gap would not close. Scale the data, remove huge outliers, or raise rtol."
    if state.tally.exhausted:
        why = f"{plan.max_solves:,} solves per segment were not enough. Raise max_solves, or rtol."
    elif quick:
        why = "the latest windows have had only a quick look so far."
    return f"The regret of {what} is valid but wider than rtol = {plan.rtol:g}: {why}"


def _no_windows(state: TrackerState) -> outcome.Windows:
    empty = np.zeros((len(state.worst.lower), 0))
    return outcome.Windows(state.buffer.first, empty, empty, empty)


def _as_given(state: TrackerState, parts: Sequence[outcome.Windows]) -> outcome.Windows:
    """The windows as one, without an axis of runs if the losses had none."""
    whole = outcome.concatenated(parts)
    if not state.single:
        return whole
    return outcome.Windows(whole.first, whole.loss[0], whole.lower[0], whole.upper[0])
