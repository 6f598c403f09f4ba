"""The one parser: Arrow columns of any table, from a file or from Python, to numbers and words."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from rolling_regret.data.columns import NUMERIC_FIELDS, ROLE_TABLE, Kind, Role
from rolling_regret.data.readers import cells, parsed_rows, roles
from rolling_regret.data.readers.parsed_rows import Place
from rolling_regret.data.readers.time_parser import TimeParser
from rolling_regret.data.words import Words

_ADVICE = (
    " Correct it or leave it empty, or name the column in data.categorical or data.ignore. A word "
    "for no value goes in data.missing, and lines above the data in data.skip_rows."
)
_WEIGHTS_NOTE = "Each row is weighted by its number in braces, or by 1 if it has none."
_IGNORED_NOTE = "Left out the rows' weights in braces."


class Entries(NamedTuple):
    """The cells that are written out, as text, each with its row and its column."""

    rows: np.ndarray
    columns: np.ndarray
    text: pa.Array

    def select(self, mask: np.ndarray) -> "Entries":
        """Keeps the entries where the mask is true."""
        return Entries(self.rows[mask], self.columns[mask], self.text.filter(mask))


class RawRows(NamedTuple):
    """Consecutive rows of a table, before their cells are parsed.

    Attributes:
        file: The file's name, or "" for rows from Python.
        length: The number of rows.
        names: The columns' names.
        columns: An Arrow array for each name.
        place: Names a row's file and line.
        declared: What the file says of its columns.
        respell: Gives numbers in text their standard form.
        entries: The same cells, if the rows leave out their zeros. Numbers then stay sparse.
        weights: Those that ARFF writes in braces beside its rows.
    """

    file: str
    length: int
    names: Sequence[str]
    columns: roles.ArrowColumns
    place: Place
    declared: roles.Declarations = roles.Declarations()
    respell: Callable[[pa.Array, Place], pa.Array] = lambda text, place: text
    entries: Entries | None = None
    weights: np.ndarray | None = None


def parse_all(
    parts: Iterable[RawRows], options: parsed_rows.ReadOptions
) -> Iterator[parsed_rows.ParsedRows]:
    """Parses a stream. Its first rows settle each column's role, and later files match by name."""
    first_names = None
    for raw in parts:
        if first_names is None:
            first_names = raw.names
            layout, header = roles.infer_layout(raw.names, raw.columns, raw.declared, options)
            times = _make_time_parser(header, Role.TIME)
            label_times = _make_time_parser(header, Role.LABEL_TIME)
        if raw.names != first_names:
            order = roles.match_columns(first_names, raw.names, raw.file)
            raw = raw._replace(columns=[raw.columns[i] for i in order])
        for position in layout.unused_dates:
            dates = raw.columns[position]
            if cells.is_text(dates):
                cells.refuse_totals(cells.as_text(dates), raw.place)
        layout.empty = [i for i in layout.empty if _is_still_empty(i, layout, raw, options)]
        note = _IGNORED_NOTE if layout.find(Role.WEIGHT) else _WEIGHTS_NOTE
        if raw.weights is not None and note not in header.notes:
            header.notes.append(note)

        block = parse(raw, layout, header, times, options)
        if label_times:  # A row whose label has not come has no such time.
            written = [raw.columns[i] for i in layout.find(Role.LABEL_TIME)]
            block.columns["label_time"], _ = label_times.parse(written, raw.place, gaps=True)
        if times:
            header.time_forms[:] = times.forms
        yield block


def parse(
    raw: RawRows,
    layout: roles.Layout,
    header: parsed_rows.Header,
    times: TimeParser | None,
    options: parsed_rows.ReadOptions,
) -> parsed_rows.ParsedRows:
    """Parses rows whose columns are those of the layout."""
    numeric_roles = [role for role in (*NUMERIC_FIELDS, Role.TARGET) if layout.find(role)]
    if raw.entries is None:
        matrices = _parse_numbers(raw, [Role.FEATURE, *numeric_roles], layout, options)
        numbers = matrices[Role.FEATURE]
    else:
        matrices = _parse_numbers(raw, numeric_roles, layout, options)
        numbers = _parse_sparse_numbers(raw, raw.entries, layout, options)

    trim = not raw.declared.exact_words
    word_positions = layout.find(Role.FEATURE, Kind.WORD)
    if options.labels:
        word_positions = word_positions + layout.find(Role.ID)
    words = {
        layout.names[i]: cells.parse_words(raw.columns[i], layout.missing_words, trim=trim)
        for i in word_positions
    }

    targets = layout.find(Role.TARGET)
    labels: np.ndarray | Words
    if not targets:
        labels = np.full(raw.length, np.nan)
    elif layout.find(Role.TARGET, Kind.WORD):
        missing = options.missing_words(label=True, has_nulls=header.has_nulls)
        labels = cells.parse_words(raw.columns[targets[0]], missing, trim=trim)
    elif len(targets) == 1:
        labels = matrices[Role.TARGET].squeeze(axis=1)
    else:
        labels = matrices[Role.TARGET]

    columns = {} if raw.weights is None else {"weights": raw.weights}
    for role, field in NUMERIC_FIELDS.items():
        if role in matrices:
            matrix = matrices[role]
            if ROLE_TABLE[role].is_matrix:
                columns[field] = matrix
            else:
                columns[field] = matrix.squeeze(axis=1)
    if times:
        written = [raw.columns[i] for i in layout.find(Role.TIME)]
        columns["time"], columns["utc_offset"] = times.parse(written, raw.place)
    return parsed_rows.ParsedRows(header, numbers, labels, words, raw.place, columns)


