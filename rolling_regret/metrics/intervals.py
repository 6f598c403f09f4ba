"""`conformal` as a metric: intervals around every run's predictions, and how often they hold."""

from typing import Any, NamedTuple

import jax
import numpy as np

from rolling_regret._core import chunks, durations, errors, pytrees, serialise
from rolling_regret.config.keys import Config
from rolling_regret.data.schema import Schema
from rolling_regret.metrics import base, conformal, measures, scores

_LEAST_WINDOW = 100


class IntervalState(NamedTuple):
    """Each series has its own width in each run.

    Attributes:
        series: The numbers of those so far, in order.
        waiting: The series of the samples whose labels are still to come. `misses` and `given` are
            theirs too, `(samples, runs)`.
    """

    runs: np.ndarray
    series: np.ndarray
    width: conformal.Width
    waiting: np.ndarray
    misses: np.ndarray
    given: np.ndarray


def rule_of(config: Config, schema: Schema) -> conformal.Rule:
    """With series, the window and the delay count one series' own rows."""
    window, spacing = float(config.window), schema.spacing
    if schema.series and schema.step and spacing:
        window, spacing = max(window * spacing / schema.step, _LEAST_WINDOW), schema.step
    return conformal.Rule(
        config.coverage, window, float(durations.delay_in_rows(config.data.label_delay, spacing))
    )


def metric(scope: base.Scope) -> base.Metric | None:
    """The curves also get each stored window's first label, with its interval."""
    if (aim := scope.config.coverage) is None:
        return None
    if scope.schema.classes or scope.schema.outputs or not measures.predicts(scope.runs[0].model):
        raise errors.InputError(
            "coverage gives intervals around one number, which this problem does not predict."
        )
    rule, first = rule_of(scope.config, scope.schema), _start([x.index for x in scope.runs])

    def values(state: IntervalState, samples: base.Samples) -> tuple[IntervalState, Any]:
        labels = samples.batch.chunk[1].astype(np.float64)
        predictions = np.array([outputs.predictions for outputs in samples.outputs], np.float64)
        misses = abs(labels - predictions)
        weights = chunks.parts(samples.batch.chunk)[2]
        counted = misses if weights is None else np.where(weights > 0, misses, np.nan)
        state, widths = _advanced(rule, state, counted.T, samples)
        labels, predictions = labels + samples.base, predictions + samples.base
        finite = np.where(np.isinf(widths), 0, widths)
        return state, [
            misses <= widths,
            2 * finite,
            labels + 0 * finite,
            predictions - finite,
            predictions + finite,
        ]

    def fields(found: dict[str, base.Statistics]) -> base.Fields:
        covered = found["covered"]
        return {
            "intervals": scores.Intervals(
                aim, covered.mean, *covered.lowest, found["interval_width"].mean
            )
        }

    return base.windowed(scope, scores.INTERVAL_COLUMNS, values, fields, carry=first, firsts=3)


def of_run(checkpoint: serialise.Arrays, run: int) -> tuple[np.ndarray, np.ndarray]:
    """One run's part of a checkpoint, as a `Live` stores it."""
    name = next(
        x for x in checkpoint if x.endswith("/intervals/carry/runs") and run in checkpoint[x]
    )
    state = serialise.from_arrays(checkpoint, _start([]), name.removesuffix("/runs"))
    own = state.runs.tolist().index(run)
    return (
        np.column_stack([state.series, *(x[:, own] for x in state.width)]),
        np.column_stack([state.waiting, state.misses[:, own], state.given[:, own]]),
    )


def _start(runs: list[int]) -> IntervalState:
    none = np.zeros((0, len(runs)))
    return IntervalState(
        np.array(runs), np.zeros(0), conformal.Width(none, none, none), np.zeros(0), none, none
    )


def _advanced(
    rule: conformal.Rule, state: IntervalState, misses: np.ndarray, samples: base.Samples
) -> tuple[IntervalState, np.ndarray]:
    waiting, count = len(state.misses), len(state.misses) + len(misses)
    own = np.append(state.waiting, np.broadcast_to(samples.times.series, len(misses)))
    series = np.union1d(state.series, own)
    # Few lengths are compiled.
    length = max(chunks.next_power_of_two(count + 1), 2**15)
    rows = chunks.next_power_of_two(len(series))
    width = conformal.Width(*(np.full((rows, len(state.runs)), x) for x in conformal.Width()))
    for new, old in zip(width, state.width, strict=True):
        new[series.searchsorted(state.series)] = old
    misses = np.vstack([state.misses, misses])
    arrived = np.arange(waiting, count + 1) - samples.outstanding
    due = np.pad(arrived, (waiting, length - count - 1), constant_values=-1)
    with jax.enable_x64(True):
        padded = (chunks.padded(x, length) for x in (series.searchsorted(own), misses, state.given))
        width, given = jax.device_get(conformal.half_widths(rule, width, *padded, waiting, due))
    rest, width = slice(max(arrived[-1], 0), count), pytrees.take(width, slice(len(series)))
    return IntervalState(state.runs, series, width, own[rest], misses[rest], given[rest]), given[
        waiting:count
    ].T
