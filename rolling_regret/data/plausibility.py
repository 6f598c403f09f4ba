"""Holds a reading of the data against its result, since a wrong guess makes nonsense."""

import numpy as np
from scipy import sparse

from rolling_regret._core import errors
from rolling_regret.data import words as words_lib
from rolling_regret.data.readers import parsed_rows

_MIN_ROWS = 20
_LEAK_ROWS = 2000
_LEAK_COLUMNS = 200
_NEARLY_ALL = 0.8
_MANY_SKIPPED = 0.05


def check_label_counts(
    name: str, target: str, rows: int, labelled: int, classes: tuple[str, ...], is_guess: bool
) -> list[str]:
    """Returns warnings of rows that vanish, and of classes that do not recur.

    The latter is an error if it `is_guess` that the labels are classes.
    """
    notes = []
    if labelled >= _MIN_ROWS and len(classes) > _NEARLY_ALL * labelled:
        cause = (
            f"{name} has {len(classes):,} classes in {labelled:,} rows, such as "
            f"{classes[0][:40]!r}, so {target!r} is hardly a label. Check data.target and "
            "data.format."
        )
        if is_guess:
            raise errors.InputError(f"{cause} To learn it anyway, set model.loss.")
        notes.append(f"Warning: {cause}")
    if rows >= _MIN_ROWS and rows - labelled > _MANY_SKIPPED * rows:
        notes.append(
            f"Warning: {rows - labelled:,} of {rows:,} rows have no label in {target!r}, and are "
            "skipped. If a word such as NA is a class, set data.classes or data.missing."
        )
    return notes


def warn_of_row_counters(block: parsed_rows.ParsedRows) -> list[str]:
    """Returns warnings about a label or columns that only count the rows."""
    notes = [
        f"Warning: {name!r} only counts the rows. Leave it out with data.ignore."
        for name, values in _take_first_columns(block).items()
        if _counts_rows(values)
    ]
    return notes + [
        f"Warning: the label {name!r} only counts the rows. Check data.target."
        for name, values in _take_first_labels(block).items()
        if _counts_rows(values)
    ]


def find_leak(block: parsed_rows.ParsedRows) -> str | None:
    """Returns a sentence on the columns from which the first rows' label follows exactly."""
    columns = _take_first_columns(block)
    words = {
        name: np.where(x.codes < 0, np.nan, x.codes)[:_LEAK_ROWS] for name, x in block.words.items()
    }
    for target, labels in _take_first_labels(block).items():
        guilty = _find_recodings(columns | words, labels) or _find_summands(columns, labels)
        if guilty:
            return (
                f"{target!r} follows exactly from {errors.listing(map(repr, guilty))}, so these "
                "results are too good to be true unless that is known before the label is. Leave "
                "it out with data.ignore."
            )
    return None


def _counts_rows(values: np.ndarray) -> bool:
    return len(values) >= _MIN_ROWS and bool((np.diff(values) == 1).all())


def _take_first_columns(block: parsed_rows.ParsedRows) -> dict[str, np.ndarray]:
    names = block.header.numeric_names
    if not names or len(names) > _LEAK_COLUMNS or sparse.issparse(block.numbers):
        return {}
    return dict(zip(names, block.numbers[:_LEAK_ROWS].astype(np.float64).T, strict=True))


def _take_first_labels(block: parsed_rows.ParsedRows) -> dict[str, np.ndarray]:
    labels = block.labels
    names = block.header.outputs or [block.header.target]
    if isinstance(labels, words_lib.Words):  # Twice the codes, which thus never count the rows.
        labels = np.where(labels.codes < 0, np.nan, 2 * labels.codes)
    return dict(zip(names, labels[:_LEAK_ROWS].reshape(-1, len(names)).T, strict=True))


def _find_recodings(columns: dict[str, np.ndarray], labels: np.ndarray) -> list[str]:
    """Finds the columns that are the label under other names, and not by chance."""
    known = ~np.isnan(labels)
    _, first, codes, counts = np.unique_all(labels[known])
    if len(codes) - counts.max(initial=0) < max(_MIN_ROWS, 2 * len(counts)):
        return []
    each = {name: np.nan_to_num(values[known], nan=np.inf) for name, values in columns.items()}
    return [
        name
        for name, values in each.items()
        if (values == values[first][codes]).all() and len(np.unique(values)) == len(counts)
    ]


def _find_summands(columns: dict[str, np.ndarray], labels: np.ndarray) -> list[str]:
    """Finds the columns of which the label is a linear function."""
    table = np.column_stack([*columns.values(), labels])
    table = table[(np.abs(table) < 1e100).all(axis=1)]
    if not columns or len(table) < len(columns) + 10 or len(np.unique(table[:, -1])) < 3:
        return []
    table = (table - table.mean(axis=0)) / np.where(table.std(axis=0) > 0, table.std(axis=0), 1)
    inputs = table[:, :-1]
    target = table[:, -1]
    weights, *_ = np.linalg.lstsq(inputs, target, rcond=None)
    residuals = inputs @ weights - target
    # The spread is a median, since one outlier would be fitted by any column in which it stands
    # out, and hide the other rows' errors.
    spread = np.median(np.abs(target - np.median(target)))
    if not np.std(residuals) < 1e-6 * spread:
        return []
    return [name for name, weight in zip(columns, weights, strict=True) if abs(weight) > 1e-5]
