"""What each column is for: by what the user says, what the file declares, or its look.

While it is being decided, a column's kind is a word for people: one of `Kind`, "empty", or a
description of something that cannot be used, such as "row index".
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol, TypeAlias

import pyarrow as pa

from rolling_regret._core import errors
from rolling_regret.data.columns import NUMERIC_FIELDS, ROLE_TABLE, Column, Kind, Role
from rolling_regret.data.readers import cells, parsed_rows, time_parser

EMPTY = "empty"
_UNNAMED = re.compile(r"(Unnamed: \d+)?")

_Positions: TypeAlias = dict[Role, list[int]]


class ArrowColumns(Protocol):
    """A table's Arrow arrays by position. They may be made only when they are asked for."""

    def __getitem__(self, position: int, /) -> pa.Array: ...


@dataclasses.dataclass(frozen=True)
class Declarations:
    """What a file says of its columns, beside their Arrow types.

    Attributes:
        aside: The last columns, if they are not the table's own, and what each is.
        categories: The columns that hold categories.
        has_nulls: A missing value is a null, so that no word is taken for one.
        typed: Numbers have a type of their own, so those in text are worth a note.
        exact_words: A space at a word's end is part of it.
        kinds: What each column holds, if the file says.
        notes: What its reader has to say.
    """

    aside: Mapping[str, str] = dataclasses.field(default_factory=dict)
    categories: Collection[str] = ()
    has_nulls: bool = False
    typed: bool = False
    exact_words: bool = False
    kinds: Sequence[Kind] = ()
    notes: Sequence[str] = ()


class Layout:
    """The columns in use, and where the parser finds each.

    Attributes:
        names: The names of all the table's columns, made unique.
        missing_words: What stands for no value in a column of words.
        columns: Each use of a column, in the order in which they were added.
        unused_dates: The positions of the columns of dates that are left out.
        empty: The positions of the columns that are taken for numbers only as they begin empty.
    """

    def __init__(self, names: Sequence[str], missing_words: Sequence[str]) -> None:
        self.names = names
        self.missing_words = missing_words
        self.columns: list[Column] = []
        self.unused_dates: list[int] = []
        self.empty: list[int] = []
        self._positions: dict[tuple[Role, Kind | None], list[int]] = {}

    def add(self, position: int, role: Role, kind: Kind) -> None:
        """Gives the column at this position a role."""
        self.columns.append(Column(self.names[position], role, kind))
        self._positions.setdefault((role, None), []).append(position)
        self._positions.setdefault((role, kind), []).append(position)

    def find(self, role: Role, kind: Kind | None = None) -> list[int]:
        """Returns the positions of the columns that have this role, and this kind if given."""
        return self._positions.get((role, kind), [])


def infer_layout(
    names: Sequence[str],
    first: ArrowColumns,
    declared: Declarations,
    options: parsed_rows.ReadOptions,
) -> tuple[Layout, parsed_rows.Header]:
    """Decides from the `first` rows what each column is for, in all of a stream's files."""
    positions = _assign_roles(names, options, declared.aside)
    targets = positions[Role.TARGET]
    quantities = {f"data.{ROLE_TABLE[role].key}": positions[role] for role in NUMERIC_FIELDS}
    if len(targets) > 1:  # Only a single label may be a class.
        quantities["data.target with commas"] = targets
    numeric = set(itertools.chain(*quantities.values()))

    def judge(position: int) -> str:
        if declared.kinds:
            return declared.kinds[position]
        is_label = targets == [position]
        is_quantity = position in numeric or (is_label and options.classify is False)
        is_category = names[position] in declared.categories and not is_quantity
        missing = options.missing_words(label=is_label)
        return infer_kind(first[position], missing, declared.has_nulls, is_category)

    kinds = {i: judge(i) for i in (*positions[Role.FEATURE], *targets, *numeric)}
    kinds |= dict(options.late_kinds)
    # A time's second column is a feature too, if it holds hours as numbers.
    times_of_day = [i for i in positions[Role.TIME] if kinds.get(i) == Kind.DATE]
    features = [i for i in positions[Role.FEATURE] if i not in times_of_day]
    asked = {i for role, spec in ROLE_TABLE.items() if spec.is_feature for i in positions[role]}

    layout = Layout(_make_unique(names), options.missing_words(has_nulls=declared.has_nulls))
    layout.unused_dates = [i for i in features if kinds[i] == Kind.DATE and i not in asked]
    kinds |= {i: declared.aside[names[i]] for i in features if names[i] in declared.aside}
    unnamed = itertools.takewhile(lambda i: _UNNAMED.fullmatch(names[i]), range(len(names)))
    kinds |= {i: "row index" for i in unnamed if i in features}
    kinds |= {i: Kind.WORD for i in asked if i in kinds}
    layout.empty = [i for i, kind in kinds.items() if kind == EMPTY]
    kinds |= dict.fromkeys(layout.empty, Kind.NUMBER)
    _check_kinds(names, kinds, quantities, targets)

    left_out = {}
    for position in features:
        if kinds[position] in (Kind.NUMBER, Kind.WORD):
            layout.add(position, Role.FEATURE, Kind(kinds[position]))
        else:
            left_out[position] = kinds[position]
    for role, spec in ROLE_TABLE.items():
        if role != Role.IGNORED:
            for position in positions[role]:
                layout.add(position, role, spec.kind or Kind(kinds[position]))

    words = layout.find(Role.FEATURE, Kind.WORD)
    header = parsed_rows.Header(
        target=", ".join(names[i] for i in targets) or "label",
        columns=tuple(layout.columns),
        declared=tuple(layout.names[i] for i in words if names[i] in declared.categories),
        quantity=bool(declared.kinds and layout.find(Role.TARGET, Kind.NUMBER)),
        has_nulls=declared.has_nulls,
        notes=_write_notes(names, first, declared, layout, left_out),
    )
    return layout, header


