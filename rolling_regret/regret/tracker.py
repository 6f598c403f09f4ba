"""Certified regret against each window's own optimum: chunk by chunk, or for a whole stream."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret import chunks, domains, errors
from rolling_regret.models import base as models
from rolling_regret.regret import leaders, optimum, outcome, search, segments, solver, windows

_SOLVES_PER_SEGMENT = 4096
_QUICK_LOOK_WEIGHTS = 8192
# The curve is traced in this many first segments, and in half as many per doubling after that.
_TRACED_SEGMENTS = 8


class _Tally(NamedTuple):
    """Solves so far; segments that used up their budget; windows that `every_window` left loose."""

    solves: int = 0
    exhausted: int = 0
    loose: int = 0


class RegretTracker:
    """The chunk-by-chunk form of `window_regret`, with its arguments.

    Its memory is set by the window and the width of the data. Windows are settled in segments of
    `max(window, 4096)` starts, and how the stream is cut into chunks does not affect the result.

    >>> model = rr.Linear("squared", num_features=1)
    >>> learner, tracker = rr.Learner(rr.ogd(0.5), model), rr.RegretTracker(model, window=2)
    >>> for label in (4.0, 4.0, 0.0):
    ...     chunk = np.ones((1, 1)), np.array([label])
    ...     settled = tracker.update(learner.update(chunk).losses, chunk)
    >>> worst = tracker.result().worst
    >>> round(worst.upper, 6), worst.start
    (10.0, 0)
    """

    def __init__(
        self,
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
    ) -> None:
        errors.check_count("window", window)
        errors.check_count("burn_in", burn_in, least=0)
        errors.check_number("rtol", rtol, positive=True, below=1)
        self._model, self._domain = optimum.comparator_class(model, domain, radius)
        self.domain = self._domain and (domain or domains.Ball(radius))
        self._segmenter = segments.Segmenter(window)
        if max_solves is None:
            max_solves = _SOLVES_PER_SEGMENT + every_window * 4 * self._segmenter.starts
        errors.check_count("max_solves", max_solves, least=0)
        self._window, self._burn_in, self._rtol = window, burn_in, rtol
        self._max_solves, self._every_window, self._curve = max_solves, every_window, curve
        self._runs: tuple[int, ...] | None = None
        self._leaders, self._tally = leaders.Leaders.empty(0), _Tally()

    def update(self, losses: Any, chunk: Any) -> outcome.Windows:
        """Takes the next samples and their losses, and returns the windows that are now settled."""
        features, labels = self._model.checked(chunk)
        losses = checked_losses(losses, len(labels))
        if self._runs is None:
            self._runs = losses.shape[:-1]
            self._leaders = leaders.Leaders.empty(len(np.atleast_2d(losses)))
        if losses.shape[:-1] != self._runs:
            raise errors.InputError("Every chunk needs losses for the same number of runs.")
        _check_finite(features, labels, self._segmenter.samples)
        parts = [self._no_windows()]
        for segment in self._segmenter.push(
            losses=np.atleast_2d(losses).T, features=features, labels=labels
        ):
            settled, self._leaders, self._tally = self._settle(segment, quick=False)
            parts.append(settled)
        return self._joined(parts)

    def result(self, *, quick: bool = False) -> outcome.Regret:
        """The verdict so far, with the windows that `update` has not returned yet.

        It changes nothing, so the stream can go on. A `quick` look spends few solves on those
        windows, so its bounds may be wider.
        """
        leaders.check_candidates(self._segmenter.samples, self._window, self._burn_in)
        rest, ahead, tally = self._no_windows(), self._leaders, self._tally
        segment = self._segmenter.held()
        if len(segment.columns["labels"]) >= self._window:
            rest, ahead, tally = self._settle(segment, quick)
        return outcome.Regret(
            **vars(self._joined([rest])),
            worst=ahead.worst(self._rtol, single=not self._runs),
            domain=self.domain,
            solves=tally.solves,
            message=self._message(ahead, tally, quick),
        )

    def _settle(
        self, segment: segments.Segment, quick: bool
    ) -> tuple[outcome.Windows, leaders.Leaders, _Tally]:
        chunk = segment.columns["features"], segment.columns["labels"]
        loss = np.ascontiguousarray(windows.window_sums(segment.columns["losses"], self._window).T)
        optima = optimum.without_solver(self._model, self._domain, chunk, self._window)
        tally = self._tally
        if not optimum.has_closed_form(self._model, self._domain):
            work = search.Search(
                optima,
                lambda: solver.Solver(self._model, self._domain, chunk, self._window),
                self._window,
                min(self._max_solves, self._quick_solves()) if quick else self._max_solves,
            )
            self._search(work, loss, segment.first, self._curve and not quick)
            exhausted = tally.exhausted + (work.solves >= self._max_solves)
            tally = tally._replace(solves=tally.solves + work.solves, exhausted=exhausted)
        settled = outcome.Windows(segment.first, loss, loss - optima.upper, loss - optima.lower)
        if self._every_window:
            allowed = search.allowed_gap(loss, settled.lower, optima.rounding, self._rtol)
            loose = (optima.upper - optima.lower > allowed).any(axis=0).sum()
            tally = tally._replace(loose=tally.loose + int(loose))
        return settled, self._leaders.joined(settled, optima.rounding, self._burn_in), tally

    def _quick_solves(self) -> int:
        """A solve's cost grows with the number of weights."""
        return max(_QUICK_LOOK_WEIGHTS // math.prod(self._model.shape), 8)

    def _search(self, work: search.Search, loss: np.ndarray, first: int, curve: bool) -> None:
        counts = first + np.arange(loss.shape[1]) >= self._burn_in
        # Once a run has a window whose loss is not finite, its worst window is known.
        alive = (np.isfinite(loss) | ~counts).all(axis=1) & (self._leaders.lower < np.inf)
        candidates = np.where(alive[:, None] & counts, loss, -np.inf)
        work.settle_worst(candidates, self._leaders.lower, self._rtol)
        if self._every_window:
            work.settle_all(loss, self._rtol)
        elif curve and alive.any() and self._max_solves:
            index = first // self._segmenter.starts
            if index % (1 << (index // _TRACED_SEGMENTS).bit_length()) == 0:
                work.trace_curve(np.nan_to_num(loss[alive], nan=np.inf).min(axis=0))

    def _message(self, ahead: leaders.Leaders, tally: _Tally, quick: bool) -> str | None:
        unsettled = ~ahead.worst(self._rtol, single=False).converged & np.isfinite(ahead.lower)
        if not unsettled.any() and not tally.loose:
            return None
        what = "the worst window" if unsettled.any() else f"{tally.loose:,} windows"
        why = "the gap would not close. Scale the data, remove huge outliers, or raise rtol."
        if tally.exhausted:
            why = f"{self._max_solves:,} solves per segment were not enough. "
            why += "Raise max_solves, or rtol."
        elif quick:
            why = "the latest windows have had only a quick look so far."
        return f"The regret of {what} is valid but wider than rtol = {self._rtol:g}: {why}"

    def _no_windows(self) -> outcome.Windows:
        empty = np.zeros((len(self._leaders.lower), 0))
        return outcome.Windows(self._segmenter.first, empty, empty, empty)

    def _joined(self, parts: Sequence[outcome.Windows]) -> outcome.Windows:
        whole = concatenated(parts)
        if self._runs:
            return whole
        return outcome.Windows(whole.first, whole.loss[0], whole.lower[0], whole.upper[0])

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The tracker's state as named arrays, for a checkpoint."""
        arrays = self._segmenter.to_arrays() | self._leaders._asdict()
        arrays["tally"] = np.array(self._tally)
        return arrays | ({} if self._runs is None else {"runs": np.array(self._runs, np.int64)})

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        """Continues from the `to_arrays` of a tracker that had the same arguments."""
        self._segmenter.restore(arrays)
        self._leaders = leaders.Leaders(*(arrays[name] for name in leaders.Leaders._fields))
        self._tally = _Tally(*arrays["tally"].tolist())
        self._runs = tuple(arrays["runs"].tolist()) if "runs" in arrays else None


def window_regret(
    losses: Any,
    model: models.Model,
    data: chunks.Data,
    window: int = 1000,
    *,
    domain: domains.Domain | None = None,
    burn_in: int = 0,
    rtol: float = 0.01,
    radius: float = 100.0,
    max_solves: int | None = None,
    every_window: bool = False,
    curve: bool = False,
) -> outcome.Regret:
    """Certified bounds on every window's regret: its loss, less the least that fixed weights get.

    The squared loss over all weights is exact. Otherwise every window has valid bounds, and the
    worst window's are within `rtol`. If they are not, there is a warning that says what to change.

    Args:
        losses: Any learner's loss on each sample, penalty included: `(n,)`, or `(runs, n)` for
            several runs, which share the work. With `window=n` the result is the standard regret.
        model: The `Linear` model or probabilistic `Network` whose loss this is.
        data: `(features, labels)`, or an iterable of such chunks.
        window: The number of samples in a window.
        domain: The set that the comparator ranges over. Without one, it is all weights if there is
            a penalty or the loss is squared (up to 256 features), and else the ball of `radius`.
        burn_in: Windows that start earlier are not candidates for the worst.
        rtol: Stop once `upper - lower <= rtol * max(|lower|, window loss / 100)`.
        radius: The ball's radius, where neither a domain nor a penalty bounds the comparator.
        max_solves: The most solves per segment of `max(window, 4096)` starts. By default 4096, and
            four more per start with `every_window`.
        every_window: Bring all windows to `rtol`, at up to a solve or two for each.
        curve: Also spend a bounded number of solves along the stream, for a band fit to plot.

    >>> data = np.ones((4, 1)), np.array([4.0, 4.0, 0.0, 0.0])
    >>> regret = rr.window_regret([8.0, 2.0, 1.5, 0.0], rr.Linear("squared", 1), data, window=2)
    >>> regret.upper.round(6).tolist(), regret.worst.start
    ([10.0, -0.5, 1.5], 0)
    """
    tracker = RegretTracker(
        model,
        window,
        domain=domain,
        burn_in=burn_in,
        rtol=rtol,
        radius=radius,
        max_solves=max_solves,
        every_window=every_window,
        curve=curve,
    )
    parts = [tracker.update(*pair) for pair in paired(losses, data)]
    last = tracker.result()
    if last.message:
        warnings.warn(last.message, RuntimeWarning, stacklevel=2)
    return outcome.Regret(**(vars(last) | vars(concatenated([*parts, last]))))


def paired(losses: Any, data: chunks.Data) -> Iterator[tuple[np.ndarray, chunks.Chunk]]:
    """Each chunk of the data, after its part of the losses."""
    losses, seen = checked_losses(losses), 0
    total = losses.shape[-1]
    for chunk in map(chunks.checked, chunks.iterate(data)):
        first, seen = seen, seen + len(chunk[1])
        if seen > total:
            break
        yield losses[..., first:seen], chunk
    if seen != total:
        raise errors.InputError(
            f"There are {total:,} losses but {'at least ' * (seen > total)}{seen:,} samples. Pass "
            "the same data as to the learner; a generator that it used up must be made again."
        )


def checked_losses(losses: Any, length: int | None = None) -> np.ndarray:
    """The losses in float64, as `(n,)` or `(runs, n)`."""
    try:
        losses = np.asarray(losses, np.float64)
    except (TypeError, ValueError) as error:
        raise errors.InputError(f"losses must be an array, like result.losses: {error}") from error
    if losses.ndim not in (1, 2) or length not in (None, losses.shape[-1]):
        n = "n" if length is None else length
        raise errors.InputError(f"losses must be ({n},) or (runs, {n}), not {losses.shape}.")
    return losses


def concatenated(parts: Sequence[outcome.Windows]) -> outcome.Windows:
    """Consecutive windows as one."""
    fields = zip(*((part.loss, part.lower, part.upper) for part in parts), strict=True)
    return outcome.Windows(parts[0].first, *(np.concatenate(field, axis=-1) for field in fields))


def _check_finite(features: chunks.Rows, labels: np.ndarray, seen: int) -> None:
    values = features.data if sparse.issparse(features) else features
    if not (np.isfinite(values).all() and np.isfinite(labels).all()):
        row = int(np.argmin(np.isfinite(abs(features).sum(axis=1)) & np.isfinite(labels)))
        raise errors.InputError(
            f"Sample {seen + row:,} has a feature or label that is inf or NaN, so its windows "
            "have no optimum."
        )
