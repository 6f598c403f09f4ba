"""What each column is for: by what the user says, what the file declares, or its look."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from rolling_regret._core import errors
from rolling_regret.data.readers import blocks, cells, times

_UNNAMED = re.compile(r"(Unnamed: \d+)?")


@dataclasses.dataclass(frozen=True)
class Declarations:
    """What a file says of its columns, beside their Arrow types.

    Attributes:
        aside: The last columns, if they are not the table's own, and what each is.
        categories: The columns that hold categories.
        has_nulls: A missing value is a null, so that no word is taken for one.
        typed: Numbers have a type of their own, so those in text are worth a note.
        exact_words: A space at a word's end is part of it.
        kinds: Whether each column holds a "number", a "word" or a "date", if the file says.
        notes: What its reader has to say.
    """

    aside: Mapping[str, str] = dataclasses.field(default_factory=dict)
    categories: Collection[str] = ()
    has_nulls: bool = False
    typed: bool = False
    exact_words: bool = False
    kinds: Sequence[str] = ()
    notes: Sequence[str] = ()


class Layout(NamedTuple):
    """Where the parser finds each thing, by the columns' positions.

    Attributes:
        names: All the columns', made unique.
        word_label: The label, if it is a word; or else `labels` are numbers.
        dates: The columns of dates that are left out.
        empty: The columns that are taken for numbers only because they begin empty.
    """

    names: Sequence[str]
    numbers: Sequence[int]
    words: Sequence[int]
    time: Sequence[int]
    missing_words: Sequence[str]
    labels: Sequence[int] = ()
    word_label: int | None = None
    weight: Sequence[int] = ()
    logged: Sequence[int] = ()
    dates: Sequence[int] = ()
    empty: Sequence[int] = ()
    label_time: Sequence[int] = ()


def infer_layout(
    names: Sequence[str], first: Sequence[Any], declared: Declarations, options: blocks.ReadOptions
) -> tuple[Layout, blocks.Header]:
    """From the `first` rows' columns, for all of a stream's files."""
    roles = _roles(names, options, declared.aside)
    labels, features, asked = roles.targets, roles.features, roles.asked
    target = labels[0] if len(labels) == 1 else None  # Only a single one may be classes.
    quantities = {"data.weight": roles.weight, "data.logged": roles.logged}
    quantities["data.target with commas"] = labels if labels[1:] else []
    numeric = {*itertools.chain(*quantities.values())}

    def kind_of(place: int) -> str:
        may_be_class = place not in numeric and not (place == target and options.classify is False)
        if declared.kinds:
            return declared.kinds[place]
        missing = options.missing_words(label=place == target)
        is_category = may_be_class and names[place] in declared.categories
        return kind(first[place], missing, declared.has_nulls, is_category)

    kinds = {place: kind_of(place) for place in (*features, *labels, *numeric)}
    kinds |= dict(options.late_kinds)
    features = [i for i in features if not (i in roles.time and kinds[i] == "date")]
    dates = [i for i in features if kinds[i] == "date" and i not in asked]
    kinds |= {i: declared.aside[names[i]] for i in features if names[i] in declared.aside}
    unnamed = itertools.takewhile(lambda i: _UNNAMED.fullmatch(names[i]), range(len(names)))
    kinds |= {i: "row index" for i in unnamed if i in features}
    kinds |= {i: "word" for i in asked if i in kinds}
    empty = [i for i in kinds if kinds[i] == "empty"]
    kinds |= dict.fromkeys(empty, "number")
    for key, places in quantities.items():
        for place in (i for i in places if kinds[i] != "number"):
            raise errors.InputError(f"{key} needs numbers, which {names[place]!r} is not.")
    if target is not None and kinds[target] not in ("number", "word"):
        raise errors.InputError(
            f"The label column {names[target]!r} holds a {kinds[target]}. Choose another with "
            "data.target."
        )
    numbers, words = ([i for i in features if kinds[i] == x] for x in ("number", "word"))
    numeric_labels, used = [i for i in labels if kinds[i] == "number"], sorted(numbers + words)

    notes = [*declared.notes, *(x for i in dates for x in times.order_notes(names[i], first[i]))]
    notes += [
        f"{names[i]!r} holds numbers as text. If they are codes, name it in data.categorical."
        for i in (numbers + numeric_labels if declared.typed else ())
        if cells.is_text(first[i]) and i not in empty
    ]
    notes += [_left_out_note(names[i], kinds[i]) for i in sorted({*features} - {*used})]
    notes += [f"Each row is weighted by {names[i]!r}." for i in roles.weight]
    unique, missing = _made_unique(names), options.missing_words(has_nulls=declared.has_nulls)

    def named(places: Sequence[int]) -> list[str]:
        return [unique[i] for i in places]

    header = blocks.Header(
        target=", ".join(names[i] for i in labels) or "label",
        names=named(numbers),
        order=named(used),
        notes=notes,
        asked=named([i for i in words if i in asked]),
        declared=named([i for i in words if names[i] in declared.categories]),
        quantity=bool(declared.kinds and numeric_labels),
        has_nulls=declared.has_nulls,
        outputs=named(labels) if labels[1:] else [],
        time=named(roles.time),
        logged=named(roles.logged),
        series=named(roles.series),
        id=named(roles.id),
        label_time=named(roles.label_time),
        hashed=named(roles.hashed),
        text=named(roles.text),
    )
    word_label = None if numeric_labels else target
    rest = numeric_labels, word_label, roles.weight, roles.logged, dates, empty, roles.label_time
    return Layout(
        unique, numbers, words + roles.id * bool(options.labels), roles.time, missing, *rest
    ), header


def kind(array: Any, missing: Sequence[str], has_nulls: bool, is_category: bool = False) -> str:
    """ "number", "word", "date" or "empty"; or words for a kind that cannot be used."""
    held = cells.held_type(array)
    if pa.types.is_temporal(held):
        return "date"
    if isinstance(held, pa.BaseExtensionType) or pa.types.is_nested(held) or "binary" in str(held):
        return f"column of {held}"
    if is_category:
        return "word"
    if not cells.is_text(array):
        return "empty" if pa.types.is_null(held) else "number"
    found = cells.kind(text := cells.as_text(array), missing)
    return "word" if found == "empty" and has_nulls and text.null_count < len(text) else found


def aligned(first: Sequence[str], names: Sequence[str], file: str) -> list[int]:
    """Where a later file has each of the first file's columns."""
    ours, theirs = (_made_unique([folded(x) for x in part]) for part in (first, names))
    if odd := sorted(set(ours) ^ set(theirs)):
        raise errors.InputError(
            f"{file} does not have the first file's columns: only one of them has "
            f"{errors.listing(map(repr, odd))}."
        )
    places = {name: place for place, name in enumerate(theirs)}
    return [places[name] for name in ours]


