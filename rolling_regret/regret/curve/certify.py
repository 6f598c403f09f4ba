"""`regret_curve`: checks the stream, lets the search and then the ladder narrow the bounds."""

import contextlib
import dataclasses
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from rolling_regret import domains
from rolling_regret._core import chunks, errors, placement
from rolling_regret.data.batch import Batch
from rolling_regret.models import base as models
from rolling_regret.regret import streaming, tracker, windows
from rolling_regret.regret.curve import branching, halves, ladder
from rolling_regret.regret.curve.results import CurveBounds, RegretCurve

_MAX_LOSS = 1e100  # A run with a larger one has diverged.
# The default budget: the solves, and the lengths that are solved on their own.
_MIN_SOLVES = 2**18
_SOLVES_PER_SAMPLE = 16
_MIN_SINGLE_LENGTHS = 48
_SINGLE_LENGTH_SAMPLES = 100_000  # A short stream gets as many lengths as make so many samples.


def regret_curve(
    losses: ArrayLike,
    model: models.Model,
    data: chunks.Data,
    shortest: int = 32,
    *,
    rtol: float = 0.01,
    domain: domains.Domain | None = None,
    burn_in: int = 0,
    radius: float = 100.0,
    max_solves: int | None = None,
    on_progress: Callable[[float], None] | None = None,
) -> RegretCurve:
    """Certifies the worst regret of every window length, from `shortest` to the whole stream.

    Every interval is valid. For the linear loss, and for smooth losses with up to 256 weights, all
    come within `rtol`, or there is a warning. Otherwise, as for the hinge, some lengths are solved,
    and the intervals between those are wider. The whole stream is held in memory.

    Args:
        losses: Any learner's loss on each sample, penalty included: `(n,)`, or `(runs, n)` for
            several runs, which share the work.
        model: The `Linear` model or probabilistic `Network` whose loss this is.
        data: `(features, labels)` or `(features, labels, weights)`, or an iterable of such chunks.
        shortest: The shortest length.
        rtol: Stop once `upper - lower <= rtol * max(|lower|, window loss / 100)` at each length.
        domain: The set that the comparator ranges over. The default is `window_regret`'s.
        burn_in: Windows that start earlier do not count, so the longest is shorter by this.
        radius: The ball's radius, where neither a domain nor a penalty bounds the comparator.
        max_solves: The most convex problems to solve in all. Fewer give wider intervals. By default
            it is 2¹⁸, and 16 more per sample; and a long stream has at most 48 single lengths.
        on_progress: Is called with the share of a stage that is done. By default a bar shows that,
            if standard error is a terminal.

    >>> data = np.ones((4, 1)), np.array([4.0, 4.0, 0.0, 0.0])
    >>> curve = rr.regret_curve([8.0, 2.0, 1.5, 0.0], rr.Linear("squared", 1), data, shortest=1)
    >>> curve.window.tolist(), curve.lower.round(1).tolist()
    ([1, 2, 3, 4], [8.0, 10.0, 6.2, 3.5])
    """
    errors.check_count("shortest", shortest)
    options = streaming.Options(model, shortest, domain, burn_in, rtol, radius, max_solves)
    losses = streaming.check_losses(losses)
    batch = _read_stream(options, losses, data)
    if batch.size - burn_in < shortest:
        raise errors.InputError(
            f"There are {batch.size:,} samples, of which {burn_in:,} are the burn-in, so no window "
            f"has the length of shortest = {shortest:,}. Lower shortest."
        )
    counted = np.atleast_2d(losses)[:, burn_in:]
    is_usable = np.abs(counted) < _MAX_LOSS
    alive = is_usable.all(axis=1)
    batch = batch.take(slice(burn_in, None))
    with _reporting(on_progress) as report, jax.core.eval_context(), jax.enable_x64(True):
        found = _certify(options, counted[alive], batch, report)
    if found.message and found.is_surprising:
        warnings.warn(found.message, RuntimeWarning, stacklevel=2)

    # For a run that has diverged, each length has a window that holds its first such loss.
    lengths = np.arange(shortest, batch.size + 1)
    start = np.minimum(is_usable.argmin(axis=1)[:, None], batch.size - lengths)
    endless = np.where(counted.max(axis=1) == np.inf, np.inf, np.nan)
    lower = np.repeat(endless[:, None], len(lengths), axis=1)
    upper = lower.copy()
    converged = np.zeros(lower.shape, bool)
    lower[alive] = found.bounds.lower[:, shortest:]
    upper[alive] = found.bounds.upper[:, shortest:]
    start[alive] = found.bounds.start[:, shortest:]
    converged[alive] = found.bounds.converged()[:, shortest:]
    runs = 0 if losses.ndim == 1 else slice(None)
    return RegretCurve(
        window=lengths,
        lower=lower[runs],
        upper=upper[runs],
        start=start[runs] + burn_in,
        converged=converged[runs],
        domain=options.comparator.stated,
        solves=found.solves,
        message=found.message,
    )


