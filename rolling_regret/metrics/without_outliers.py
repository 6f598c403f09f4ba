"""Gives a metric a second result, which leaves out the rows that were clipped for learning."""

from collections.abc import Callable
from typing import NamedTuple

from rolling_regret._core import serialise
from rolling_regret.metrics.base import Effort, Fields, Metric, Samples, Series
from rolling_regret.metrics.windows import WindowState


class _Forked(NamedTuple):
    """A metric's state over all rows; and, from the first outlier on, over the other rows."""

    all_rows: WindowState
    other_rows: WindowState | None = None

    def to_arrays(self) -> serialise.Arrays:
        """Gives the states as named arrays."""
        others = serialise.to_arrays(self.other_rows, "without_outliers")
        return serialise.to_arrays(self.all_rows) | others

    @staticmethod
    def from_arrays(arrays: serialise.Arrays, like: "_Forked") -> "_Forked":
        """Inverts `to_arrays`."""
        others = serialise.under("without_outliers", arrays)
        other_rows = serialise.from_arrays(others, like.all_rows) if others else None
        return _Forked(serialise.from_arrays(arrays, like.all_rows), other_rows)


def fork(metric: Metric, of_other_rows: Metric, select: Callable[[Fields], Fields]) -> Metric:
    """Adds the field `without_outliers`, which learners are ranked by.

    One label of 1e9 makes every learner's worst window about equal, and noise would pick a winner.

    Args:
        metric: The metric over all rows.
        of_other_rows: The same without the outliers. It takes over that one's state at the first.
        select: Picks the figures to keep, by name, from its fields.
    """

    def update(state: _Forked, samples: Samples) -> tuple[_Forked, list[Series]]:
        others = state.other_rows
        if others is None and samples.has_outliers:
            others = state.all_rows
        if others is not None:
            others, _ = of_other_rows.update(others, samples)
        all_rows, series = metric.update(state.all_rows, samples)
        return _Forked(all_rows, others), series

    def result(state: _Forked, effort: Effort) -> tuple[list[Fields], list[Series]]:
        fields, series = metric.result(state.all_rows, effort)
        if state.other_rows is not None:
            others, _ = of_other_rows.result(state.other_rows, effort)
            for own, without in zip(fields, others, strict=True):
                own["without_outliers"] = select(without)
        return fields, series

    return Metric(lambda: _Forked(metric.init()), update, result)
