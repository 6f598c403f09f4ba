"""A run's final weights, with all that is needed to apply them to raw rows."""

import dataclasses
import functools
import pathlib
from typing import Any, Literal

import numpy as np

from rolling_regret._core import chunks, errors
from rolling_regret.models import base as models
from rolling_regret.results import codec, files
from rolling_regret.streams.features import columns as columns_lib
from rolling_regret.streams.features import history as history_lib
from rolling_regret.streams.features import preparation, scaling
from rolling_regret.streams.features import rows as rows_lib

# What makes a prediction of a score, if it is not one itself.
Link = Literal["exp", "unknown", "no scores"]


@dataclasses.dataclass(frozen=True)
class _About:
    """What a model's file holds beside its arrays."""

    columns: codec.Json
    scale: str
    intercept: bool
    classes: list[str] | None
    rho: float | None
    link: Link | None = None
    delay: Any = 0


@dataclasses.dataclass(frozen=True)
class Predictor:
    """`weights` has the one entry "w", or a network's, or a user's. A true ReLU has no `rho`.

    The `history` and the labels' `delay` matter only if there are lags.
    """

    weights: dict[str, np.ndarray]
    columns: columns_lib.Columns
    scaler: scaling.Scaler
    classes: list[str] | None
    rho: float | None = None
    link: Link | None = None
    history: history_lib.History = dataclasses.field(default_factory=history_lib.History)
    delay: history_lib.Length = 0

    def save(self, path: pathlib.Path) -> None:
        scaler, how = self.scaler, (self.classes, self.rho, self.link, self.delay)
        about = _About(self.columns.to_json(), scaler.scale, scaler.intercept, *how)
        arrays = {"weights": self.weights, "scaling": scaler.statistics, "history": self.history}
        from rolling_regret._core import serialise  # Drawing a report needs no JAX.

        files.write_arrays(path, codec.to_json(about), serialise.to_arrays(arrays))

    @classmethod
    def load(cls, path: pathlib.Path) -> "Predictor":
        content, arrays = files.read_arrays(path)
        about = files.parsed(_About, content, path)
        columns = columns_lib.Columns.from_json(about.columns)
        width = columns.num_features
        scaler = scaling.Scaler(about.scale, width, about.intercept, arrays["scaling"])
        weights = {
            x.removeprefix("weights/"): arrays[x] for x in arrays if x.startswith("weights/")
        }
        from rolling_regret._core import serialise

        history = serialise.from_arrays(arrays, history_lib.History(), "history")
        how = about.classes, about.rho, about.link, history, about.delay
        return cls(weights, columns, scaler, *how)

    @property
    def params(self) -> Any:
        """A user's pytree comes back as nested dicts, by the names along its leaves' paths."""
        if self.link != "no scores":
            return self.weights.get("w", self.weights)
        tree: dict[str, Any] = {}
        for name, values in self.weights.items():
            *folders, leaf = name.split("/")
            functools.reduce(lambda node, x: node.setdefault(x, {}), folders, tree)[leaf] = values
        return tree.get("", tree)

    def scores(self, rows: Any) -> np.ndarray:
        """`(n, classes or outputs)`, from raw rows that follow those that were learnt."""
        if self.link == "no scores":
            raise errors.InputError(
                "This run's model is a config file's own, and code is never stored. Apply that "
                "model to the run's params."
            )
        timed = bool(self.columns.lags) and self.history.clock is not None
        features, times = rows_lib.encoded(rows, self.columns, timed=timed)
        if self.columns.lags and features.shape[0]:
            features, _ = preparation.unlabelled(
                self.columns, self.history, features, times, self.delay
            )
        if not features.shape[0]:
            features = np.zeros((0, self.columns.num_features))
        if self.scaler.scale == "standard":
            features = chunks.dense(features)
        return models.exported_scores(self.weights, self.rho, self.scaler.apply(features))

    def predict(self, rows: Any) -> np.ndarray:
        return predictions(self.scores(rows), self.classes, self.link)


def predictions(scores: np.ndarray, classes: list[str] | None, link: Link | None) -> np.ndarray:
    """The class or the number that each row of scores stands for."""
    if classes is not None:
        return rows_lib.class_labels(classes)[scores.argmax(axis=1)]
    if link == "unknown":
        raise errors.InputError(
            "This run's loss has a predict method of its own, and code is never stored. Apply "
            "that method to the run's scores."
        )
    scores = scores[:, 0] if scores.shape[1] == 1 else scores
    return np.exp(scores) if link == "exp" else scores
