"""What a `Live` remembers of the predictions that were given an id, until their labels come."""

import collections
import json
from typing import NamedTuple

import numpy as np

from rolling_regret._core import chunks, errors, serialise
from rolling_regret.pipeline import history, target
from rolling_regret.pipeline.pipeline import Pending

MAX_PENDING = 100_000
DROPPED = "predictions forgotten before their labels came"


class Prediction(NamedTuple):
    """A row that waits for its label, with the interval that it was given, if the run has any."""

    pending: Pending
    middle: float = 0.0
    half_width: float = 0.0


class PredictionsById:
    """The latest predictions by their ids. Past the limit, the oldest is forgotten.

    Attributes:
        dropped: How many have been forgotten.
    """

    def __init__(self, width: int) -> None:
        self._width = width
        self._predictions = collections.OrderedDict[str | int, Prediction]()
        self.dropped = 0

    def check_new(self, key: object) -> None:
        """Refuses an id that is of the wrong type, or in use."""
        if not isinstance(key, str | int | np.integer):
            raise errors.InputError(f"An id is a text or a whole number, not {key!r}.")
        if key in self._predictions:
            raise errors.InputError(f"The id {key!r} is still waiting for its label.")

    def add(self, key: str | int, prediction: Prediction) -> Prediction | None:
        """Remembers a prediction, and returns the one that had to make room, if any."""
        self._predictions[key if isinstance(key, str) else int(key)] = prediction
        if len(self._predictions) <= MAX_PENDING:
            return None
        self.dropped += 1
        _, oldest = self._predictions.popitem(last=False)
        return oldest

    def __getitem__(self, key: str | int) -> Prediction:
        if key not in self._predictions:
            raise errors.InputError(
                f"No prediction waits under the id {key!r}: it has its label, was never made, or "
                f"is older than the last {MAX_PENDING:,}."
            )
        return self._predictions[key]

    def __delitem__(self, key: str | int) -> None:
        del self._predictions[key]

    def to_arrays(self) -> serialise.Arrays:
        """Gives the predictions as named columns."""
        arrays = {"dropped": np.array(self.dropped)}
        if not self._predictions:
            return arrays
        predictions = self._predictions.values()
        rows = [each.pending for each in predictions]
        columns = {
            "ids": np.frombuffer(json.dumps(list(self._predictions)).encode(), np.uint8),
            "features": chunks.stack_rows([row.features for row in rows], self._width),
            "offset": np.array([row.units.offset for row in rows], float),
            "scale": np.array([row.units.scale for row in rows], float),
            "limit": np.array([row.units.limit for row in rows], float),
            "series": np.array([row.key.series for row in rows], float),
            "number_in_series": np.array([row.key.number for row in rows], float),
            "number": np.array([row.number for row in rows]),
            "middle": np.array([each.middle for each in predictions], float),
            "half_width": np.array([each.half_width for each in predictions], float),
        }
        return arrays | serialise.to_arrays(columns)

    def restore(self, arrays: serialise.Arrays) -> None:
        """Takes the predictions of `to_arrays`."""
        self.dropped = int(arrays.get("dropped", 0))
        if "ids" not in arrays:
            return
        features = chunks.from_arrays("features", arrays)
        for row, key in enumerate(json.loads(arrays["ids"].tobytes())):
            number = arrays["number"].item(row)
            pending = Pending(
                features=chunks.row_of(features, row),
                units=target.Units(
                    arrays["offset"].item(row),
                    arrays["scale"].item(row),
                    limit=arrays["limit"].item(row),
                ),
                key=history.RowKey(
                    arrays["series"].item(row), arrays["number_in_series"].item(row)
                ),
                number=number,
                arrived=number,
            )
            interval = arrays["middle"].item(row), arrays["half_width"].item(row)
            self._predictions[key] = Prediction(pending, *interval)
