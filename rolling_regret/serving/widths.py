"""The widths of a `Live`'s prediction intervals: `conformal`'s rule, a row at a time."""

import collections
import math
import operator
import types
from typing import NamedTuple

import numpy as np

from rolling_regret._core import serialise
from rolling_regret.metrics import conformal

# What the rule needs of NumPy, for plain floats, on which NumPy itself takes ten times as long.
_FLOATS = types.SimpleNamespace(
    greater=operator.gt,
    where=lambda condition, if_true, if_false: if_true if condition else if_false,
    minimum=min,
    maximum=max,
    log=math.log,
    sqrt=math.sqrt,
    isfinite=math.isfinite,
    isinf=math.isinf,
    inf=math.inf,
)


class _Miss(NamedTuple):
    """By how much a row's prediction was off, and the half-width that it had been given."""

    number: int
    error: float
    half_width: float


class IntervalWidths:
    """Each series' width. A row's error moves it once the label queue says that it has arrived."""

    def __init__(self, rule: conformal.WidthRule) -> None:
        self._rule = rule
        self._widths: dict[float, conformal.Width] = {}
        self._waiting = collections.defaultdict[float, collections.deque[_Miss]](collections.deque)

    def half_width(self, series: float, arrived: int) -> float:
        """Gives the half-width after the rows with a number below `arrived`. It changes nothing."""
        width = self._widths.get(series, conformal.Width())
        for miss in self._waiting.get(series, ()):
            if miss.number >= arrived:
                break
            width = self._step(width, miss.error, miss.half_width)
        return float(np.exp(width.level))

    def add_row(self, series: float, number: int, arrived: int, error: float) -> None:
        """Takes a row whose label waits for the run's delay. An error of NaN teaches nothing."""
        self._release(series, arrived)
        self._waiting[series].append(_Miss(number, error, self.half_width(series, arrived)))

    def add_label(self, series: float, number: int, error: float, half_width: float) -> None:
        """Learns at once from the error of a row that was given this half-width."""
        self._release(series, number)
        width = self._widths.get(series, conformal.Width())
        self._widths[series] = self._step(width, error, half_width)

    def to_arrays(self) -> serialise.Arrays:
        """Gives the widths and the waiting errors as named columns."""
        widths = self._widths.values()
        misses = [miss for waiting in self._waiting.values() for miss in waiting]
        columns = {
            "series": list(self._widths),
            "level": [width.level for width in widths],
            "least": [width.least for width in widths],
            "labels": [width.labels for width in widths],
            "waiting/series": [series for series, each in self._waiting.items() for _ in each],
            "waiting/number": [miss.number for miss in misses],
            "waiting/error": [miss.error for miss in misses],
            "waiting/half_width": [miss.half_width for miss in misses],
        }
        return {name: np.array(values, np.float64) for name, values in columns.items()}

    def restore(self, arrays: serialise.Arrays) -> None:
        """Takes the columns of `to_arrays`."""
        widths = map(conformal.Width, arrays["level"], arrays["least"], arrays["labels"])
        self._widths = dict(zip(arrays["series"].tolist(), widths, strict=True))
        waiting = serialise.under("waiting", arrays)
        misses = map(_Miss, waiting["number"], waiting["error"], waiting["half_width"])
        for series, miss in zip(waiting["series"].tolist(), misses, strict=True):
            self._waiting[series].append(miss)

    def _release(self, series: float, arrived: int) -> None:
        waiting = self._waiting[series]
        while waiting and waiting[0].number < arrived:
            miss = waiting.popleft()
            width = self._widths.get(series, conformal.Width())
            self._widths[series] = self._step(width, miss.error, miss.half_width)

    def _step(self, width: conformal.Width, error: float, half_width: float) -> conformal.Width:
        return conformal.update_width(self._rule, width, error, half_width, _FLOATS)
