"""What a `Live` remembers of its predictions until their labels come."""

import collections
import json
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.metrics import conformal

MOST_PENDING = 100_000
LARGEST = 1e19  # Its square still fits in float32.
DROPPED = "predictions forgotten before their labels came"


class Predicted(NamedTuple):
    """A row as it was scored, what the history knows it by, and the interval that it was given."""

    features: chunks.Row
    sample: tuple[float, float]
    prediction: float
    half_width: float
    base: float
    unit: float


class Stored(NamedTuple):
    """A `Pending`, as arrays."""

    ids: np.ndarray | None = None
    features: chunks.Rows | None = None
    numbers: np.ndarray | None = None
    dropped: np.ndarray | None = None


class Pending:
    """The latest predictions by their ids. Past the limit, the oldest is forgotten."""

    def __init__(self, stored: Stored) -> None:
        self._rows: collections.OrderedDict[Any, Predicted] = collections.OrderedDict()
        self.dropped = 0 if stored.dropped is None else int(stored.dropped)
        if stored.ids is not None and stored.numbers is not None:
            for row, key in enumerate(json.loads(stored.ids.tobytes())):
                series, number, *interval = stored.numbers[row].tolist()
                self._rows[key] = Predicted(
                    chunks.row_of(stored.features, row), (series, number), *interval
                )

    def check_new(self, key: Any) -> None:
        if not isinstance(key, str | int | np.integer):
            raise errors.InputError(f"An id is a text or a whole number, not {key!r}.")
        if key in self._rows:
            raise errors.InputError(f"The id {key!r} is still waiting for its label.")

    def add(self, key: Any, predicted: Predicted) -> Predicted | None:
        """The one that had to make room, if any."""
        self._rows[key if isinstance(key, str) else int(key)] = predicted
        if len(self._rows) <= MOST_PENDING:
            return None
        self.dropped += 1
        return self._rows.popitem(last=False)[1]

    def __getitem__(self, key: Any) -> Predicted:
        if key not in self._rows:
            raise errors.InputError(
                f"No prediction waits under the id {key!r}: it has its label, was never made, or "
                f"is older than the last {MOST_PENDING:,}."
            )
        return self._rows[key]

    def __delitem__(self, key: Any) -> None:
        del self._rows[key]

    def stored(self, width: int) -> Stored:
        if not self._rows:
            return Stored(dropped=np.array(self.dropped))
        ids = np.frombuffer(json.dumps(list(self._rows)).encode(), np.uint8)
        rows = self._rows.values()
        numbers = np.array([(*x.sample, *x[2:]) for x in rows])
        return Stored(
            ids, chunks.stacked([x.features for x in rows], width), numbers, np.array(self.dropped)
        )


class Intervals:
    """A shell around `conformal.updated`, with a width for each series.

    It is stored as rows of a series and its width, and rows of the samples that wait for a delay.
    """

    def __init__(
        self, rule: conformal.Rule, widths: np.ndarray | None, waiting: np.ndarray | None
    ) -> None:
        self._rule, self._widths = rule, collections.defaultdict[float, Any](conformal.Width)
        self._widths |= {
            x: conformal.Width(*rest) for x, *rest in (() if widths is None else widths)
        }
        self._waiting = collections.deque(() if waiting is None else waiting.tolist())

    def half_width(self, series: float) -> float:
        return float(np.exp(self._widths.get(series, conformal.Width()).level))

    def judge(self, series: float, miss: float, given: float) -> None:
        self._widths[series] = conformal.updated(
            self._rule, self._widths[series], np.float64(miss), given, np
        )

    def wait(self, series: float, miss: float) -> None:
        self._waiting.append((series, miss, self.half_width(series)))

    def judge_all_but(self, outstanding: int) -> None:
        while len(self._waiting) > max(outstanding, 0):
            self.judge(*self._waiting.popleft())

    def stored(self) -> tuple[np.ndarray, np.ndarray]:
        widths = [(series, *width) for series, width in self._widths.items()]
        return np.reshape(widths, (-1, 4)), np.reshape(self._waiting, (-1, 3))


def one_by_one(chunk: chunks.Chunk | None) -> list[tuple[chunks.Row, Any, float]]:
    """Samples as they wait: each a row, its label and its weight."""
    features, labels, weights = chunks.parts(chunk) if chunk else (None, (), None)
    weights = np.ones(len(labels)) if weights is None else weights
    return [(chunks.row_of(features, i), labels[i], weights[i]) for i in range(len(labels))]


def stacked(samples: list[tuple[Any, ...]], width: int) -> chunks.Chunk | None:
    """The inverse of `one_by_one`."""
    if not samples:
        return None
    rows, labels, weights = zip(*samples, strict=True)
    return chunks.stacked(rows, width), np.array(labels), np.array(weights, float)


def checked(values: chunks.Rows) -> chunks.Rows:
    stored = values.data if sparse.issparse(values) else values
    if not np.abs(stored).max(initial=0) < LARGEST:
        raise errors.InputError("A value, label or weight is too large to learn from.")
    return values
