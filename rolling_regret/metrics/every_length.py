"""The regret curve as a metric: it keeps the whole stream, and certifies it once that has ended."""

import warnings
from typing import NamedTuple

import numpy as np

from rolling_regret import domains, theory
from rolling_regret._core import chunks, errors, serialise
from rolling_regret.data.batch import Batch
from rolling_regret.metrics import regret, scores
from rolling_regret.metrics.base import Effort, Fields, Metric, Samples, Scope, Series
from rolling_regret.regret import search, windows
from rolling_regret.regret.curve import certify
from rolling_regret.regret.curve.results import RegretCurve

TABLE = "lengths"  # Of its series, whose `starts` are the lengths.
COLUMNS = ("lower", "upper", "start", "converged")
# These bound the memory, and the size of a checkpoint. The key's help states them.
MAX_SAMPLES = 200_000
MAX_NUMBERS = 20_000_000
_SHORTEST = 32  # Or the window, if that is shorter.


@serialise.stored("stream", "magnitudes")
class LengthsState(NamedTuple):
    """Every row so far with the runs' losses, and what the theorems need to know of those rows."""

    stream: windows.Buffer
    magnitudes: regret.Magnitudes


def metric(scope: Scope) -> Metric | None:
    """Makes the metric of `regret.every_length`, or refuses runs that cannot have it."""
    if not scope.config.regret.every_length:
        return None
    length = _check_scope(scope)
    bound = regret.bound_metric(scope)

    def init() -> LengthsState:
        return LengthsState(windows.Buffer(), regret.Magnitudes())

    def update(state: LengthsState, samples: Samples) -> tuple[LengthsState, list[Series]]:
        losses = np.array([outputs.losses for outputs in samples.outputs], np.float64)
        rows = Batch.from_chunk((samples.comparator_rows or samples.batch).chunk)
        # No window of this length ever ends, so the buffer lets go of nothing.
        stream, _ = windows.push(state.stream, MAX_SAMPLES + 1, losses=losses.T, **rows.columns())
        _check_size(stream, length)
        magnitudes = state.magnitudes
        if bound:
            magnitudes, _ = bound.update(magnitudes, samples)
        return LengthsState(stream, magnitudes), []

    def result(state: LengthsState, effort: Effort) -> tuple[list[Fields], list[Series]]:
        if effort != "final":
            return [{} for _ in scope.runs], []
        curve = _find_curves(scope, state.stream)
        fields: list[Fields] = [
            {"regret_curve": _summarise(curve, row, regret.find_setting(run, state.magnitudes))}
            for row, run in enumerate(scope.runs)
        ]
        columns = {name: getattr(curve, name) for name in COLUMNS}
        indices = tuple(run.index for run in scope.runs)
        return fields, [Series(indices, 1, curve.window, columns, TABLE)]

    return Metric(init, update, result)


def _check_scope(scope: Scope) -> int:
    """Requires a comparator, and a stream that ends soon enough. Returns that stream's length."""
    if scope.regret is None:
        names = errors.listing(dict.fromkeys(run.learner for run in scope.runs))
        raise errors.InputError(
            f"regret.every_length needs certified regret, which the model of {names} cannot have. "
            "Use a linear model or the paper's probabilistic network, or turn that key off."
        )
    if scope.length is None:
        raise errors.InputError(
            "regret.every_length needs the whole stream, and this one is not known to end. "
            f"Set data.limit, to at most {MAX_SAMPLES:,}."
        )
    if scope.length > MAX_SAMPLES:
        raise errors.InputError(
            f"regret.every_length keeps the whole stream, so it takes at most {MAX_SAMPLES:,} "
            f"samples, and this one has {scope.length:,}. Lower data.limit, or turn that key off."
        )
    return scope.length


def _check_size(stream: windows.Buffer, length: int) -> None:
    """Refuses a stream that would be too large to keep, going by its rows so far."""
    held = sum(column.size for part in stream.parts for column in part.values())
    per_row = held / stream.samples
    if per_row * length > MAX_NUMBERS:
        raise errors.InputError(
            f"regret.every_length keeps every sample with each run's loss, up to {MAX_NUMBERS:,} "
            f"numbers, and {length:,} samples need about {per_row * length:,.0f}. Set data.limit "
            f"to at most {int(MAX_NUMBERS / per_row):,}, use fewer runs, or turn that key off."
        )


def _find_curves(scope: Scope, stream: windows.Buffer) -> RegretCurve:
    """Certifies all the scope's runs together, on the terms of their certified window."""
    options = scope.regret
    assert options
    columns = stream.held().columns
    share_done = 0.0

    def report(share: float) -> None:
        nonlocal share_done
        share_done = share
        scope.on_progress(share)

    report(0.0)
    # A single length can take long, so each of its solves is also a chance to stop.
    with search.watch_solves(lambda solves: report(share_done)), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The regret of .* lengths")  # The report says it.
        return certify.regret_curve(
            np.ascontiguousarray(columns["losses"].T),
            options.model,
            chunks.of(columns["features"], columns["labels"], columns.get("weights")),
            shortest=min(_SHORTEST, scope.window),
            rtol=options.rtol,
            domain=options.domain,
            burn_in=options.burn_in,
            radius=options.radius,
            max_solves=options.max_solves,
            on_progress=report,
        )


def _summarise(curve: RegretCurve, row: int, setting: theory.Setting | None) -> scores.CurveSummary:
    """Describes the curve of one of the runs."""
    run = slice(row, row + 1)
    own = RegretCurve(**vars(curve) | {name: getattr(curve, name)[run] for name in COLUMNS})
    peak = own.peak()
    converged = bool(own.converged.all())
    kinds = {kind: name for name, kind in domains.DOMAINS.items()}
    return scores.CurveSummary(
        peak=scores.CurvePeak(
            lower=peak.lower.item(),
            upper=peak.upper.item(),
            window=peak.window.item(),
            start=peak.start.item(),
        ),
        shortest=curve.window[0].item(),
        longest=curve.window[-1].item(),
        converged=converged,
        solves=int(curve.solves),
        message=None if converged else curve.message,
        domain=kinds[type(curve.domain)] if curve.domain else None,
        radius=curve.domain.radius if curve.domain else None,
        setting=setting,
    )
