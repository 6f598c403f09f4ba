"""`conformal` as a metric: intervals around every run's predictions, and how often they hold."""

from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from rolling_regret._core import chunks, durations, errors, placement, pytrees, serialise
from rolling_regret.config.keys import Config
from rolling_regret.data.schema import Schema
from rolling_regret.metrics import conformal, measures, scores
from rolling_regret.metrics.base import Fields, Metric, Samples, Scope
from rolling_regret.metrics.windows import Statistics, WindowMeans
from rolling_regret.scan import late_labels

_MIN_WINDOW = 100
_MIN_PADDING = 2**15  # So that few lengths are compiled.


@serialise.stored("series", "misses", "given")
class WaitingErrors(NamedTuple):
    """The rows whose labels are still to come.

    Attributes:
        series: Each row's series.
        misses: `(rows, runs)`: by how much each prediction is off, and `given` its half-width.
    """

    series: np.ndarray
    misses: np.ndarray
    given: np.ndarray


@serialise.stored("runs", "series", "width", "waiting")
class IntervalState(NamedTuple):
    """Each series' width in each run.

    Attributes:
        runs: The runs' numbers in the workdir.
        series: The numbers of the series so far, in order.
        width: Its arrays are `(series, runs)`.
        waiting: The rows whose labels are still to come.
    """

    runs: np.ndarray
    series: np.ndarray
    width: conformal.Width
    waiting: WaitingErrors


def rule_of(config: Config, schema: Schema) -> conformal.WidthRule:
    """Makes a run's rule. With series, the window and the delay count one series' own rows."""
    window = float(config.window)
    spacing = schema.spacing
    if schema.series and schema.step and spacing:
        window = max(window * spacing / schema.step, _MIN_WINDOW)
        spacing = schema.step
    delay = durations.delay_in_rows(config.data.label_delay, spacing)
    assert config.coverage is not None
    return conformal.WidthRule(config.coverage, window, float(delay))


def metric(scope: Scope) -> Metric | None:
    """Makes the metric. The curves also get each stored window's first label, with its interval."""
    aim = scope.config.coverage
    if aim is None:
        return None
    if scope.schema.classes or scope.schema.outputs or not measures.predicts(scope.runs[0].model):
        raise errors.InputError(
            "coverage gives intervals around one number, which this problem does not predict."
        )
    rule = rule_of(scope.config, scope.schema)

    def values(state: IntervalState, samples: Samples) -> tuple[IntervalState, ArrayLike]:
        labels = samples.batch.labels.astype(np.float64)
        predictions = np.array([outputs.predictions for outputs in samples.outputs], np.float64)
        misses = abs(labels - predictions)
        counted = np.where(samples.batch.weights_or_ones > 0, misses, np.nan)
        state, half_widths = _advance(rule, state, counted.T, samples)
        finite = np.where(np.isinf(half_widths), 0, half_widths)
        columns = {
            "covered": misses <= half_widths,
            "interval_width": 2 * finite,
            "label": np.broadcast_to(labels, finite.shape),
            "lower": predictions - finite,
            "upper": predictions + finite,
        }
        return state, [columns[name] for name in scores.INTERVAL_COLUMNS]

    def fields(statistics: dict[str, Statistics]) -> Fields:
        covered = statistics["covered"]
        worst = covered.lowest
        width = statistics["interval_width"].mean
        summary = scores.Intervals(aim, covered.mean, worst.value, worst.start, worst.span, width)
        return {"intervals": summary}

    return WindowMeans(
        scope,
        scores.INTERVAL_COLUMNS,
        values,
        fields,
        carry=_init([run.index for run in scope.runs]),
        unaveraged=("label", "lower", "upper"),
    ).metric()


def select_run(
    metric_states: serialise.Arrays, scopes: int, run: int, position: int
) -> serialise.Arrays:
    """Takes one run's widths out of a checkpoint's metrics, as a `Live` stores them.

    Args:
        metric_states: The arrays of each scope's metrics.
        scopes: At least the number of scopes.
        run: The run's number in the workdir.
        position: The number of rows so far.
    """
    stored = (serialise.under(f"{scope}/intervals/carry", metric_states) for scope in range(scopes))
    arrays = next(each for each in stored if run in each.get("runs", ()))
    state = serialise.from_arrays(arrays, _init([]))
    column = state.runs.tolist().index(run)
    width = pytrees.take(state.width, (slice(None), column))
    return {
        "series": state.series,
        "level": width.level,
        "least": width.least,
        "labels": width.labels,
        "waiting/series": state.waiting.series,
        "waiting/number": np.arange(position - len(state.waiting.series), position),
        "waiting/error": state.waiting.misses[:, column],
        "waiting/half_width": state.waiting.given[:, column],
    }


def _init(runs: list[int]) -> IntervalState:
    none = np.zeros((0, len(runs)))
    waiting = WaitingErrors(np.zeros(0), none, none)
    return IntervalState(np.array(runs), np.zeros(0), conformal.Width(none, none, none), waiting)


def _advance(
    rule: conformal.WidthRule, state: IntervalState, misses: np.ndarray, samples: Samples
) -> tuple[IntervalState, np.ndarray]:
    """Takes `(n, runs)` errors, and gives the `(runs, n)` half-widths that their rows got."""
    waited = len(state.waiting.series)
    new = WaitingErrors(samples.batch.series_or_zeros, misses, np.zeros_like(misses))
    rows, arrived = late_labels.enqueue(state.waiting, new, samples.outstanding)
    count = len(rows.series)

    series = np.union1d(state.series, rows.series)
    known = series.searchsorted(state.series)

    def widen(initial: float, before: np.ndarray) -> np.ndarray:
        table = np.full((chunks.next_power_of_two(len(series)), len(state.runs)), initial)
        table[known] = before
        return table

    length = max(chunks.next_power_of_two(count + 1), _MIN_PADDING)
    # One row after another, with a few numbers each, is work for a CPU.
    with jax.enable_x64(True), placement.on(placement.DeviceAddress("cpu")):
        width, given = jax.device_get(
            conformal.half_widths(
                rule,
                jax.tree.map(widen, conformal.Width(), state.width),
                chunks.pad_rows(series.searchsorted(rows.series), length),
                chunks.pad_rows(rows.misses, length),
                chunks.pad_rows(rows.given, length),
                waited,
                np.pad(arrived, (waited, length - count - 1), constant_values=-1),
            )
        )
    waiting = pytrees.take(rows._replace(given=given), slice(arrived[-1], count))
    width = pytrees.take(width, slice(len(series)))
    return IntervalState(state.runs, series, width, waiting), given[waited:count].T
