"""From encoded rows to what a learner sees: past labels are added, and then all is scaled."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks
from rolling_regret.streams.features import columns, scaling
from rolling_regret.streams.features import history as history_lib


class Prepared(NamedTuple):
    """The new states, and the rows before and after scaling. `past` has only the `extra` lags."""

    scaler: scaling.Scaler
    history: history_lib.History
    raw: chunks.Rows
    features: chunks.Rows
    past: history_lib.Past


def update(
    columns: columns.Columns,
    scaler: scaling.Scaler,
    history: history_lib.History,
    chunk: chunks.Chunk,
    times: np.ndarray | None,
    delay: history_lib.Length,
    extra: Sequence[history_lib.Length] = (),
) -> Prepared:
    """Takes the next samples. A sample's own label has no part in its features."""
    history, past, raw = _with_lags(columns, history, chunk, times, delay, extra)
    scaler, features = scaler.update(raw)
    return Prepared(scaler, history, raw, features, past)


def unlabelled(
    columns: columns.Columns,
    history: history_lib.History,
    rows: chunks.Rows,
    times: np.ndarray | None,
    delay: history_lib.Length,
) -> tuple[chunks.Rows, history_lib.Past]:
    """Rows that come next, with their lags. The newest label stands in for their own."""
    newest = np.full(1, np.nan) if history.labels is None else history.labels[-1:]
    labels = np.repeat(newest, rows.shape[0], axis=0)
    _, past, raw = _with_lags(columns, history, (rows, labels), times, delay, ())
    return raw, past


def _with_lags(
    columns: columns.Columns,
    history: history_lib.History,
    chunk: chunks.Chunk,
    times: np.ndarray | None,
    delay: history_lib.Length,
    extra: Sequence[history_lib.Length],
) -> tuple[history_lib.History, history_lib.Past, chunks.Rows]:
    rows, labels = chunk[:2]
    if times is None and not columns.lags:
        return history, history_lib.Past(None, np.full(len(labels) + 1, delay), []), rows
    history, past = history_lib.update(history, labels, times, delay, [*columns.lags, *extra])
    lagged = [_as_features(columns, x) for x in past.labels[: len(columns.lags)]]
    if lagged and sparse.issparse(rows):
        rows = sparse.hstack([rows, *map(sparse.csr_array, lagged)], format="csr")
    elif lagged:
        rows = np.hstack([rows, *lagged])
    return history, past._replace(labels=past.labels[len(lagged) :]), rows


def _as_features(columns: columns.Columns, labels: np.ndarray) -> np.ndarray:
    """Numbers as they are, and classes as indicators."""
    if columns.lag_width > 1 and labels.ndim == 1:
        return (labels[:, None] == np.arange(columns.lag_width)).astype(np.float32)
    return labels.reshape(len(labels), columns.lag_width)
