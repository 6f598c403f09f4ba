"""An ordinary row's features in plain Python, which for one row is far quicker than arrays are."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rolling_regret.streams.features import columns as columns_lib
from rolling_regret.streams.features import hashing

# `(columns, values)`, where dense values need no columns.
Encoded = tuple[np.ndarray | None, np.ndarray]
Encoder = Callable[[Any], Encoded | None]

_LARGEST_SQUARE = 1e70  # Of a row whose values all fit in float32.


def encoder(layout: columns_lib.Columns, dense: bool) -> Encoder:
    """It gives None for a row that needs `rows.encoded`: one with anything missing or unusual."""
    derived = layout.derived
    if layout.lags or (derived and (derived.calendar or derived.cross)):
        return lambda row: None
    names, width = layout.names or [], layout.width
    # With the first name again, there is a tuple even for a single name.
    numbers = operator.itemgetter(*names, names[0]) if names else lambda row: ()
    size, plain, places, end = layout.num_features, not layout.blocks, {}, width
    for name, known in layout.categories.items():
        places[name], end = (
            {word: end + place for place, word in enumerate(known)},
            end + len(known),
        )
    hashed = [(x, hashing.seed_of(x), x in derived.text) for x in layout.hashed] if derived else []

    def indicators(row: Mapping[str, Any]) -> list[int]:
        found = [known[row[name]] for name, known in places.items()]
        for name, seed, is_text in hashed:
            assert derived
            if type(cell := row[name]) not in (str, int):
                raise TypeError
            if (word := str(cell).strip()).lower() in columns_lib.MISSING_IN_PYTHON:
                continue
            words = hashing.tokens_of_one(word) if is_text else (word,)
            found += [
                end + hashing.place(hashing.of_word(x, seed), derived.hash_bits) for x in words
            ]
        return found

    def encode(row: Any) -> Encoded | None:
        try:
            if layout.order is None:
                values, ones = np.asarray(row, np.float64), []
            else:
                values, ones = np.fromiter(numbers(row), np.float64, width), indicators(row)
        except (LookupError, TypeError, ValueError, OverflowError):
            return None
        if values.shape != (width,) or (width and not np.vdot(values, values) < _LARGEST_SQUARE):
            return None
        if dense and plain:
            return None, values
        if len(set(ones)) < len(ones):  # Hashes that collide are added up.
            return None
        columns = np.array([*range(width), *ones], np.int64)
        values = np.concatenate([values, np.ones(len(ones))])
        return (None, np.bincount(columns, values, size)) if dense else (columns, values)

    return encode