class _Outcome(NamedTuple):
    """The bounds and their cost; and why some are wide, which the loss alone may explain."""

    bounds: CurveBounds
    solves: int
    message: str | None = None
    is_surprising: bool = False


def _read_stream(options: streaming.Options, losses: np.ndarray, data: chunks.Data) -> Batch:
    """Checks the data, and joins it into one batch."""
    parts = [chunk for _, chunk in tracker.pair_with_losses(losses, data, options.model)]
    if not parts:
        raise errors.InputError("There are no samples.")
    return streaming.read_chunk(options.comparator, chunks.join(parts), windows.Buffer())


def _certify(
    options: streaming.Options, losses: np.ndarray, batch: Batch, report: Callable[[float], None]
) -> _Outcome:
    """Narrows the bounds by boxes where that can be done, and then by single lengths."""
    budget = options.max_solves
    max_lengths = math.inf
    if budget is None:
        budget = _MIN_SOLVES + _SOLVES_PER_SAMPLE * batch.size
        max_lengths = max(_MIN_SINGLE_LENGTHS, _SINGLE_LENGTH_SAMPLES // batch.size)
    with placement.on(streaming.choose_device(dataclasses.replace(options, window=batch.size))):
        lengths = ladder.Ladder(dataclasses.replace(options, burn_in=0), batch)
        initial_loss = np.abs(lengths.initial_losses).mean()
        negligible = options.comparator.model.score_loss.negligible * initial_loss
        bounds = CurveBounds(losses, options.window, options.rtol, negligible)
        if not len(losses):
            return _Outcome(bounds, 0)
        lengths.begin(bounds)
        problems = halves.pose_problems(options.comparator, batch)
        solves = 0
        if problems:
            solves = branching.BoxSearch(problems, bounds, report).run(budget)
        solves += lengths.climb(bounds, budget - solves, max_lengths, report)

    loose = int(np.sum(~bounds.converged()[:, options.window :].all(axis=0)))
    if not loose:
        return _Outcome(bounds, solves)
    if solves >= budget:
        why = f"{budget:,} solves were not enough. Raise max_solves, or rtol."
    elif problems:
        why = "the gap would not close. Scale the data, remove huge outliers, or raise rtol."
    else:
        why = "this problem is solved one length at a time. Set max_solves to solve more of them."
    message = f"The regret of {loose:,} lengths is valid but wider than rtol = {options.rtol:g}: "
    return _Outcome(bounds, solves, message + why, is_surprising=bool(problems) or solves >= budget)


@contextlib.contextmanager
def _reporting(given: Callable[[float], None] | None) -> Iterator[Callable[[float], None]]:
    """Yields the caller's function for progress, or else that of a bar on a terminal."""
    if given:
        yield given
        return
    from rich import console, progress  # It is slow to load, and only this needs it.

    terminal = console.Console(stderr=True)
    with progress.Progress(
        console=terminal, transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task("Certifying every length", total=1)
        yield lambda share: bar.update(task, completed=share)
