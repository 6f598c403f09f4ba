"""Turns a figure's charts into what Plotly draws on the page: zoom, hover, and a click to hide."""

import html

import numpy as np
from matplotlib import dates

from rolling_regret._core import codec
from rolling_regret.report import style
from rolling_regret.report.charts import Chart, Scale, Trace

_MARKERS = {
    "o": "circle",
    ".": "circle",
    "s": "square",
    "D": "diamond",
    "^": "triangle-up",
    "v": "triangle-down",
    "x": "x-thin-open",
    "P": "cross",
    "|": "line-ns-open",
}
_MILLISECONDS_PER_DAY = 86_400_000
_PIXELS_PER_CHART = 280
_PIXELS_PER_NAME = 22
_GAP = 0.16  # Of the height, between two charts.


def describe(charts: list[Chart]) -> codec.Json:
    """Gives Plotly's `data` and `layout` for charts that stand one below the other."""
    layout: codec.Json = {"annotations": []}
    data = []
    in_legend = set()
    height = (1 - _GAP * (len(charts) - 1)) / len(charts)
    for index, chart in enumerate(charts):
        suffix = str(index + 1) if index else ""
        top = 1 - index * (height + _GAP)
        layout[f"xaxis{suffix}"] = _describe_axis(chart.x) | {"anchor": f"y{suffix}"}
        layout[f"yaxis{suffix}"] = _describe_axis(chart.y) | {"domain": [max(top - height, 0), top]}
        if index and chart.x.limits == charts[0].x.limits:
            layout[f"xaxis{suffix}"]["matches"] = "x"
        if chart.title:
            layout["annotations"].append(_describe_title(chart.title, top))
        for trace in chart.traces:
            described = _describe_trace(trace, chart)
            described |= {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"}
            described["showlegend"] = bool(trace.label) and trace.label not in in_legend
            in_legend.add(trace.label)
            data.append(described)
    names = len(charts[0].y.names or ())
    pixels = _PIXELS_PER_NAME * (names + 3) if names else _PIXELS_PER_CHART * len(charts)
    return {"data": data, "layout": layout, "height": pixels}


def _describe_title(title: str, top: float) -> codec.Json:
    place = {"xref": "paper", "yref": "paper", "x": 0, "y": top, "yanchor": "bottom"}
    return {"text": html.escape(title, quote=False), "showarrow": False, **place}


def _describe_axis(scale: Scale) -> codec.Json:
    limits = _convert(np.array(scale.limits), scale)
    axis = {
        "title": {"text": html.escape(scale.label, quote=False), "standoff": 6},
        "type": scale.kind,
        "range": np.log10(scale.limits).tolist() if scale.kind == "log" else limits,
        "automargin": True,
        "zeroline": False,
    }
    if scale.names:
        names = [html.escape(name, quote=False) for name in scale.names]
        axis |= {"tickvals": list(range(len(names))), "ticktext": names}
    return axis


def _describe_trace(trace: Trace, chart: Chart) -> codec.Json:
    red, green, blue, alpha = trace.colour
    colour = f"rgba({255 * red:.0f},{255 * green:.0f},{255 * blue:.0f},{alpha:.2f})"
    # Plotly reads some HTML in a name, but only after it has read the entities as text.
    name = html.escape(trace.label or trace.learner or "", quote=False)
    described: codec.Json = {
        "x": _convert(trace.points[:, 0], chart.x),
        "y": _convert(trace.points[:, 1], chart.y),
        "name": name,
        "legendgroup": trace.learner or trace.label,
        "hoverinfo": "x+y+name" if name else "x+y",
        "hoverlabel": {"namelength": -1},
    }
    if trace.kind == "area":
        edge = {"width": trace.width, "color": colour}  # A tight band has nothing else to show.
        area = {"fill": "toself", "fillcolor": colour, "line": edge, "hoveron": "points"}
        return described | area | {"mode": "lines"}
    parts = [
        part for part, is_used in (("lines", trace.dashes), ("markers", trace.marker)) if is_used
    ]
    size = trace.marker_size * (0.8 if trace.marker == "." else 1.4)
    return described | {
        "mode": "+".join(parts) or "none",
        "line": {"color": colour, "width": trace.width, "dash": style.DASHES[trace.dashes or "-"]},
        "marker": {"color": colour, "size": size, "symbol": _MARKERS.get(trace.marker, "circle")},
    }


def _convert(values: np.ndarray, scale: Scale) -> list[float | None]:
    """Rounds values for JSON, with null for a gap. Dates become milliseconds of Unix time."""
    if scale.kind == "date":
        values = np.round((values - dates.date2num(np.datetime64(0, "s"))) * _MILLISECONDS_PER_DAY)
    digits = 15 if scale.kind == "date" else 8
    return [float(f"{value:.{digits}g}") if np.isfinite(value) else None for value in values]
