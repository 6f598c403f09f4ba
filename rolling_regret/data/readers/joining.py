"""Labels from a second file: one for each row in order, or by an identifier in both files."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolling_regret._core import errors
from rolling_regret.data.columns import ROLE_TABLE, Role
from rolling_regret.data.readers import parsed_rows, roles
from rolling_regret.data.readers.parsed_rows import ParsedRows
from rolling_regret.data.words import MISSING_CODE, Words

# What the file of labels says of some rows, by the field of `Batch`. Words are Python objects.
_Table: TypeAlias = dict[str, np.ndarray]


def join_by_position(
    rows: Iterator[ParsedRows],
    labels: Iterator[ParsedRows],
    path: str,
    options: parsed_rows.ReadOptions,
) -> Iterator[ParsedRows]:
    """Gives each row the next of the `labels`, which come from the file at `path`."""
    held: _Table = {"labels": np.zeros(0)}
    latest = None
    joined = 0
    for block in rows:
        while _count_rows(held) < block.size:
            more = next(labels, None)
            if more is None:
                break
            latest = more
            if _count_rows(held):
                held = _concatenate([held, _tabulate(more)])
            else:
                held = _tabulate(more)
        if latest and not options.is_resumed:
            _refuse_shared_columns(block.header, latest.header, options)
        if latest is None or _count_rows(held) < block.size:
            total = joined + _count_rows(held)
            raise _make_count_error(path, f"{total:,} labels, and there are more rows")
        yield _attach_labels(block, latest, _take(held, slice(block.size)))
        held = _take(held, slice(block.size, None))
        joined += block.size
    spare = _count_rows(held) + sum(block.size for block in labels)
    if spare:
        raise _make_count_error(path, f"{joined + spare:,} labels for {joined:,} rows")


def join_by_id(
    rows: Iterator[ParsedRows],
    labels: Iterator[ParsedRows],
    path: str,
    options: parsed_rows.ReadOptions,
) -> Iterator[ParsedRows]:
    """Gives each row the label with its identifier, if there is one. It holds all the labels."""
    id_parts = []
    tables = []
    latest = None
    for latest in labels:
        id_parts.append(_read_ids(latest))
        tables.append(_tabulate(latest))
    if latest is None:
        raise errors.InputError(f"data.labels: {path} has no rows.")
    ids = pa.concat_arrays(id_parts)
    table = _concatenate(tables)
    _refuse_conflicts(ids, table, path)
    # The rows without a match get this last row.
    no_label = {field: np.full_like(values[:1], np.nan) for field, values in table.items()}
    table = _concatenate([table, no_label])

    known = _as_strings(ids)
    order = np.argsort(known)
    known = known[order]
    matches = 0
    for block in rows:
        wanted = _as_strings(_read_ids(block))
        indices = known.searchsorted(wanted).clip(max=len(known) - 1)
        is_known = (known[indices] == wanted) & (wanted != "")
        matches += is_known.sum()
        yield _attach_labels(block, latest, _take(table, np.where(is_known, order[indices], -1)))
    if not (matches or options.is_resumed):  # A log that is resumed may have lost its labels.
        raise errors.InputError(f"data.id: no row's {options.id!r} is among those in {path}.")


def _tabulate(block: ParsedRows) -> _Table:
    """Returns the labels, and the other per-row columns that the keys ask of their file."""
    labels = block.labels
    if isinstance(labels, Words):
        labels = np.array([*labels.values, np.nan], object)[labels.codes]
    fields = [spec.field for role, spec in ROLE_TABLE.items() if block.header.names_of(role)]
    return {"labels": labels} | {x: values for x, values in block.columns.items() if x in fields}


def _count_rows(table: _Table) -> int:
    return len(table["labels"])


def _take(table: _Table, rows: slice | np.ndarray) -> _Table:
    return {field: values[rows] for field, values in table.items()}


def _concatenate(tables: Sequence[_Table]) -> _Table:
    return {field: np.concatenate([table[field] for table in tables]) for field in tables[0]}


def _read_ids(block: ParsedRows) -> pa.Array:
    """Returns the identifiers as text. A data frame writes 7.0 for 7, once any is missing."""
    (name,) = block.header.names_of(Role.ID)
    ids = block.words[name]
    spellings = pa.array([*(word.removesuffix(".0") for word in ids.values), None], pa.string())
    return spellings.take(ids.codes % len(spellings))


def _as_strings(ids: pa.Array) -> np.ndarray:
    return np.asarray(ids.fill_null("")).astype(str)


def _refuse_conflicts(ids: pa.Array, table: _Table, path: str) -> None:
    """Refuses an identifier whose later row says something else than its first."""
    first_rows = np.asarray(pc.index_in(ids, ids))
    conflicts = np.zeros(len(ids), bool)
    for values in table.values():
        is_present = values == values
        differs = (values != values[first_rows]) & is_present
        conflicts |= differs.any(axis=tuple(range(1, values.ndim)))
    conflicts &= np.asarray(ids.is_valid())
    if conflicts.any():
        example = ids[int(conflicts.argmax())].as_py()
        raise errors.InputError(f"data.labels: {path} has two labels for the id {example!r}.")


def _refuse_shared_columns(
    of_rows: parsed_rows.Header, of_labels: parsed_rows.Header, options: parsed_rows.ReadOptions
) -> None:
    names = set(map(roles.fold, (*of_rows.names_of(Role.FEATURE), *options.ignore)))
    for name in of_labels.names_of(Role.FEATURE):
        if roles.fold(name) in names:
            raise errors.InputError(
                f"data.labels: both files have {name!r}, so their rows may be in different "
                f"orders. To join them by it, set data.id={name}."
            )


def _attach_labels(block: ParsedRows, label_block: ParsedRows, table: _Table) -> ParsedRows:
    """Gives a block its rows of the `table`. Where both files have a column, its own is kept."""
    gained = {field: values for field, values in table.items() if field not in block.columns}
    header = dataclasses.replace(block.header, target=label_block.header.target)
    if header.columns is not None or label_block.header.outputs:
        roles_gained = [role for role, spec in ROLE_TABLE.items() if spec.field in gained]
        added = [x for x in label_block.header.columns or () if x.role in roles_gained]
        header = dataclasses.replace(header, columns=(*(header.columns or ()), *added))

    values = gained.pop("labels")
    labels: np.ndarray | Words = values
    if isinstance(label_block.labels, Words):
        distinct = sorted({word for word in values if isinstance(word, str)})
        codes = {word: code for code, word in enumerate(distinct)}
        labels = Words(np.array([codes.get(word, MISSING_CODE) for word in values]), distinct)
    ids = block.header.names_of(Role.ID)
    words = {name: column for name, column in block.words.items() if name not in ids}
    return dataclasses.replace(
        block, header=header, labels=labels, words=words, columns=block.columns | gained
    )


def _make_count_error(path: str, what: str) -> errors.InputError:
    return errors.InputError(
        f"data.labels: {path} has {what}. It needs one for each row, in the same order; or name a "
        "column of both files in data.id. If a first line was misjudged, set data.header."
    )
