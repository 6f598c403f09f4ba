"""What the report says of prediction intervals, and of series."""

from collections.abc import Iterator

from rolling_regret.report import figures, style, thinning, wording
from rolling_regret.workdir import ranking, records


def lines(contender: ranking.Contender, data: records.DataDescription) -> Iterator[str]:
    run = contender.runs[0]
    if found := run.scored.intervals:
        yield (
            f"Its {found.aim * 100:g}% intervals held {found.coverage:.1%} of the labels, and were "
            f"{wording.number(found.width)} wide on average. In their worst window, "
            f"{wording.stretch(found.start, run.window, found.span)}, they held {found.worst:.1%}."
        )
    if worst := run.scored.worst_series:
        unit = wording.unit_of(run, data)
        measure = unit.name
        each = [f"{x.name!r} ({unit.text(x.mean_loss, 1)})" for x in worst]
        if compared := [x for x in worst if x.over_last_value is not None]:
            measure = "RMSE beside that of their own last value"
            each = [f"{x.name!r} ({x.over_last_value:,.2f} times)" for x in compared]
        yield f"By {measure}, the series that fared worst: {wording.joined(each)}."


def figure(
    contender: ranking.Contender, curve: thinning.Curve, data: records.DataDescription
) -> figures.Figure:
    found = contender.runs[0].scored.intervals
    assert found
    drawn, (top, bottom) = style.new_figure(f"{data.name} · {contender.name}", 2, sharex=True)
    x = style.dated(bottom, curve["time"]) if data.spacing else curve["start"]
    blue, orange, *_ = style.colours()
    outside = (curve["label"] < curve["lower"]) | (curve["label"] > curve["upper"])
    top.vlines(x, curve["lower"], curve["upper"], color=blue, alpha=0.4, lw=1.5, label="interval")
    top.plot(x[~outside], curve["label"][~outside], ".", ms=2, color="black", label="label")
    top.plot(x[outside], curve["label"][outside], ".", ms=5, color=orange, label="label outside")
    top.set_ylabel(style.shortened(data.target))
    bottom.plot(x, curve["covered"], color=blue)
    bottom.axhline(found.aim, ls="--", color=style.GREY, lw=1, label=f"aim: {found.aim:g}")
    bottom.set(ylabel="share held per window", xlabel="" if data.spacing else "sample")
    style.add_legend(drawn)
    caption = "Above, some windows' first samples. Below, the share of labels in their intervals."
    return figures.Figure("intervals", "Prediction intervals", caption, drawn)
