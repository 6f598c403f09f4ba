"""JSON Lines: an object on each line, whose keys are the columns."""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rolling_regret._core import errors
from rolling_regret.data.formats import text
from rolling_regret.data.readers import blocks, inputs, parser, roles


def batches(files: Sequence[inputs.Input], options: blocks.ReadOptions) -> Iterator[parser.Batch]:
    """The first rows settle the columns.

    A later row may lack some, and its other keys are left out.
    """
    names: list[str] = []
    for file in files:
        for piece in text.pieces(file, options):
            lines = [(number, x) for number, x in enumerate(piece.data.split(b"\n")) if x.strip()]
            rows = [_row(line, piece.place(number)) for number, line in lines]
            names = names or list(dict.fromkeys(name for row in rows for name in row))
            if rows:
                columns = [_column([row.get(name) for row in rows]) for name in names]
                place = functools.partial(_place, piece, np.array([number for number, _ in lines]))
                declared = roles.Declarations(has_nulls=True)
                yield parser.Batch(file.name, len(rows), names, columns, place, declared)


def _row(line: bytes, place: str) -> dict[str, Any]:
    """Numbers stay text, as in a CSV file, so that no identifier loses a digit."""
    try:
        return _flat(json.loads(line, parse_float=str, parse_int=str, parse_constant=_constant))
    except (ValueError, AttributeError, RecursionError) as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else "It is no object"
        raise errors.InputError(f"{place} is not one whole JSON object: {cause}.") from None


def _constant(name: str) -> str | None:
    return None if name == "NaN" else name


def _flat(row: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """An inner object's keys become columns such as `user.age`."""
    flat: dict[str, Any] = {}
    for name, value in row.items():
        flat |= (
            _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
        )
    return flat


def _column(values: list[Any]) -> Any:
    if any(isinstance(value, list) for value in values):
        return pa.nulls(len(values), pa.list_(pa.string()))
    return pa.array([json.dumps(x) if isinstance(x, bool) else x for x in values], pa.string())


def _place(piece: text.Piece, lines: np.ndarray, row: int) -> str:
    return piece.place(int(lines[row]))
