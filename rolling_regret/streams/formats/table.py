"""Named columns to blocks: picks the target, and sorts the rest by what they hold."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rolling_regret._core import errors
from rolling_regret.streams import blocks, inputs
from rolling_regret.streams.features import columns
from rolling_regret.streams.formats import cells, times

_UNNAMED = re.compile(r"(Unnamed: \d+)?")
_ADVICE = (
    " Correct it or leave it empty, or name the column in data.categorical or data.ignore. A word "
    "for no value goes in data.missing, and lines above the data in data.skip_rows."
)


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


class Roles(NamedTuple):
    """Columns by position. `asked` are words, whatever they look like. `weight` has 0 or 1."""

    targets: list[int]
    weight: list[int]
    features: list[int]
    asked: set[int]
    time: list[int]
    logged: list[int]
    hashed: list[int]
    text: list[int]

    def check_numeric(self, names: Sequence[str], is_number: Callable[[int], bool]) -> None:
        """Refuses a weight, a logged prediction, or one of several targets, that is no number."""
        several = self.targets if self.targets[1:] else []
        keys = ("data.weight", "data.logged", "data.target with commas")
        for key, places in zip(keys, (self.weight, self.logged, several), strict=True):
            for place in itertools.filterfalse(is_number, places):
                raise errors.InputError(f"{key} needs numbers, which {names[place]!r} is not.")

    def schema(self, names: Sequence[str], notes: list[str], /, **fields: Any) -> blocks.Schema:
        """With the labels' names, and a note on the weights."""
        targets = [names[i] for i in self.targets]
        notes = notes + [f"Each row is weighted by {names[i]!r}." for i in self.weight]
        outputs = targets if targets[1:] else []
        unique = _made_unique(names)
        for role in ("time", "logged", "hashed", "text"):
            fields[role] = [unique[i] for i in getattr(self, role)]
        return blocks.Schema(", ".join(targets) or "label", notes=notes, outputs=outputs, **fields)


def roles(names: Sequence[str], options: blocks.Options, aside: Collection[str] = ()) -> Roles:
    """What each column is for.

    The columns `aside` come last. They have no number, and are no target unless named.
    """

    def find(wanted: str, key: str) -> int:
        named = _folded(wanted) in map(_folded, aside)
        return position(names if named else names[: len(names) - len(aside)], wanted, key)

    ignored = {find(name, "data.ignore") for name in options.ignore}
    weight = [] if options.weight is None else [find(options.weight, "data.weight")]
    time = [find(name, "data.time") for name in options.time]
    logged = [find(name, "data.logged") for name in options.logged]
    hashed = [find(name, "data.hashed") for name in options.hashed]
    text = [find(name, "data.text") for name in options.text]
    taken = weight + time[:1] + logged  # A column of hours is a feature too.
    kept = [place for place in range(len(names)) if place not in {*ignored, *taken}]
    own = [x for x in kept if names[x] not in aside and x not in time + hashed + text]
    if not options.has_target:
        targets = []
    elif options.target is not None:
        whole = _folded(options.target) in map(_folded, names)
        wanted = [options.target] if whole else map(str.strip, options.target.split(","))
        targets = [find(name, "data.target") for name in wanted]
    elif own:
        targets = own[-1:]
    else:
        raise errors.InputError("data.ignore leaves no column.")
    for place in (named := targets + taken + hashed + text):
        if named.count(place) > 1 or (place in ignored and place in hashed + text):
            uses = {"target": targets, "weight": weight, "time": time, "logged": logged}
            uses |= {"hashed": hashed, "text": text, "ignore": list(ignored)}
            keys = [f"data.{key}" for key, places in uses.items() if place in places]
            raise errors.InputError(f"{' and '.join(keys)} name {names[place]!r} twice.")
    asked = {find(name, "data.categorical") for name in options.categorical}
    features = [place for place in kept if place not in targets]
    return Roles(targets, weight, features, {*asked, *hashed, *text}, time, logged, hashed, text)


