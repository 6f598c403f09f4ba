"""What an audit says, in words, tables and a figure."""

import numpy as np

from rolling_regret._core import durations
from rolling_regret.evaluation import scores
from rolling_regret.report import figures, style, wording
from rolling_regret.workdir import ranking, records

Table = tuple[list[str], list[list[str]]]

_BY_CHANCE = 0.05
_WORTH_KEEPING = 0.9  # Of what the best cadence saves.
_MOST_ROWS = 36
_MOST_STEPS = 400
_CAPTION = (
    "Each step is one period. The challenger corrects the logged predictions, and learns only from "
    "labels that had arrived. A period is called stale if it beat them by more than luck, which "
    f"happens to a model that is right in at most about {scores.FALSE_ALARMS:.0%} of periods. A "
    "model that was never right is called stale too. Loss that the challenger did not recover may "
    "still be recoverable with other features or a better model."
)


def verdict_line(period: scores.Period) -> str:
    """For a period that has just ended."""
    where = period.span.first if period.span else f"sample {period.start:,}"
    loss, gain, error = map(
        wording.number, (period.loss, period.recoverable, period.standard_error)
    )
    verdict = "stale" if period.stale else "no sign of staleness"
    return f"{verdict} in the period from {where}. Loss {loss}, recoverable {gain} ± {error}."


def finding(run: records.RunSummary, audit: scores.AuditTotals, unit: wording.Unit) -> str:
    """Whether the worst period's loss was recoverable, and how often the model was stale."""
    worst, count = audit.worst, f"{audit.stale:,} of {audit.periods:,} periods"
    if worst.stale:
        rest = unit.phrase(worst.loss - worst.recoverable, worst.weight)
        text = f"That was partly recoverable: learning from earlier labels would have given {rest}"
    else:
        text = (
            "That was not shown to be recoverable: learning from earlier labels did not clearly "
            "help, so the data may just have been harder"
        )
    if audit.first_stale is None:
        return f"{text}, and no period was called stale."
    first = wording.stretch(audit.first_stale.start, run.window, audit.first_stale.span)
    return f"{text}. The model was stale in {count}, first {first}."


def advice(
    run: records.RunSummary, audit: scores.AuditTotals, data: records.DataDescription
) -> str:
    unit = wording.unit_of(run, data)
    if not audit.stale:
        return "Nothing here calls for retraining, though other features or models may do better."
    from scipy import special  # Slow to load, and most reports have no audit.

    beyond_chance = special.bdtrc(audit.stale - 1, audit.periods, scores.FALSE_ALARMS) < _BY_CHANCE
    if not (beyond_chance or audit.latest.stale):
        return "So few could be false alarms, and the latest period was not stale: keep watching."
    never = unit.text(audit.loss, audit.weight)
    action = "Retrain it" if audit.latest.stale else "It was not stale lately, but plan to retrain"
    if not beyond_chance:
        action = "Retrain it if the next period is stale too"
    saved = {cadence: audit.loss - loss for cadence, loss in audit.refitted.items()}
    if max(saved.values(), default=0) <= max(audit.recoverable, 0) / 4:
        online = unit.phrase(audit.loss - audit.recoverable, audit.weight)
        return (
            f"{action}: learning from each label as it came would have given {online} overall, "
            f"against {never}. Refitting only between periods would have gained little so far."
        )
    cadence = max(x for x in saved if saved[x] >= _WORTH_KEEPING * max(saved.values()))
    return (
        f"{action}: refitting a linear correction {_every(cadence, run, data)} would have given "
        f"{unit.phrase(audit.refitted[cadence], audit.weight)} overall, against {never} without."
    )


def cadence_table(
    run: records.RunSummary, audit: scores.AuditTotals, data: records.DataDescription
) -> Table:
    unit = wording.unit_of(run, data)
    losses = {"after each label": audit.loss - audit.recoverable}
    losses |= {_every(cadence, run, data): loss for cadence, loss in audit.refitted.items()}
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


def _every(cadence: int, run: records.RunSummary, data: records.DataDescription) -> str:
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
    return figures.Figure("audit", f"Had the {contender.family} gone stale?", caption, drawn)
