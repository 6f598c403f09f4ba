"""JSON Lines: an object on each line, whose keys are the columns."""

import json
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from rolling_regret._core import errors
from rolling_regret.data.formats import text
from rolling_regret.data.readers import inputs, parsed_rows, parser, roles


def read_rows(
    files: Sequence[inputs.Input], options: parsed_rows.ReadOptions
) -> Iterator[parser.RawRows]:
    """Yields the rows of JSON Lines files as text.

    The first rows settle the columns. A later row may lack some, and its other keys are left out.
    """
    names: list[str] = []
    for file in files:
        for piece in text.read_pieces(file, options):
            lines = [(number, x) for number, x in enumerate(piece.data.split(b"\n")) if x.strip()]
            rows = [_parse_row(line, piece.place(number)) for number, line in lines]
            names = names or list(dict.fromkeys(name for row in rows for name in row))
            if rows:
                columns = [_make_column([row.get(name) for row in rows]) for name in names]
                place = piece.place_among(np.array([number for number, _ in lines]))
                declared = roles.Declarations(has_nulls=True)
                yield parser.RawRows(file.name, len(rows), names, columns, place, declared)


def _parse_row(line: bytes, place: str) -> dict[str, object]:
    """Parses a line. Numbers stay text, as in a CSV file, so no identifier loses a digit."""
    try:
        return _flatten(
            json.loads(line, parse_float=str, parse_int=str, parse_constant=_parse_constant)
        )
    except (ValueError, AttributeError, RecursionError) as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else "It is no object"
        raise errors.InputError(f"{place} is not one whole JSON object: {cause}.") from None


def _parse_constant(name: str) -> str | None:
    return None if name == "NaN" else name


def _flatten(row: dict[str, object], prefix: str = "") -> dict[str, object]:
    """Turns an inner object's keys into columns such as `user.age`."""
    flat: dict[str, object] = {}
    for name, value in row.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def _make_column(values: list[object]) -> pa.Array:
    if any(isinstance(value, list) for value in values):
        return pa.nulls(len(values), pa.list_(pa.string()))
    return pa.array([json.dumps(x) if isinstance(x, bool) else x for x in values], pa.string())
