"""Describes and draws a run's prediction intervals."""

from rolling_regret.metrics import scores
from rolling_regret.report import blocks, style, thinning, wording
from rolling_regret.workdir import ranking, summaries


def describe(intervals: scores.Intervals, window: int) -> str:
    """Says how many labels the intervals held, overall and in their worst window."""
    where = wording.format_window(intervals.start, window, intervals.span)
    return (
        f"Its {intervals.aim * 100:g}% intervals held {intervals.coverage:.1%} of the labels, and "
        f"were {wording.format_number(intervals.width)} wide on average. "
        f"In their worst window, {where}, "
        f"they held {intervals.worst:.1%}."
    )


def plot(
    contender: ranking.Contender, curve: thinning.Curve, data: summaries.DataDescription
) -> blocks.Plot:
    """Draws some intervals with their labels, above the coverage of each window."""
    intervals = contender.runs[0].scored.intervals
    assert intervals
    figure, (top, bottom) = style.new_column_figure(
        f"{data.label} · {contender.name}", rows=2, sharex=True
    )
    if data.spacing:
        x = style.use_date_axis(bottom, curve["time"])
    else:
        x = curve["start"]
        bottom.set(xlabel="sample")
    blue, orange, *_ = style.choose_colours()

    labels = curve["label"]
    outside = (labels < curve["lower"]) | (labels > curve["upper"])
    top.vlines(x, curve["lower"], curve["upper"], color=blue, alpha=0.4, lw=1.5, label="interval")
    top.plot(x[~outside], labels[~outside], ".", ms=2, color="black", label="label")
    top.plot(x[outside], labels[outside], "x", ms=4, color=orange, label="label outside")
    top.set_ylabel(style.shorten(data.target))

    bottom.plot(x, curve["covered"], color=blue)
    bottom.axhline(intervals.aim, ls="--", color=style.GREY, lw=1, label=f"aim: {intervals.aim:g}")
    bottom.set(ylabel="share held per window")
    style.add_legend(figure)

    caption = "Above, some windows' first samples. Below, the share of labels in their intervals."
    return blocks.Plot("intervals", "Prediction intervals", caption, figure)
