"""Named columns to blocks: picks the target, and sorts the rest by what they hold."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rolling_regret import errors
from rolling_regret.streams import blocks
from rolling_regret.streams.formats import cells

_ADVICE = " Correct it or leave it empty, or name the column in data.categorical or data.ignore."


def position(names: Sequence[str], wanted: str, key: str) -> int:
    """A column by its name, in any case or padding, or else by its position."""
    for normal in (str, _folded):
        found = [place for place, name in enumerate(names) if normal(name) == normal(wanted)]
        if len(found) > 1:
            raise errors.InputError(f"{key}: {len(found)} columns are named {wanted!r}.")
        if found:
            return found[0]
    if wanted.removeprefix("-").isdecimal() and -len(names) <= int(wanted) < len(names):
        return int(wanted) % len(names)
    raise errors.InputError(
        f"{key}: there is no column {wanted!r}.{errors.suggestion(wanted, names)} "
        f"The columns are {errors.listing(map(repr, names), 20)}."
    )


def roles(names: Sequence[str], options: blocks.Options) -> tuple[int, list[int]]:
    """The positions of the target, and of the features that the user has not left out."""
    ignored = {position(names, name, "data.ignore") for name in options.ignore}
    kept = [place for place in range(len(names)) if place not in ignored]
    if options.target is not None:
        target = position(names, options.target, "data.target")
    elif kept:
        target = kept[-1]
    else:
        raise errors.InputError("data.ignore leaves no column.")
    return target, [place for place in kept if place != target]


class Table:
    """The plan for a stream's columns, made from its first rows and kept for all its files."""

    def __init__(
        self, names: Sequence[str], first: Sequence[Any], options: blocks.Options, notes: list[str]
    ) -> None:
        self._names = list(names)
        self._target, features = roles(names, options)
        forced = {position(names, name, "data.categorical") for name in options.categorical}
        kinds = {i: "word" if i in forced else _kind(first[i]) for i in (*features, self._target)}
        if features and names[features[0]] in ("", "Unnamed: 0") and features[0] == 0:
            kinds[0] = "row index"
        if kinds[self._target] not in ("number", "word"):
            raise errors.InputError(
                f"The label column {names[self._target]!r} holds a {kinds[self._target]}. "
                "Choose another with data.target."
            )
        self._target_is_word = kinds[self._target] == "word"
        self._numbers = [i for i in features if kinds[i] == "number"]
        self._words = [i for i in features if kinds[i] == "word"]
        self._dates = [i for i in features if kinds[i] == "date"]
        used = sorted(self._numbers + self._words)
        notes = notes + [
            f"Left out {names[i]!r}: a {kinds[i]}." for i in sorted({*features} - {*used})
        ]
        self._unique = _made_unique(names)
        numeric, order = ([self._unique[i] for i in part] for part in (self._numbers, used))
        self._schema = blocks.Schema(names[self._target], numeric, order, notes=notes)

    def aligned(self, names: Sequence[str], file: str) -> list[int]:
        """Where a later file has each of the first file's columns."""
        ours, theirs = (_made_unique([_folded(x) for x in part]) for part in (self._names, names))
        if odd := sorted(set(ours) ^ set(theirs)):
            raise errors.InputError(
                f"{file} does not have the first file's columns: only one of them has "
                f"{errors.listing(map(repr, odd))}."
            )
        places = {name: place for place, name in enumerate(theirs)}
        return [places[name] for name in ours]

    def block(
        self,
        arrays: Sequence[Any],
        place: Callable[[int], str],
        respell: Callable[[Any, Callable[[int], str]], Any] = lambda text, place: text,
    ) -> blocks.ParsedRows:
        """The rows of these columns. `respell` gives numbers in text their standard form."""
        count = len(arrays[0])
        for dates in (arrays[i] for i in self._dates if _is_text(arrays[i])):
            cells.refuse_totals(_as_text(dates), place)
        numeric = self._numbers + ([] if self._target_is_word else [self._target])
        values = np.empty((count, len(numeric)))
        textual = [k for k, i in enumerate(numeric) if _is_text(arrays[i])]

        def where(slots: Sequence[int]) -> Callable[[int], str]:
            return lambda at: (
                f"{place(at % count)}, column {self._names[numeric[slots[at // count]]]!r}"
            )

        if textual and count:
            # One conversion for all columns, so that a wide table costs no more than a long one.
            text = pa.concat_arrays([_as_text(arrays[numeric[k]]) for k in textual])
            parsed = cells.numbers(respell(text, where(textual)), where(textual), _ADVICE)
            values[:, textual] = parsed.reshape(-1, count).T
        for k in sorted(set(range(len(numeric))) - set(textual)):
            column = arrays[numeric[k]].cast(pa.float64(), safe=False)
            values[:, k] = cells.finite(column.to_numpy(zero_copy_only=False), where([k]))
        words = {self._unique[i]: cells.words(_as_text(arrays[i])) for i in self._words}
        labels = (
            cells.words(_as_text(arrays[self._target])) if self._target_is_word else values[:, -1]
        )
        return blocks.ParsedRows(
            self._schema, values[:, : len(self._numbers)], labels, words, place
        )


def _kind(array: Any) -> str:
    if _is_text(array):
        return cells.kind(_as_text(array))
    if pa.types.is_temporal(array.type):
        return "date"
    nested = pa.types.is_nested(array.type) or "binary" in str(array.type)
    return f"column of {array.type}" if nested else "number"


def _is_text(array: Any) -> bool:
    kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _as_text(array: Any) -> Any:
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    return array if array.type == pa.string() else array.cast(pa.string())


def _folded(name: str) -> str:
    return name.strip().casefold()


def _made_unique(names: Sequence[str]) -> list[str]:
    seen: dict[str, int] = {}
    result = []
    for name in names:
        seen[name] = seen.get(name, -1) + 1
        result.append(f"{name}.{seen[name]}" if seen[name] else name)
    return result
