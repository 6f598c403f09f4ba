"""Shows what a challenger recovered from a logged model, period by period: tables and a figure."""

import math

import numpy as np

from rolling_regret._core import durations
from rolling_regret.metrics import monitor_records
from rolling_regret.report import blocks, style, wording
from rolling_regret.workdir import ranking, summaries

_MAX_TABLE_ROWS = 36
_MAX_FIGURE_STEPS = 400
_CAPTION = (
    "Each step is {step}. The challenger corrects the logged predictions, and learns only from "
    "labels that had arrived. A period is shaded, and called stale, if it won by more than luck. "
    "That alone is no verdict: it also wins where errors come in bursts, or where labels come "
    "later than data.label_delay or data.label_time says."
)


def describe_period(period: monitor_records.Period) -> str:
    """Says in one line how a period went that has just ended."""
    verdict = "stale" if period.stale else "no sign of staleness"
    start = period.span.first if period.span else f"sample {period.start:,}"
    loss = wording.format_number(period.loss)
    recoverable = _format_recoverable(period.recoverable, period.standard_error)
    return f"{verdict} in the period from {start}. Loss {loss}, recoverable {recoverable}."


def format_cadence(periods: int, run: summaries.RunSummary, data: summaries.DataDescription) -> str:
    """Says how often a correction is refitted, as in "every 4 periods (28 days)"."""
    samples = periods * run.window
    if data.spacing:
        length = durations.describe(samples * data.spacing)
    else:
        length = f"{samples:,} samples"
    if periods > 1:
        return f"every {periods} periods ({length})"
    return f"every period ({length})"


def make_cadence_table(
    run: summaries.RunSummary, audit: monitor_records.AuditTotals, data: summaries.DataDescription
) -> blocks.Table:
    """Tabulates the loss with a correction that is refitted ever more rarely."""
    losses = {"after each label": audit.loss - audit.recoverable}
    for periods, loss in audit.refitted.items():
        losses[format_cadence(periods, run, data)] = loss
    losses["never"] = audit.loss

    unit = wording.loss_unit(run, data)
    rows = [
        [name, unit.format(loss, audit.weight), wording.format_number(loss)]
        for name, loss in losses.items()
    ]
    return blocks.Table(["correction refitted", unit.name, "total loss"], rows, "narrow")


def make_period_table(
    run: summaries.RunSummary, periods: dict[str, np.ndarray], data: summaries.DataDescription
) -> blocks.Table:
    """Tabulates the latest periods, given the columns of `periods.parquet`."""
    unit = wording.loss_unit(run, data)
    latest = {name: values[-_MAX_TABLE_ROWS:].tolist() for name, values in periods.items()}
    if "time" in latest:
        starts = durations.format_times(*latest["time"])
    else:
        starts = [f"{start:,}" for start in latest["start"]]

    rows = []
    for index, start in enumerate(starts):
        period = {name: values[index] for name, values in latest.items()}
        rows.append(
            [
                start,
                unit.format(period["loss"], period["weight"]),
                unit.format(period["loss"] - period["recoverable"], period["weight"]),
                wording.format_number(period["loss"]),
                _format_recoverable(period["recoverable"], period["standard_error"]),
                "stale" if period["stale"] else "no",
            ]
        )
    headings = ["period from", unit.name, "corrected", "total loss", "recoverable", "stale?"]
    return blocks.Table(headings, rows)


def plot_periods(
    contender: ranking.Contender, periods: dict[str, np.ndarray], data: summaries.DataDescription
) -> blocks.Plot:
    """Draws the logged and the corrected loss as staircases, with a step for every few periods."""
    run = contender.runs[0]
    unit = wording.loss_unit(run, data)
    num_periods = len(periods["start"])
    periods_per_step = math.ceil(num_periods / _MAX_FIGURE_STEPS)
    firsts = np.arange(0, num_periods, periods_per_step)

    def sum_by_step(column: str) -> np.ndarray:
        return np.add.reduceat(periods[column].astype(float), firsts)

    def to_staircase(losses: np.ndarray) -> np.ndarray:
        return np.repeat(list(map(unit.convert, losses, sum_by_step("weight"))), 2)

    logged = to_staircase(sum_by_step("loss"))
    corrected = to_staircase(sum_by_step("loss") - sum_by_step("recoverable"))
    is_stale = np.repeat(sum_by_step("stale") > 0, 2)

    figure, (axes,) = style.new_column_figure(f"{data.label} · {contender.family}")
    if data.spacing:
        times = np.append(periods["time"][firsts], periods["end_time"][-1] + data.spacing)
        edges = style.use_date_axis(axes, times)
    else:
        edges = np.append(periods["start"][firsts], periods["start"][-1] + run.window)
        axes.set(xlabel="sample")
    x = np.repeat(edges, 2)[1:-1]

    blue, orange, *_ = style.choose_colours()
    axes.plot(x, logged, color=orange, label="as logged", zorder=3)
    axes.plot(x, corrected, "--", color=blue, label="with the challenger's correction")
    floor = np.where(is_stale, corrected, logged)
    label = "recovered, in stale periods" if is_stale.any() else ""
    axes.fill_between(x, floor, logged, color=orange, alpha=0.2, lw=0, label=label)
    axes.set_ylabel(unit.name)
    axes.set_ylim(bottom=min(axes.dataLim.y0, 0))
    style.add_legend(figure)

    step = "one period" if periods_per_step == 1 else f"{periods_per_step} periods"
    heading = f"What a challenger recovered from the {contender.family}"
    return blocks.Plot("audit", heading, _CAPTION.format(step=step), figure)


def _format_recoverable(loss: float, standard_error: float) -> str:
    return f"{wording.format_number(loss)} ± {wording.format_number(standard_error)}"
