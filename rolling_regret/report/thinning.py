"""Thins stored curves to what a figure can show, reading one part at a time."""

import numpy as np

from rolling_regret.workdir import curves, stored

Curve = dict[str, np.ndarray]

_BINS = 500
_NO_MEANS = (
    "start",
    "time",
    "count",
    "window_loss",
    "regret_lower",
    "regret_upper",
    "label",
    "lower",
    "upper",
)


def thinned(results: stored.Results) -> dict[int, Curve]:
    """Each run's curve with one window per bin of starts: the one with the narrowest band.

    Errors and metrics are the bin's means, `running_max` its last, and `peak` its largest loss.
    """
    runs = results.record.runs
    pieces: dict[int, list[Curve]] = {}
    for part in curves.parts(results.workdir):
        columns = {name: np.asarray(part[name]) for name in part.column_names}
        indices, firsts = np.unique(columns.pop("run"), return_index=True)
        for index, rows in zip(indices, np.split(np.arange(len(part)), firsts[1:]), strict=True):
            # A running process may have stored more than its summary tells of yet.
            rows = rows[columns["start"][rows] <= runs[index].samples - runs[index].window]
            curve = {name: values[rows] for name, values in columns.items()}
            curve |= {"peak": curve["window_loss"], "count": np.ones(len(rows))}
            pieces.setdefault(int(index), []).append(_binned(curve, runs[index].samples))
    return {
        index: _binned(
            {k: np.concatenate([x[k] for x in parts]) for k in parts[0]}, runs[index].samples
        )
        for index, parts in pieces.items()
    }


def _binned(curve: Curve, samples: int) -> Curve:
    if not len(curve["start"]):
        return curve
    bins = curve["start"] * _BINS // samples
    firsts = np.flatnonzero(np.diff(bins, prepend=-1))
    width = curve["regret_upper"] - curve["regret_lower"]
    chosen = np.lexsort((width, bins))[firsts]
    result = {name: values[chosen] for name, values in curve.items()}
    result["count"] = np.add.reduceat(curve["count"], firsts)
    for name in curve:
        if name in ("peak", "running_max"):
            result[name] = np.fmax.reduceat(curve[name], firsts)
        elif name not in _NO_MEANS:
            result[name] = np.add.reduceat(curve[name] * curve["count"], firsts) / result["count"]
    return result
