"""Holds a reading of the data against its result, since a wrong guess makes nonsense."""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from rolling_regret._core import errors
from rolling_regret.data import words as words_lib
from rolling_regret.data.readers import parsed_rows

_MIN_ROWS = 20
_LEAK_ROWS = 2000
_LEAK_COLUMNS = 200
_NEARLY_ALL = 0.8
_MANY_SKIPPED = 0.05
_IMPERFECT_SHARE = 0.02  # Of the rows, which may break a leak's rule.
_MAX_FITS = 4
_EXACT = 1e-6  # Of the labels' spread.


class _Leak(NamedTuple):
    """The columns that give the label away, and in how many of the rows looked at they do not."""

    names: list[str]
    exceptions: int
    rows: int


class _Fit(NamedTuple):
    """A least-squares fit to some rows, with each column in units of its deviation on those.

    Attributes:
        weights: Each column's.
        errors: The size of each row's residual, whether it was fitted or not.
        spread: The median distance of the fitted labels from their median.
    """

    weights: np.ndarray
    errors: np.ndarray
    spread: float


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
    """Returns a sentence on the columns from which the label follows in nearly all first rows."""
    columns = _take_first_columns(block)
    words = {
        name: np.where(x.codes < 0, np.nan, x.codes)[:_LEAK_ROWS] for name, x in block.words.items()
    }
    for target, labels in _take_first_labels(block).items():
        leak = _find_recodings(columns | words, labels) or _find_summands(columns, labels)
        if leak:
            source = errors.listing(map(repr, leak.names))
            if leak.exceptions:
                source += f" in all but {leak.exceptions:,} of the first {leak.rows:,} rows"
            return (
                f"{target!r} follows exactly from {source}, so these results are too good to be "
                "true unless that is known before the label is. Leave it out with data.ignore."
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


def _find_recodings(columns: dict[str, np.ndarray], labels: np.ndarray) -> _Leak | None:
    """Finds the columns that are the label under other names, and not by chance."""
    known = ~np.isnan(labels)
    _, codes, counts = np.unique(labels[known], return_inverse=True, return_counts=True)
    telling_rows = len(codes) - counts.max(initial=0)  # A constant gets the others right.
    if telling_rows < max(_MIN_ROWS, 2 * len(counts)):
        return None
    allowed = math.ceil(_IMPERFECT_SHARE * telling_rows)
    exceptions = {}
    for name, column in columns.items():
        values = column[known]
        distinct = np.unique(values)
        if abs(len(distinct) - len(counts)) <= allowed:
            mismatches = _count_mismatches(codes, np.searchsorted(distinct, values))
            if mismatches <= allowed:
                exceptions[name] = mismatches
    if not exceptions:
        return None
    return _Leak(list(exceptions), max(exceptions.values()), len(codes))


def _count_mismatches(codes: np.ndarray, others: np.ndarray) -> int:
    """Counts the rows in which one code does not tell the other, in the worse direction."""
    together = sparse.coo_array((np.ones(len(codes), int), (codes, others))).tocsr()
    return len(codes) - int(min(together.max(axis=0).sum(), together.max(axis=1).sum()))


def _find_summands(columns: dict[str, np.ndarray], labels: np.ndarray) -> _Leak | None:
    """Finds the columns of which the label is a linear function, in all but a few rows.

    The fit is made again without its worst rows, for as long as that halves its error. The most
    extreme rows go too, since a fit bends to pass through those.
    """
    table = np.column_stack([*columns.values(), labels])
    table = table[(np.abs(table) < 1e100).all(axis=1)]
    allowed = math.ceil(_IMPERFECT_SHARE * len(table))
    kept = np.arange(len(table))
    last_error = np.inf
    for _ in range(_MAX_FITS):
        if not columns or len(kept) < len(columns) + 10 or len(np.unique(table[kept, -1])) < 3:
            return None
        fit = _fit_rows(table, kept)
        # The spread is a median, since one outlier would be fitted by any column in which it stands
        # out, and hide the other rows' errors.
        if not fit.spread:
            return None
        error = np.sqrt(np.mean(fit.errors[kept] ** 2)) / fit.spread
        if error < _EXACT:
            is_exception = fit.errors > _EXACT * fit.spread
            is_exception[kept] = False
            if is_exception.sum() > allowed:
                return None
            names = [name for name, x in zip(columns, fit.weights, strict=True) if abs(x) > 1e-5]
            return _Leak(names, int(is_exception.sum()), len(table))
        if error > last_error / 2:
            return None
        last_error = error
        worst = np.argsort(fit.errors[kept])[-allowed:]
        most_extreme = np.argsort(_measure_extremes(table[kept]))[-allowed:]
        kept = np.delete(kept, np.union1d(worst, most_extreme))
    return None


def _measure_extremes(table: np.ndarray) -> np.ndarray:
    """Gives each row's furthest distance from a column's median, by that column's usual range."""
    ordered = np.sort(table, axis=0)
    tail = len(table) // 10
    widths = ordered[-1 - tail] - ordered[tail]
    distances = np.abs(table - ordered[len(table) // 2])
    return (distances / np.where(widths > 0, widths, np.inf)).max(axis=1)


def _fit_rows(table: np.ndarray, kept: np.ndarray) -> _Fit:
    """Fits the last column to the others, on the kept rows, by the normal equations."""
    table = table - table[kept].mean(axis=0)
    fitted = table[kept]
    products = fitted.T @ fitted
    deviations = np.sqrt(np.diag(products) / len(kept))
    deviations[deviations == 0] = 1
    products /= np.outer(deviations, deviations)
    table /= deviations
    weights, *_ = linalg.lstsq(products[:-1, :-1], products[:-1, -1], 1e-13, lapack_driver="gelsy")
    labels = table[kept, -1]
    return _Fit(
        weights,
        errors=np.abs(table @ np.append(weights, -1)),
        spread=float(np.median(np.abs(labels - np.median(labels)))),
    )
