"""The figure of an audit's periods."""

import numpy as np

from rolling_regret.report import figures, style, wording
from rolling_regret.results import ranking, records

_MOST_STEPS = 400
_CAPTION = (
    "Each step is one period. The challenger corrects the logged predictions, and learns only from "
    "labels that had arrived. A period is called stale if it beat them by more than luck, which "
    f"happens to a model that is right in at most about {records.FALSE_ALARMS:.0%} of periods. A "
    "model that was never right is called stale too. Loss that the challenger did not recover may "
    "still be recoverable with other features or a better model."
)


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
