"""Whether a log's latest rows can be checked, or its labels or its predictions have stopped."""

from typing import TYPE_CHECKING

import numpy as np

from rolling_regret._core import durations

if TYPE_CHECKING:
    from rolling_regret.data.readers.parsed_rows import ParsedRows

_MAX_POINTS = 2**16
_MIN_EXPECTED = 30  # A gap is judged once it lacks so many values, which is no longer chance.
_STOPPED_SHARE = 0.1  # A feed has stopped if it gives no more than this part of its usual share.
_LONGEST_PERIOD = 10 * durations.DAY
_PERIODS_WITHOUT_DELAY = 3  # If nothing says how late labels are, they may lag by so many periods.
_DELAY_MARGIN = 2  # `data.label_delay` is the usual delay, and not the longest.
_POINT = np.dtype([("rows", int), ("time", float), ("labels", int), ("predictions", int)])


class Feeds:
    """Running counts of a log's labels and logged predictions, at evenly spaced rows."""

    def __init__(self) -> None:
        self._points = np.zeros(0, _POINT)  # Each has a row's time, and the counts before it.
        self._end = np.zeros(1, _POINT)  # The last row's time, and the totals.
        self._stride = 1

    def update(self, block: "ParsedRows") -> None:
        """Adds the next block, if it has logged predictions."""
        if "logged" not in block.columns:
            return
        times = block.columns.get("time", np.zeros(block.size))
        present = {
            "rows": np.ones(block.size, bool),
            "labels": block.has_label,
            "predictions": block.has_predictions,
        }
        points = np.zeros(block.size + 1, _POINT)
        points["time"] = np.append(times, times[-1])
        for name, is_present in present.items():
            points[name] = self._end[name] + np.append(0, np.cumsum(is_present))
        self._end = points[-1:].copy()
        while self._end["rows"][0] > self._stride * _MAX_POINTS:
            self._stride *= 2
        kept = np.append(self._points, points[:-1])
        self._points = kept[kept["rows"] % self._stride == 0]

    def explain_stop(
        self, period: int, label_delay: int | str, usual_wait: float | None, dated: bool
    ) -> str | None:
        """Says which feed has stopped and when, or returns None if the latest rows can be checked.

        Args:
            period: The number of rows in one of the monitor's periods.
            label_delay: The config's.
            usual_wait: The time within which nearly all labels came, if they have times.
            dated: Whether the rows have dates.
        """
        if not len(self._points):
            return None
        points = np.append(self._points, self._end)
        end = points[-1]
        now = np.median(points["time"][-4:])  # One mistyped date does not move it.
        rows_behind = end["rows"] - points["rows"]
        is_due = np.ones(len(points), bool)
        if usual_wait:
            is_due &= points["time"] <= now - usual_wait
        if isinstance(label_delay, str):
            is_due &= points["time"] <= now - _DELAY_MARGIN * durations.seconds(label_delay)
        else:
            is_due &= rows_behind >= _DELAY_MARGIN * label_delay
        due = max(int(is_due.sum()) - 1, 0)

        periods = 1 if usual_wait is not None or label_delay else _PERIODS_WITHOUT_DELAY
        feeds = (("predictions", len(points) - 1, 1), ("labels", due, periods))
        for name, last, grace in feeds:
            is_long = points["rows"][last] - points["rows"] >= grace * period
            if dated:
                is_long |= points["time"][last] - points["time"] >= grace * _LONGEST_PERIOD
            start = _find_stop(points["rows"], points[name], last, is_long)
            if start is not None:
                return _describe_stop(name, points[start], end, dated)
        return None


def _find_stop(rows: np.ndarray, counts: np.ndarray, last: int, is_long: np.ndarray) -> int | None:
    """Finds the point at which a feed stopped, if it has not come back.

    Args:
        rows: The number of rows before each point.
        counts: The number of those that have a value.
        last: The point up to which values are due.
        is_long: Whether the stretch from each point to that one is long enough to judge.
    """
    if not counts[-1]:
        return 0
    # The usual share is that up to the median value, which a long gap does not dilute.
    middle = np.searchsorted(counts, counts[-1] / 2)
    share = counts[middle] / rows[middle]
    expected = share * (rows[last] - rows)
    (candidates,) = np.nonzero(is_long & (expected >= _MIN_EXPECTED))
    if not len(candidates):
        return None
    latest = candidates[-1]
    if counts[-1] - counts[latest] > _STOPPED_SHARE * expected[latest]:
        return None
    return int(np.argmax(counts - 3 * _STOPPED_SHARE * share * rows))


def _describe_stop(name: str, start: np.void, end: np.void, dated: bool) -> str:
    rows = end["rows"] - start["rows"]
    given = end[name] - start[name]
    how_many = f"only {given:,}" if given else "none"
    span = ""
    if dated:
        first, last = durations.format_times(start["time"], end["time"])
        span = f", from {first} to {last},"
    what = "labels" if name == "labels" else "logged predictions"
    return f"its {what} have stopped: of the last {rows:,} rows{span} {how_many} had one"
