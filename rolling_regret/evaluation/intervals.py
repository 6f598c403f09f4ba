"""`conformal` as a metric: intervals around every run's predictions, and how often they hold."""

from typing import Any, NamedTuple

import jax
import numpy as np

from rolling_regret._core import chunks, errors, serialise
from rolling_regret.config.keys import Config
from rolling_regret.evaluation import conformal, measures, metrics, scores
from rolling_regret.features import history
from rolling_regret.features.schema import Schema


class IntervalState(NamedTuple):
    """Each run's width, and `(samples, runs)` of those whose labels are still to come."""

    width: conformal.Width
    misses: np.ndarray
    given: np.ndarray
    runs: np.ndarray


def rule_of(config: Config, schema: Schema) -> conformal.Rule:
    """The rows of all series at one time wait for their labels together."""
    delay = history.usual_delay(config.data.label_delay, schema.spacing)
    if schema.series and schema.step and schema.spacing:
        steps = history.usual_delay(config.data.label_delay, schema.step) + 1
        delay = round(steps * schema.step / schema.spacing) - 1
    return conformal.Rule(config.coverage, float(config.window), float(max(delay, 0)))


def metric(scope: metrics.Scope) -> metrics.Metric | None:
    """The curves also get each stored window's first label, with its interval."""
    if (aim := scope.config.coverage) is None:
        return None
    if scope.schema.classes or scope.schema.outputs or not measures.predicts(scope.runs[0].model):
        raise errors.InputError(
            "coverage gives intervals around one number, which this problem does not predict."
        )
    rule, runs = rule_of(scope.config, scope.schema), len(scope.runs)
    width = conformal.Width(*(np.full(runs, x) for x in conformal.Width()))
    first = IntervalState(width, *np.zeros((2, 0, runs)), np.array([x.index for x in scope.runs]))

    def values(state: IntervalState, samples: metrics.Samples) -> tuple[IntervalState, Any]:
        labels = samples.chunk[1].astype(np.float64)
        predictions = np.array([outputs.predictions for outputs in samples.outputs], np.float64)
        misses = abs(labels - predictions)
        weights = chunks.parts(samples.chunk)[2]
        counted = misses if weights is None else np.where(weights > 0, misses, np.nan)
        state, widths = _advanced(rule, state, counted.T, samples.outstanding)
        finite = np.where(np.isinf(widths), 0, widths)
        return state, [
            misses <= widths,
            2 * finite,
            labels + 0 * finite,
            predictions - finite,
            predictions + finite,
        ]

    def fields(found: dict[str, metrics.Statistics]) -> metrics.Fields:
        covered = found["covered"]
        return {
            "intervals": scores.Intervals(
                aim, covered.mean, *covered.lowest, found["interval_width"].mean
            )
        }

    return metrics.windowed(scope, scores.INTERVAL_COLUMNS, values, fields, carry=first, firsts=3)


def of_run(checkpoint: serialise.Arrays, run: int) -> np.ndarray:
    """One run's part of a checkpoint, as a `Live` stores it."""
    name = next(
        x for x in checkpoint if x.endswith("/intervals/carry/runs") and run in checkpoint[x]
    )
    like: Any = IntervalState(conformal.Width(None, None, None), *[np.zeros(0)] * 3)
    state = serialise.from_arrays(checkpoint, like, name.removesuffix("/runs"))
    own = state.runs.tolist().index(run)
    return np.array(
        [
            *(x[own] for x in state.width),
            *np.ravel([state.misses[:, own], state.given[:, own]], "F"),
        ]
    )


def _advanced(
    rule: conformal.Rule, state: IntervalState, misses: np.ndarray, outstanding: np.ndarray
) -> tuple[IntervalState, np.ndarray]:
    waiting, count = len(state.misses), len(state.misses) + len(misses)
    misses, arrived = np.vstack([state.misses, misses]), np.arange(waiting, count + 1) - outstanding
    length = max(chunks.next_power_of_two(count + 1), 2**15)  # Few lengths are compiled.
    due = np.pad(arrived, (waiting, length - count - 1), constant_values=-1)
    with jax.enable_x64(True):
        padded = (chunks.padded(x, length) for x in (misses, state.given))
        width, given = jax.device_get(
            conformal.half_widths(rule, state.width, *padded, waiting, due)
        )
    rest = slice(max(arrived[-1], 0), count)
    return IntervalState(width, misses[rest], given[rest], state.runs), given[waiting:count].T
