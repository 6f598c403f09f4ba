"""Turns rows from Python into what a `Pipeline` takes: a batch, or one event."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.data import encode
from rolling_regret.data.batch import Batch
from rolling_regret.pipeline import one_row
from rolling_regret.pipeline.spec import RunSpec
from rolling_regret.pipeline.state import Learner, PipelineState


class EncodedRows(NamedTuple):
    """Rows without labels, and how many of their cells had a category that the schema lacks."""

    batch: Batch
    unknown: int


class RowEncoder:
    """Encodes rows for one run. It asks for their time only where that matters."""

    def __init__(self, spec: RunSpec) -> None:
        from rolling_regret.data.readers import rows  # Only now is Arrow loaded.

        self._maker = spec.pipeline.features
        self._schema = schema = spec.schema
        uses_calendar = bool(schema.calendar) or any(
            factor.startswith("@") for factors in schema.cross for factor in factors
        )
        lags_need_time = any(isinstance(lag, str) or schema.series for lag in schema.lags)
        features_need_time = bool(schema.time) and (uses_calendar or lags_need_time)
        is_delayed_by_clock = isinstance(self._maker.delay, str)
        labels_need_time = bool(schema.time) and (bool(schema.series) or is_delayed_by_clock)
        missing = spec.config.data.missing
        self.reader = rows.RowReader(schema, missing, features_need_time or labels_need_time)
        self._untimed_reader = rows.RowReader(schema, missing, features_need_time)
        self._latest: tuple[Mapping[object, object], object, one_row.Event] | None = None

    def encode_batch(self, rows: object, *, joins_stream: bool) -> EncodedRows:
        """Encodes rows. Those that are only predicted may lack a time that no feature uses."""
        reader = self.reader
        if not (joins_stream or reader.has_times(rows)):
            reader = self._untimed_reader
        cells = reader.batch(rows)
        features, unknown = self._maker.encoder.batch(cells)
        if self._maker.is_dense:
            features = chunks.dense(features)
        else:
            features = sparse.csr_array(features)
        count = features.shape[0]
        batch = Batch(features, self._maker.unknown_labels(count))
        if cells.time is not None:
            self._check_zone(cells.offset)
            offsets = np.broadcast_to(cells.offset, count)
            batch = batch._replace(time=cells.time - offsets, utc_offset=offsets)
        if self._schema.series:
            names = self._schema.series
            series = encode.identify_series(cells.words, names, self._schema.exact_series)
            batch = batch._replace(series=series)
        return EncodedRows(batch, unknown)

    def encode_event(self, state: PipelineState[Learner], row: object) -> one_row.Event | None:
        """Encodes one row for this state, or returns None if it must go as a batch.

        The latest event is kept, since a row is often learnt just after it is predicted.
        """
        if self._latest and type(row) is dict:
            latest_row, latest_state, event = self._latest
            try:
                if state is latest_state and row == latest_row:
                    return event
            except (ValueError, TypeError):  # Arrays, and pandas' gaps, do not compare.
                pass
        cells = self.reader.row(row)
        if cells is None:
            return None
        prepared = one_row.prepare_event(self._maker, state, cells)
        if prepared and type(row) is dict:
            self._latest = row.copy(), state, prepared
        return prepared

    def _check_zone(self, offsets: np.ndarray) -> None:
        if not self._schema.is_own_zone(*np.unique(offsets).tolist()):
            raise errors.InputError(
                "These times are not in the zone that was learnt, "
                f"UTC{self._schema.offsets[0] / 3600:+g}, "
                "whose hours and days the model follows. Convert them to it, with their offsets."
            )