def infer_kind(
    array: pa.Array, missing: Sequence[str], has_nulls: bool, is_category: bool = False
) -> str:
    """Tells what a column holds: a `Kind`, `EMPTY`, or words for a kind that cannot be used."""
    held = cells.value_type(array)
    if pa.types.is_temporal(held):
        return Kind.DATE
    if isinstance(held, pa.BaseExtensionType) or pa.types.is_nested(held) or "binary" in str(held):
        return f"column of {held}"
    if is_category:
        return Kind.WORD
    if not cells.is_text(array):
        if pa.types.is_null(held):
            return EMPTY
        return Kind.NUMBER
    text = cells.as_text(array)
    kind = cells.guess_kind(text, missing)
    if kind is not None:
        return kind
    if has_nulls and text.null_count < len(text):  # Its words only look missing.
        return Kind.WORD
    return EMPTY


def match_columns(first: Sequence[str], names: Sequence[str], file: str) -> list[int]:
    """Finds where a later file has each of the first file's columns."""
    wanted = _make_unique([fold(name) for name in first])
    given = _make_unique([fold(name) for name in names])
    unmatched = sorted(set(wanted) ^ set(given))
    if unmatched:
        raise errors.InputError(
            f"{file} does not have the first file's columns: only one of them has "
            f"{errors.listing(map(repr, unmatched))}."
        )
    positions = {name: position for position, name in enumerate(given)}
    return [positions[name] for name in wanted]


def find_column(names: Sequence[str], wanted: str, key: str) -> int:
    """Finds a column by its name, in any case or padding, or else by its position."""
    for spell in (str, fold):
        matches = [i for i, name in enumerate(names) if spell(name) == spell(wanted)]
        if len(matches) > 1:
            raise errors.InputError(f"{key}: {len(matches)} columns are named {wanted!r}.")
        if matches:
            return matches[0]
    if wanted.removeprefix("-").isdecimal() and -len(names) <= int(wanted) < len(names):
        return int(wanted) % len(names)
    raise errors.InputError(
        f"{key}: there is no column {wanted!r}.{errors.suggestion(wanted, names)} "
        f"The columns are {errors.listing(map(repr, names), 20)}."
    )


def fold(name: str) -> str:
    """Removes a name's case and padding."""
    return name.strip().casefold()


