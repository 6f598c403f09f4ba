"""What an audit's challenger says, in words, tables and a figure."""

import numpy as np

from rolling_regret._core import durations
from rolling_regret.metrics import monitor_records
from rolling_regret.report import figures, style, wording
from rolling_regret.workdir import ranking, records

Table = tuple[list[str], list[list[str]]]

_MOST_ROWS = 36
_MOST_STEPS = 400
_CAPTION = (
    "Each step is one period. The challenger corrects the logged predictions, and learns only from "
    "labels that had arrived. A period is shaded, and called stale, if it won by more than luck. "
    "That alone is no verdict: it also wins where errors come in bursts, or where labels come "
    "later than data.label_delay or data.label_time says."
)


def verdict_line(period: monitor_records.Period) -> str:
    """For a period that has just ended."""
    where = period.span.first if period.span else f"sample {period.start:,}"
    loss, gain, error = map(
        wording.number, (period.loss, period.recoverable, period.standard_error)
    )
    verdict = "stale" if period.stale else "no sign of staleness"
    return f"{verdict} in the period from {where}. Loss {loss}, recoverable {gain} ± {error}."


def cadence_table(
    run: records.RunSummary, audit: monitor_records.AuditTotals, data: records.DataDescription
) -> Table:
    unit = wording.unit_of(run, data)
    losses = {"after each label": audit.loss - audit.recoverable}
    losses |= {every(cadence, run, data): loss for cadence, loss in audit.refitted.items()}
    rows = [
        [name, unit.text(loss, audit.weight), wording.number(loss)]
        for name, loss in (losses | {"never": audit.loss}).items()
    ]
    return ["correction refitted", unit.name, "total loss"], rows


def period_table(
    run: records.RunSummary, periods: dict[str, np.ndarray], data: records.DataDescription
) -> Table:
    """The latest periods."""
    unit, rows = wording.unit_of(run, data), []
    latest = {name: values[-_MOST_ROWS:].tolist() for name, values in periods.items()}
    starts = (
        durations.dates(*latest["time"])
        if "time" in latest
        else map("{:,}".format, latest["start"])
    )
    for row, start in enumerate(starts):
        loss, weight, gain, error, stale = (
            latest[x][row] for x in ("loss", "weight", "recoverable", "standard_error", "stale")
        )
        both = [unit.text(total, weight) for total in (loss, loss - gain)]
        recovered = f"{wording.number(gain)} ± {wording.number(error)}"
        rows.append([start, *both, wording.number(loss), recovered, "stale" if stale else "no"])
    return ["period from", unit.name, "corrected", "total loss", "recoverable", "stale?"], rows


def every(cadence: int, run: records.RunSummary, data: records.DataDescription) -> str:
    samples = cadence * run.window
    length = durations.described(samples * data.spacing) if data.spacing else f"{samples:,} samples"
    return f"every {f'{cadence} periods' if cadence > 1 else 'period'} ({length})"


def figure(
    contender: ranking.Contender, periods: dict[str, np.ndarray], data: records.DataDescription
) -> figures.Figure:
    run = contender.runs[0]
    unit, size = wording.unit_of(run, data), -(-len(periods["start"]) // _MOST_STEPS)
    firsts = np.arange(0, len(periods["start"]), size)
    loss, gain, weight, stale = (
        np.add.reduceat(periods[name].astype(float), firsts)
        for name in ("loss", "recoverable", "weight", "stale")
    )
    edges = np.append(periods["start"][firsts], periods["start"][-1] + run.window)
    drawn, (axes,) = style.new_figure(f"{data.name} · {contender.family}")
    axes.set(xlabel="sample")
    if data.spacing:
        edges = np.append(periods["time"][firsts], periods["end_time"][-1] + data.spacing)
        edges = style.dated(axes, edges)
    x, logged, corrected, shaded = (
        np.repeat(edges, 2)[1:-1],
        *(np.repeat(list(map(unit.value, total, weight)), 2) for total in (loss, loss - gain)),
        np.repeat(stale > 0, 2),
    )
    blue, orange, *_ = style.colours()
    axes.plot(x, logged, color=orange, label="as logged", zorder=3)
    axes.plot(x, corrected, color=blue, label="with the challenger's correction")
    floor = np.where(shaded, corrected, logged)
    label = "recovered, in stale periods" if shaded.any() else ""
    axes.fill_between(x, floor, logged, color=orange, alpha=0.2, lw=0, label=label)
    axes.set_ylabel(unit.name)
    axes.set_ylim(bottom=min(axes.dataLim.y0, 0))
    style.add_legend(drawn)
    caption = _CAPTION if size == 1 else _CAPTION.replace("one period", f"{size} periods", 1)
    return figures.Figure(
        "audit", f"What a challenger recovered from the {contender.family}", caption, drawn
    )
