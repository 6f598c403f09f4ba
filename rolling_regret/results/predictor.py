"""A run's final weights, with all that is needed to apply them to raw rows."""

import dataclasses
import decimal
import pathlib
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from scipy import sparse

from rolling_regret import chunks, errors, serialise
from rolling_regret.results import codec, files
from rolling_regret.streams.features import columns as columns_lib
from rolling_regret.streams.features import scaling

Link = Literal["exp", "unknown"]  # What makes a prediction of a score, if it is not one itself.


@dataclasses.dataclass(frozen=True)
class _About:
    """What a model's file holds beside its arrays."""

    columns: codec.Json
    scale: str
    intercept: bool
    classes: list[str] | None
    rho: float | None
    link: Link | None = None


@dataclasses.dataclass(frozen=True)
class Predictor:
    """`weights` has the one entry "w", or a network's "w1" and "w2". A true ReLU has no `rho`."""

    weights: serialise.Arrays
    columns: columns_lib.Columns
    scaler: scaling.Scaler
    classes: list[str] | None
    rho: float | None = None
    link: Link | None = None

    def save(self, path: pathlib.Path) -> None:
        columns = dataclasses.asdict(self.columns)
        scaler = self.scaler
        about = _About(columns, scaler.scale, scaler.intercept, self.classes, self.rho, self.link)
        arrays = serialise.to_arrays({"weights": self.weights, "scaling": self.scaler.statistics})
        files.write_arrays(path, codec.to_json(about), arrays)

    @classmethod
    def load(cls, path: pathlib.Path) -> "Predictor":
        content, arrays = files.read_arrays(path)
        about = files.parsed(_About, content, path)
        columns = columns_lib.Columns(**about.columns)
        width = columns.num_features
        scaler = scaling.Scaler(about.scale, width, about.intercept, arrays["scaling"])
        stored = serialise.from_arrays(arrays, dict.fromkeys(("w", "w1", "w2")), "weights")
        weights = {name: values for name, values in stored.items() if values is not None}
        return cls(weights, columns, scaler, about.classes, about.rho, about.link)

    def predict(self, rows: Any) -> np.ndarray:
        features = self.columns.encode(*_split(rows, self.columns))
        if self.scaler.scale == "standard":
            features = chunks.dense(features)
        features = self.scaler.apply(features)
        if "w" not in self.weights:
            hidden = features @ self.weights["w2"].T
            return (hidden * self.rho if self.rho else np.maximum(hidden, 0)) @ self.weights["w1"]
        scores = features @ self.weights["w"].T
        if self.classes is not None:
            return _labels(self.classes)[scores.argmax(axis=1)]
        if self.link == "unknown":
            raise errors.InputError(
                "This run's loss has a predict method of its own, and code is never stored. Apply "
                "that method to the scores of the run's params."
            )
        scores = scores[:, 0] if scores.shape[1] == 1 else scores
        return np.exp(scores) if self.link == "exp" else scores


def _labels(classes: list[str]) -> np.ndarray:
    """As numbers or truth values, if that is what they were."""
    if [name.lower() for name in classes] == ["false", "true"]:
        return np.array([False, True])
    try:
        numbers = np.array(classes, float)
        if [columns_lib.number_label(number) for number in numbers] == classes:
            return numbers.astype(np.int64) if (numbers == numbers.round()).all() else numbers
    except (ValueError, OverflowError):
        pass
    return np.array(classes)


def _split(rows: Any, layout: columns_lib.Columns) -> tuple[Any, dict[str, columns_lib.Words]]:
    """The rows' numbers and words."""
    named = _by_name(rows)
    if named is None:
        table: Any = sparse.csr_array(rows) if sparse.issparse(rows) else np.atleast_2d(rows)
        width = len(layout.order) if layout.order else layout.width
        if sparse.issparse(table) and table.shape[1] < width and not layout.order:
            table = sparse.csr_array(
                (table.data, table.indices, table.indptr), (table.shape[0], width)
            )
        if table.shape[1:] != (width,):
            expected = f" ({errors.listing(layout.order)})" if layout.order else ""
            raise errors.InputError(
                f"Each row needs {width:,} values{expected}, but the rows have shape {table.shape}."
            )
        if not layout.categories:
            return table.astype(float) if sparse.issparse(table) else _numbers(table), {}
        named = dict(zip(layout.order or (), chunks.dense(table).T, strict=True))
    if layout.order is None:
        raise errors.InputError("This model's columns have no names. Pass an array of rows.")
    folded = {str(name).strip().casefold(): values for name, values in named.items()}
    found = {name: named.get(name, folded.get(name.casefold())) for name in layout.order}
    if absent := [repr(name) for name, values in found.items() if values is None]:
        raise errors.InputError(f"The rows lack the columns {errors.listing(absent)}.")
    cells = {name: np.atleast_1d(np.asarray(values)) for name, values in found.items()}
    if len({values.shape for values in cells.values()}) > 1:
        raise errors.InputError("The columns must all have the same length.")
    empty = np.zeros((len(cells[layout.order[0]]), 0))
    numbers = np.column_stack([empty, *(_numbers(cells[name]) for name in layout.names or ())])
    return numbers, {x: _words(x, cells[x], known) for x, known in layout.categories.items()}


def _by_name(rows: Any) -> Mapping[str, Any] | None:
    if isinstance(rows, Mapping):
        return None if sparse.issparse(rows) else rows
    if names := list(getattr(rows, "column_names", getattr(rows, "columns", ()))):
        return {str(name): rows[name] for name in names}
    if hasattr(rows, "to_dict") and all(isinstance(name, str) for name in rows.to_dict()):
        return rows.to_dict()  # One row of a data frame.
    if isinstance(rows, list) and rows and isinstance(rows[0], Mapping):
        return {name: [row.get(name) for row in rows] for name in {x for row in rows for x in row}}
    return None


def _is_missing(cells: np.ndarray) -> np.ndarray:
    text = np.strings.lower(np.strings.strip(cells.astype(str)))
    return np.isin(text, [*columns_lib.MISSING_WORDS, "<na>"]) | np.equal(cells, None)  # type: ignore


def _numbers(cells: np.ndarray) -> np.ndarray:
    try:
        if cells.dtype.kind in "OUS":
            cells = np.where(_is_missing(cells), np.nan, cells.astype(object))
        values = cells.astype(float)
    except ValueError as error:
        raise errors.InputError(f"A numeric column has a word: {error}.") from error
    if np.isinf(values).any():
        raise errors.InputError("A numeric column is infinite (inf).")
    return values


def _words(column: str, cells: np.ndarray, known: list[str]) -> columns_lib.Words:
    """The cells, spelt as the known categories are: a data frame makes 1.0 of 1, 01 or True."""
    values, codes = np.unique(np.strings.strip(cells.astype(str)), return_inverse=True)
    codes = np.where(_is_missing(cells) & ~np.isin(values, known)[codes], -1, codes)
    spelling = {_meaning(name): name for name in known} | {name: name for name in known}
    names = [spelling.get(x, spelling.get(_meaning(x), x)) for x in values.tolist()]
    if new := sorted({names[code] for code in np.unique(codes[codes >= 0])} - set(known)):
        message = f"{column!r} has new categories, taken as none: {errors.listing(map(repr, new))}."
        warnings.warn(message, stacklevel=2)
    return columns_lib.Words(codes, names)


def _meaning(word: str) -> str | decimal.Decimal:
    try:
        number = decimal.Decimal({"false": "0", "true": "1"}.get(word.lower(), word))
    except decimal.InvalidOperation:
        return word
    return number if number.is_finite() else word