def position(names: Sequence[str], wanted: str, key: str) -> int:
    """A column by its name, in any case or padding, or else by its position."""
    for normal in (str, folded):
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


class _Roles(NamedTuple):
    """Columns by position. `asked` are words, whatever they look like. `weight` has 0 or 1."""

    targets: list[int]
    weight: list[int]
    features: list[int]
    asked: set[int]
    time: list[int]
    logged: list[int]
    hashed: list[int]
    text: list[int]
    series: list[int]
    id: list[int]
    label_time: list[int]


def _roles(names: Sequence[str], options: blocks.ReadOptions, aside: Collection[str]) -> _Roles:
    """What each column is for.

    The columns `aside` come last. They have no number, and are no target unless named.
    """

    def find(wanted: str, key: str) -> int:
        named = folded(wanted) in map(folded, aside)
        return position(names if named else names[: len(names) - len(aside)], wanted, key)

    ignored = {find(name, "data.ignore") for name in options.ignore}
    weight = [] if options.weight is None else [find(options.weight, "data.weight")]
    time = [find(name, "data.time") for name in options.time]
    logged = [find(name, "data.logged") for name in options.logged]
    hashed = [find(name, "data.hashed") for name in options.hashed]
    text = [find(name, "data.text") for name in options.text]
    series = [find(name, "data.series") for name in options.series]
    key = [] if options.id is None else [find(options.id, "data.id")]
    label_time = []
    # Either file may have it.
    if options.label_time and not (
        options.labels and folded(options.label_time) not in map(folded, names)
    ):
        label_time = [find(options.label_time, "data.label_time")]
    ignored -= {*series}
    taken = weight + time[:1] + logged + key + label_time  # A column of hours is a feature too.
    kept = [place for place in range(len(names)) if place not in {*ignored, *taken}]
    own = [x for x in kept if names[x] not in aside and x not in time + hashed + text + series]
    if not options.has_target:
        targets = []
    elif options.target is not None:
        whole = folded(options.target) in map(folded, names)
        wanted = [options.target] if whole else map(str.strip, options.target.split(","))
        targets = [find(name, "data.target") for name in wanted]
    elif own:
        targets = own[-1:]
    else:
        raise errors.InputError("data.ignore leaves no column.")
    for place in (named := targets + taken + sorted({*hashed, *series}) + text):
        if named.count(place) > 1 or (place in ignored and place in hashed + text):
            uses = {"target": targets, "weight": weight, "time": time, "logged": logged}
            uses |= {"hashed": hashed, "text": text, "ignore": list(ignored)}
            uses |= {"series": series, "id": key, "label_time": label_time}
            keys = [f"data.{key}" for key, places in uses.items() if place in places]
            raise errors.InputError(f"{' and '.join(keys)} name {names[place]!r} twice.")
    asked = {find(name, "data.categorical") for name in options.categorical}
    features = [place for place in kept if place not in targets]
    asked |= {*hashed, *text, *series}
    return _Roles(
        targets, weight, features, asked, time, logged, hashed, text, series, key, label_time
    )


def _left_out_note(name: str, kind: str) -> str:
    use = " To use it, name it in data.time." if kind == "date" else ""
    return f"Left out {name!r}: a {kind}.{use}"


def folded(name: str) -> str:
    return name.strip().casefold()


def _made_unique(names: Sequence[str]) -> list[str]:
    seen: dict[str, int] = {}
    result = []
    for name in names:
        seen[name] = seen.get(name, -1) + 1
        result.append(f"{name}.{seen[name]}" if seen[name] else name)
    return result