def left_out_note(name: str, kind: str) -> str:
    use = " To use it, name it in data.time, and see data.calendar." if kind == "date" else ""
    return f"Left out {name!r}: a {kind}.{use}"


def partition_columns(
    file: inputs.Input, names: Sequence[str], count: int, options: blocks.Options
) -> dict[str, Any]:
    """The columns that a file's folders add to its own `names`, for `count` rows."""
    added = () if options.legacy else (x for x in file.partition if x not in names)
    return {name: pa.repeat(pa.scalar(file.partition[name], pa.string()), count) for name in added}


def set_aside(file: inputs.Input, partition: Collection[str]) -> dict[str, str]:
    """A glob names files, so their folders add no feature or target unasked."""
    why = "part of the folders' names. To use it, give the folder in place of a glob"
    return {} if file.in_folder else dict.fromkeys(partition, why)


@dataclasses.dataclass(frozen=True)
class Declarations:
    """What a file says of its columns, beside their Arrow types.

    Attributes:
        aside: The last columns, if they are not the table's own, and what each is.
        categories: The columns that hold categories.
        has_nulls: A missing value is a null, so that no word is taken for one.
    """

    aside: Mapping[str, str] = dataclasses.field(default_factory=dict)
    categories: Collection[str] = ()
    has_nulls: bool = False


