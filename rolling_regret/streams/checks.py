"""Holds a reading of the data against its result, since a wrong guess makes nonsense."""

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.features import schema
from rolling_regret.streams import blocks

_LEAST_ROWS = 20
_LEAK_ROWS, _LEAK_COLUMNS = 2000, 200
_NEARLY_ALL, _MANY_SKIPPED = 0.8, 0.05


def of_totals(
    name: str, target: str, rows: int, labelled: int, classes: tuple[str, ...], guessed: bool
) -> list[str]:
    """Warnings of rows that vanish, and of classes that do not recur; an error if `guessed`."""
    notes = []
    if labelled >= _LEAST_ROWS and len(classes) > _NEARLY_ALL * labelled:
        cause = (
            f"{name} has {len(classes):,} classes in {labelled:,} rows, such as "
            f"{classes[0][:40]!r}, so {target!r} is hardly a label. Check data.target and "
            "data.format."
        )
        if guessed:
            raise errors.InputError(f"{cause} To learn it anyway, set model.loss.")
        notes.append(f"Warning: {cause}")
    if rows >= _LEAST_ROWS and rows - labelled > _MANY_SKIPPED * rows:
        notes.append(
            f"Warning: {rows - labelled:,} of {rows:,} rows have no label in {target!r}, and are "
            "skipped. If a word such as NA is a class, set data.classes or data.missing."
        )
    return notes


def of_first_rows(block: blocks.ParsedRows) -> list[str]:
    """Warnings about a label or columns that only count the rows, or give the target away."""
    notes, labels = _of_columns(block), block.labels
    if not isinstance(labels, schema.Words) and _counts_rows(labels[:_LEAK_ROWS]):
        notes.append(
            f"Warning: the label {block.header.target!r} only counts the rows. Check data.target."
        )
    return notes


def _counts_rows(values: np.ndarray) -> bool:
    return len(values) >= _LEAST_ROWS and bool((np.diff(values) == 1).all())


def _of_columns(block: blocks.ParsedRows) -> list[str]:
    names, labels = block.header.names, block.labels
    if not names or len(names) > _LEAK_COLUMNS or sparse.issparse(block.numbers):
        return []
    table = chunks.dense(block.numbers[:_LEAK_ROWS]).astype(np.float64)
    notes = [
        f"Warning: {name!r} only counts the rows. Leave it out with data.ignore."
        for name, values in zip(names, table.T, strict=True)
        if _counts_rows(values)
    ]
    if isinstance(labels, schema.Words):
        return notes
    table = np.column_stack([table, labels[:_LEAK_ROWS]])
    table = table[(np.abs(table) < 1e100).all(axis=1)]
    if len(table) < len(names) + 10 or not table[:, -1].std():
        return notes
    table = (table - table.mean(axis=0)) / np.where(table.std(axis=0) > 0, table.std(axis=0), 1)
    weights = np.linalg.lstsq(table[:, :-1], table[:, -1], rcond=None)[0]
    if np.std(table[:, :-1] @ weights - table[:, -1]) < 1e-6:
        guilty = errors.listing(repr(names[i]) for i in np.flatnonzero(np.abs(weights) > 1e-5))
        notes.append(
            f"Warning: {block.header.target!r} follows exactly from {guilty}. If they are not "
            "known before it is, leave them out with data.ignore."
        )
    return notes