def _assign_roles(
    names: Sequence[str], options: parsed_rows.ReadOptions, aside: Collection[str]
) -> _Positions:
    """Finds the columns that the keys name. The others are features, and by default the target.

    The columns `aside` come last. They have no number, and are no target unless named.
    """
    own_names = names[: len(names) - len(aside)]
    positions: _Positions = {}
    for role, spec in ROLE_TABLE.items():
        positions[role] = []
        for wanted in _list_wanted(role, names, options):
            among = names if fold(wanted) in map(fold, aside) else own_names
            positions[role].append(find_column(among, wanted, f"data.{spec.key}"))
    positions[Role.IGNORED] = list({*positions[Role.IGNORED]} - {*positions[Role.SERIES]})

    reserved: list[int] = []
    for role, spec in ROLE_TABLE.items():
        if role == Role.TIME:
            reserved += positions[role][:1]  # A column of hours is a feature too.
        elif spec.kind and not spec.is_feature:
            reserved += positions[role]
    excluded = {*reserved, *positions[Role.IGNORED]}
    free = [i for i in range(len(names)) if i not in excluded]

    if options.has_target and options.target is None:
        used = {i for x in (Role.TIME, Role.HASHED, Role.TEXT, Role.SERIES) for i in positions[x]}
        candidates = [i for i in free if names[i] not in aside and i not in used]
        if not candidates:
            raise errors.InputError("data.ignore leaves no column.")
        positions[Role.TARGET] = [candidates[-1]]
    _refuse_double_use(names, positions, reserved)
    positions[Role.FEATURE] = [i for i in free if i not in positions[Role.TARGET]]
    return positions


def _list_wanted(
    role: Role, names: Sequence[str], options: parsed_rows.ReadOptions
) -> Sequence[str]:
    """Returns the names or numbers of the columns that a role's key asks of this file."""
    value: str | tuple[str, ...] | None = getattr(options, ROLE_TABLE[role].key)
    if value is None or (role == Role.TARGET and not options.has_target):
        return ()
    if not isinstance(value, str):
        return value
    is_present = fold(value) in map(fold, names)
    if role == Role.TARGET and not is_present:
        return [name.strip() for name in value.split(",")]
    if role == Role.LABEL_TIME and (not value or (options.labels and not is_present)):
        return ()  # Either file may have it.
    return [value]


def _refuse_double_use(names: Sequence[str], positions: _Positions, reserved: list[int]) -> None:
    """Refuses a column with two roles that do not go together. A series may also be hashed."""
    hashed_or_series = sorted({*positions[Role.HASHED], *positions[Role.SERIES]})
    used = [*positions[Role.TARGET], *reserved, *hashed_or_series, *positions[Role.TEXT]]
    hashed_or_text = positions[Role.HASHED] + positions[Role.TEXT]
    for position in used:
        is_also_ignored = position in hashed_or_text and position in positions[Role.IGNORED]
        if used.count(position) > 1 or is_also_ignored:
            keys = [
                f"data.{spec.key}"
                for role, spec in ROLE_TABLE.items()
                if position in positions[role] and role != Role.CATEGORICAL
            ]
            raise errors.InputError(f"{' and '.join(keys)} name {names[position]!r} twice.")


def _check_kinds(
    names: Sequence[str],
    kinds: Mapping[int, str],
    quantities: Mapping[str, list[int]],
    targets: list[int],
) -> None:
    """Requires numbers in the `quantities` that each key names, and numbers or words as labels."""
    for key, positions in quantities.items():
        for position in positions:
            if kinds[position] != Kind.NUMBER:
                raise errors.InputError(f"{key} needs numbers, which {names[position]!r} is not.")
    for position in targets:
        if kinds[position] not in (Kind.NUMBER, Kind.WORD):
            raise errors.InputError(
                f"The label column {names[position]!r} holds a {kinds[position]}. Choose another "
                "with data.target."
            )


def _write_notes(
    names: Sequence[str],
    first: ArrowColumns,
    declared: Declarations,
    layout: Layout,
    left_out: Mapping[int, str],
) -> list[str]:
    """Says what was left out, and what looks wrong."""
    notes = list(declared.notes)
    for position in layout.unused_dates:
        notes += time_parser.warn_if_backwards(names[position], first[position])
    if declared.typed:
        numeric = layout.find(Role.FEATURE, Kind.NUMBER) + layout.find(Role.TARGET, Kind.NUMBER)
        notes += [
            f"{names[i]!r} holds numbers as text. If they are codes, name it in data.categorical."
            for i in numeric
            if cells.is_text(first[i]) and i not in layout.empty
        ]
    for position, kind in left_out.items():
        advice = ""
        if kind == Kind.DATE:
            advice = " To use it, name it in data.time."
        notes.append(f"Left out {names[position]!r}: a {kind}.{advice}")
    notes += [f"Each row is weighted by {names[i]!r}." for i in layout.find(Role.WEIGHT)]
    return notes


def _make_unique(names: Sequence[str]) -> list[str]:
    """Numbers the repeats of a name, as in a, a.1 and a.2."""
    repeats = collections.Counter[str]()
    unique = []
    for name in names:
        unique.append(f"{name}.{repeats[name]}" if repeats[name] else name)
        repeats[name] += 1
    return unique