class Table:
    """The plan for a stream's columns, made from its first rows and kept for all its files.

    A column holds what the user says, or else what the file declares, or else what it looks like.
    """

    def __init__(
        self,
        names: Sequence[str],
        first: Sequence[Any],
        options: blocks.Options,
        notes: list[str],
        declared: Declarations,
    ) -> None:
        self._names, self._options, self._declared = list(names), options, declared
        found = roles(names, options, declared.aside)
        labels, self._weight, features, asked, self._time, self._logged, *_ = found
        self._clock = times.Clock(names[self._time[0]]) if self._time else None
        self._target = labels[0] if len(labels) == 1 else -1  # Only a single one may be classes.
        self._quantities = self._weight + self._logged + (labels if labels[1:] else [])
        kinds = {i: self._kind(i, first[i]) for i in (*features, *labels, *self._quantities)}
        kinds |= dict(options.late_kinds)
        features = [i for i in features if not (i in self._time and kinds[i] == "date")]
        self._dates = [i for i in features if kinds[i] == "date" and i not in asked]
        notes = notes + [x for i in self._dates for x in times.order_notes(names[i], first[i])]
        kinds |= {i: declared.aside[names[i]] for i in features if names[i] in declared.aside}
        kinds |= {i: "word" for i in asked if i in kinds}
        unnamed = itertools.takewhile(lambda i: _UNNAMED.fullmatch(names[i]), range(len(names)))
        for place in list(unnamed)[: 1 if options.legacy else None]:
            if place in features and (options.legacy or place not in asked):
                kinds[place] = "row index"
        self._empty = {i for i, kind in kinds.items() if kind == "empty"}
        kinds |= dict.fromkeys(self._empty, "number")
        found.check_numeric(names, lambda place: kinds[place] == "number")
        if labels and kinds[labels[0]] not in ("number", "word"):
            raise errors.InputError(
                f"The label column {names[self._target]!r} holds a {kinds[self._target]}. "
                "Choose another with data.target."
            )
        self._numeric_target = [i for i in labels if kinds[i] == "number"]
        self._numbers = [i for i in features if kinds[i] == "number"]
        self._words = [i for i in features if kinds[i] == "word"]
        used = sorted(self._numbers + self._words)
        left_out = [left_out_note(names[i], kinds[i]) for i in sorted({*features} - {*used})]
        notes += [
            f"{names[i]!r} holds numbers as text. If they are codes, name it in data.categorical."
            for i in self._numbers + self._numeric_target
            if declared.has_nulls and _is_text(first[i]) and i not in self._empty
        ]
        self._unique = unique = _made_unique(names)
        self._schema = found.schema(
            self._names,
            notes + left_out,
            names=[unique[i] for i in self._numbers],
            order=[unique[i] for i in used],
            asked=[unique[i] for i in self._words if i in asked],
            declared=[unique[i] for i in self._words if names[i] in declared.categories],
        )

    def _kind(self, column: int, array: Any) -> str:
        options, is_target = self._options, column == self._target
        held = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
        if pa.types.is_temporal(held):
            return "date"
        if isinstance(held, pa.BaseExtensionType) and not options.legacy:
            return f"column of {held}"
        if pa.types.is_nested(held) or "binary" in str(held):
            return f"column of {array.type}"
        may_be_class = (
            not (is_target and options.classify is False) and column not in self._quantities
        )
        if self._names[column] in self._declared.categories and may_be_class:
            return "word"
        if not _is_text(array):
            return "empty" if pa.types.is_null(held) else "number"
        text = _as_text(array)
        kind = cells.kind(text, options.missing_words(label=is_target), options.legacy)
        written = self._declared.has_nulls and text.null_count < len(text)
        return "word" if kind == "empty" and written else kind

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
        self._check_empty_columns(arrays, place)
        numeric = self._numbers + self._logged + self._weight + self._numeric_target
        values = np.empty((count, len(numeric)))
        textual = [k for k, i in enumerate(numeric) if _is_text(arrays[i])]

        def where(slots: Sequence[int]) -> Callable[[int], str]:
            return lambda at: (
                f"{place(at % count)}, column {self._names[numeric[slots[at // count]]]!r}"
            )

        if textual and count:
            # One conversion for all columns, so that a wide table costs no more than a long one.
            text = pa.concat_arrays([_as_text(arrays[numeric[k]]) for k in textual])
            missing = self._options.missing_words()
            text = cells.cleaned(text, missing) if self._options.missing else text
            parsed = cells.numbers(respell(text, where(textual)), where(textual), missing, _ADVICE)
            values[:, textual] = parsed.reshape(-1, count).T
        for k in sorted(set(range(len(numeric))) - set(textual)):
            column = arrays[numeric[k]].cast(pa.float64(), safe=False)
            values[:, k] = cells.finite(column.to_numpy(zero_copy_only=False), where([k]))
        words = {self._unique[i]: self._as_words(i, arrays[i]) for i in self._words}
        labels: np.ndarray | columns.Words = np.full(count, np.nan)
        if self._numeric_target:
            outputs = len(self._numeric_target)
            labels = values[:, -outputs:] if outputs > 1 else values[:, -1]
        elif self._options.has_target:
            labels = self._as_words(self._target, arrays[self._target])
        width = len(self._numbers)
        numbers, logged, rest = np.split(values, [width, width + len(self._logged)], axis=1)
        weights, asides = rest[:, 0] if self._weight else None, logged
        if self._clock:
            asides = np.column_stack(
                [self._clock.seconds([arrays[i] for i in self._time], place), logged]
            )
            self._schema.time_forms[:] = self._clock.forms
        return blocks.ParsedRows(
            self._schema, numbers, labels, words, place, weights, asides if asides.size else None
        )

    def _as_words(self, column: int, array: Any) -> columns.Words:
        label, has_nulls = column == self._target, self._declared.has_nulls
        missing = self._options.missing_words(label=label, has_nulls=has_nulls)
        return cells.words(_as_text(array), missing)

    def _check_empty_columns(self, arrays: Sequence[Any], place: Callable[[int], str]) -> None:
        for column in sorted(self._empty):
            kind = self._kind(column, arrays[column])
            if kind not in ("empty", "number"):
                raise blocks.LateKindError(
                    f"{self._names[column]!r} begins empty, and holds a {kind} at or after "
                    f"{place(0)}. Name it in data.categorical or data.ignore.",
                    column,
                    kind,
                )
            self._empty -= {column} if kind == "number" else set()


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