def _make_time_parser(header: parsed_rows.Header, role: Role) -> TimeParser | None:
    names = header.names_of(role)
    return TimeParser(names[0]) if names else None


def _parse_numbers(
    raw: RawRows, wanted: Sequence[Role], layout: roles.Layout, options: parsed_rows.ReadOptions
) -> dict[Role, np.ndarray]:
    """Returns a `(rows, columns)` matrix of each role's numeric columns.

    All their text is converted at once, so wide tables cost what long ones do.
    """
    groups = [layout.find(role, Kind.NUMBER) for role in wanted]
    positions = list(itertools.chain(*groups))
    arrays = [raw.columns[position] for position in positions]
    values = np.empty((raw.length, len(positions)))

    def place_among(slots: Sequence[int]) -> Place:
        def place(cell: int) -> str:
            column, row = divmod(cell, raw.length)
            return f"{raw.place(row)}, column {layout.names[positions[slots[column]]]!r}"

        return place

    text_slots = [slot for slot, array in enumerate(arrays) if cells.is_text(array)]
    if text_slots and raw.length:
        text = pa.concat_arrays([cells.as_text(arrays[slot]) for slot in text_slots])
        converted = _convert_text(raw, text, place_among(text_slots), options)
        values[:, text_slots] = converted.reshape(-1, raw.length).T
    for slot in sorted(set(range(len(positions))) - set(text_slots)):
        column = arrays[slot].cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        cells.refuse_infinities(column, place_among([slot]))
        values[:, slot] = column

    matrices = {}
    start = 0
    for role, group in zip(wanted, groups, strict=True):
        matrices[role] = values[:, start : start + len(group)]
        start += len(group)
    return matrices


def _parse_sparse_numbers(
    raw: RawRows, entries: Entries, layout: roles.Layout, options: parsed_rows.ReadOptions
) -> sparse.csr_array:
    """Returns the numeric features, from the cells that are written out."""
    positions = layout.find(Role.FEATURE, Kind.NUMBER)
    feature_of_column = np.full(len(layout.names), -1)
    feature_of_column[positions] = np.arange(len(positions))
    entries = entries.select(feature_of_column[entries.columns] >= 0)

    def place(entry: int) -> str:
        return f"{raw.place(entries.rows[entry])}, column {layout.names[entries.columns[entry]]!r}"

    values = _convert_text(raw, entries.text, place, options)
    coordinates = (entries.rows, feature_of_column[entries.columns])
    return sparse.csr_array((values, coordinates), (raw.length, len(positions)))


def _convert_text(
    raw: RawRows, text: pa.Array, place: Place, options: parsed_rows.ReadOptions
) -> np.ndarray:
    missing = options.missing_words()
    if options.missing:
        text = cells.clean(text, missing)
    advice = _ADVICE if raw.file else ""
    return cells.parse_numbers(raw.respell(text, place), place, missing, advice)


def _is_still_empty(
    position: int, layout: roles.Layout, raw: RawRows, options: parsed_rows.ReadOptions
) -> bool:
    """Looks again at a column that has been empty. If it holds no numbers, reading starts anew."""
    missing = options.missing_words(label=position in layout.find(Role.TARGET, Kind.NUMBER))
    kind = roles.infer_kind(raw.columns[position], missing, raw.declared.has_nulls)
    if kind not in (roles.EMPTY, Kind.NUMBER):
        raise parsed_rows.LateKindError(
            f"{layout.names[position]!r} begins empty, and holds a {kind} at or after "
            f"{raw.place(0)}. Name it in data.categorical or data.ignore.",
            position,
            kind,
        )
    return kind == roles.EMPTY
