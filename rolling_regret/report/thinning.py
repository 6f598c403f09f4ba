"""Thins stored curves to what a figure can show, reading one part at a time."""

import numpy as np

from rolling_regret.workdir import curves, reader

Curve = dict[str, np.ndarray]

_NUM_BINS = 500
# A bin takes these from one of its windows, as they only make sense together.
_SAMPLED_COLUMNS = (
    "start",
    "time",
    "window_loss",
    "regret_lower",
    "regret_upper",
    "label",
    "lower",
    "upper",
)


def thin_curves(results: reader.StoredResults) -> dict[int, Curve]:
    """Reads each run's curve, and keeps one window per bin of starts.

    That is the window whose bounds on regret are closest. Errors and metrics are the bin's means,
    and `running_max` is its last. Two columns are added: `peak`, the bin's largest loss, and
    `count`, its number of windows.
    """
    runs = results.record.runs
    pieces: dict[int, list[Curve]] = {}
    for part in curves.read_parts(results.workdir):
        columns = {name: np.asarray(part[name]) for name in part.column_names}
        # A part is sorted by run.
        indices, firsts = np.unique(columns.pop("run"), return_index=True)
        rows_by_run = np.split(np.arange(len(part)), firsts[1:])
        for index, rows in zip(indices.tolist(), rows_by_run, strict=True):
            run = runs[index]
            # A running process may have stored more than its summary tells of yet.
            rows = rows[columns["start"][rows] <= run.samples - run.window]
            curve = {name: values[rows] for name, values in columns.items()}
            curve["peak"] = curve["window_loss"]
            curve["count"] = np.ones(len(rows))
            pieces.setdefault(index, []).append(_merge_bins(curve, run.samples))
    # A bin may straddle two parts.
    return {
        index: _merge_bins(_concatenate(run_pieces), runs[index].samples)
        for index, run_pieces in pieces.items()
    }


def _concatenate(pieces: list[Curve]) -> Curve:
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def _merge_bins(curve: Curve, samples: int) -> Curve:
    """Merges the rows of each bin into one."""
    if not len(curve["start"]):
        return curve
    bins = curve["start"] * _NUM_BINS // samples
    firsts = np.flatnonzero(np.diff(bins, prepend=-1))
    widths = curve["regret_upper"] - curve["regret_lower"]
    narrowest = np.lexsort((widths, bins))[firsts]
    counts = np.add.reduceat(curve["count"], firsts)

    merged = {}
    for name, values in curve.items():
        if name == "count":
            merged[name] = counts
        elif name in _SAMPLED_COLUMNS:
            merged[name] = values[narrowest]
        elif name in ("peak", "running_max"):
            merged[name] = np.fmax.reduceat(values, firsts)
        else:
            merged[name] = np.add.reduceat(values * curve["count"], firsts) / counts
    return merged
