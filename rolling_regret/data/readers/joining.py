"""Labels from a second file: one for each row in order, or by an identifier in both files."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolling_regret._core import errors
from rolling_regret.data.readers import blocks, roles, transforms
from rolling_regret.data.words import Words

Blocks = Iterator[blocks.ParsedRows]


def by_position(rows: Blocks, labelled: Blocks, path: str, options: blocks.ReadOptions) -> Blocks:
    """The blocks of `rows`, with the labels of `labelled`, which come from the file at `path`."""
    held, theirs, count = np.zeros((0, 1)), None, 0
    for block in rows:
        size = block.numbers.shape[0]
        while len(held) < size and (more := next(labelled, None)):
            theirs, held = more, np.concatenate([held, _table(more)]) if len(held) else _table(more)
        ours = set(map(roles.folded, (*(block.header.order or ()), *options.ignore)))
        for name in () if options.by_position or not theirs else theirs.header.order or ():
            if roles.folded(name) in ours:
                raise errors.InputError(
                    f"data.labels: both files have {name!r}, so their rows may be in different "
                    f"orders. To join them by it, set data.id={name}."
                )
        if theirs is None or len(held) < size:
            raise _uneven(path, f"{count + len(held):,} labels, and there are more rows")
        yield _with_labels(block, theirs, held[:size])
        held, count = held[size:], count + size
    if spare := len(held) + sum(block.numbers.shape[0] for block in labelled):
        raise _uneven(path, f"{count + spare:,} labels for {count:,} rows")


def by_id(rows: Blocks, labelled: Blocks, path: str, options: blocks.ReadOptions) -> Blocks:
    """The same in any order. A row whose label is not there has none. It holds all the labels."""
    parts, theirs = [], None
    for theirs in labelled:
        parts.append((_ids(theirs), _table(theirs)))
    if theirs is None:
        raise errors.InputError(f"data.labels: {path} has no rows.")
    ids, table = pa.concat_arrays([x for x, _ in parts]), np.concatenate([x for _, x in parts])
    firsts = np.asarray(pc.index_in(ids, ids))
    differs = (table != table[firsts]) & (table == table)
    for row in np.flatnonzero(differs.any(axis=1) & np.asarray(ids.is_valid()))[:1]:
        raise errors.InputError(
            f"data.labels: {path} has two labels for the id {ids[row].as_py()!r}."
        )
    known = np.asarray(ids.fill_null("")).astype(str)
    table = np.vstack([table, np.full_like(table[:1], np.nan)])
    order = np.argsort(known)
    known, matches = known[order], 0
    for block in rows:
        own = np.asarray(_ids(block).fill_null("")).astype(str)
        places = known.searchsorted(own).clip(max=len(known) - 1)
        is_known = (known[places] == own) & (own != "")
        matches += is_known.sum()
        yield _with_labels(block, theirs, table[np.where(is_known, order[places], -1)])
    if not matches:
        raise errors.InputError(f"data.id: no row's {options.id!r} is among those in {path}.")


def _ids(block: blocks.ParsedRows) -> pa.Array:
    """A data frame writes 7.0 for 7, once any is missing."""
    codes, values = block.words[block.header.id[0]]
    spelt = [x.removesuffix(".0") for x in values]
    return pa.array([*spelt, None], pa.string()).take(codes % (len(values) + 1))


def _table(block: blocks.ParsedRows) -> np.ndarray:
    """A row for each: its labels, and then their time if the file has it."""
    labels = block.labels
    if isinstance(labels, Words):
        labels = np.array([*labels.values, np.nan], object)[labels.codes]
    return np.column_stack([labels] if block.auxiliary is None else [labels, block.auxiliary])


def _with_labels(
    block: blocks.ParsedRows, theirs: blocks.ParsedRows, table: np.ndarray
) -> blocks.ParsedRows:
    header = dataclasses.replace(
        block.header, target=theirs.header.target, outputs=theirs.header.outputs
    )
    auxiliary = block.auxiliary
    if theirs.header.label_time and not header.label_time:
        header = dataclasses.replace(header, label_time=theirs.header.label_time)
        auxiliary = transforms.beside(auxiliary, table[:, -1].astype(float))
    labels: Any = table[:, : len(header.outputs)] if header.outputs else table[:, 0]
    if isinstance(theirs.labels, Words):
        places = {word: place for place, word in enumerate(sorted({x for x in labels if x == x}))}
        labels = Words(np.array([places.get(word, -1) for word in labels]), list(places))
    words = {name: column for name, column in block.words.items() if name not in header.id}
    return dataclasses.replace(
        block, header=header, labels=labels, words=words, auxiliary=auxiliary
    )


def _uneven(path: str, what: str) -> errors.InputError:
    return errors.InputError(
        f"data.labels: {path} has {what}. It needs one for each row, in the same order; or name a "
        "column of both files in data.id. If a first line was misjudged, set data.header."
    )
