"""The first pass, and the schema that it calls for: the width, the categories and the classes."""

import collections
import contextlib
import dataclasses
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rolling_regret._core import errors
from rolling_regret.data import checks, encode, infer_clock, label_kinds, label_ranges, logged
from rolling_regret.data import schema as schema_lib
from rolling_regret.data import words as words_lib
from rolling_regret.data.columns import ROLE_TABLE, Column, Kind, Role
from rolling_regret.data.readers import blocks
from rolling_regret.data.schema import Schema

_LEAST_IDENTIFIERS = 20
# Identifiers that a number, or a float, cannot stand for.
_SPELT_NUMBER = re.compile(r"(?m)^(\+\d+|-?0\d+|-?\d+\.\d+0)$")
_LONG_NUMBER = re.compile(r"(?m)^-?\d{16,}$")
_ROUNDED_NUMBER = re.compile(r"(?m)^\d([.,]\d{1,5})?E\+[1-9]\d$")
_DENSE_SHARE = 0.1
_MOST_NAMED_SERIES = 256


@dataclasses.dataclass(frozen=True)
class FirstPass:
    """Totals over some blocks: `functools.reduce(FirstPass.including, blocks, FirstPass())`.

    `labels` and `words` hold distinct values, and stop growing once past their limits. `filled`
    counts each word column's cells that are not missing. `first` has the first labels and weights,
    and `openings` the first labels of each series.
    """

    header: blocks.Header = dataclasses.field(default_factory=blocks.Header)
    rows: int = 0
    labelled: int = 0
    entries: int = 0
    width: int = 0
    uses_index_zero: bool = False
    word_labels: bool = False
    weighted: bool = False
    label_norm: float = 0.0
    labels: collections.Counter[Any] = dataclasses.field(default_factory=collections.Counter)
    first: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    openings: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 2)))
    words: Mapping[str, frozenset[str]] = dataclasses.field(default_factory=dict)
    filled: Mapping[str, int] = dataclasses.field(default_factory=dict)
    id_types: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    leak: str | None = None
    times: infer_clock.Seen = dataclasses.field(default_factory=infer_clock.Seen)
    awaited: infer_clock.Awaited = dataclasses.field(default_factory=infer_clock.Awaited)
    logs: logged.Seen = dataclasses.field(default_factory=logged.Seen)

    def including(self, block: blocks.ParsedRows) -> "FirstPass":
        """The totals of these blocks and one more."""
        numbers, labels = block.numbers, block.labels
        words, filled, id_types = dict(self.words), dict(self.filled), dict(self.id_types)
        for name, column in block.words.items():
            if name in block.header.hashed:
                id_types |= _id_type(name, column.values, id_types.get(name))
            if name in block.header.hashed + block.header.text:
                continue
            filled[name] = filled.get(name, 0) + int((column.codes >= 0).sum())
            seen = words.setdefault(name, frozenset())
            if len(seen) <= blocks.MOST_CATEGORIES and not seen.issuperset(column.values):
                words[name] = seen.union(column.values)
        label_norm, distinct = self.label_norm, self.labels
        if not isinstance(labels, words_lib.Words):
            label_norm = float(np.hypot.reduce(np.nan_to_num(labels).ravel(), initial=label_norm))
        if len(distinct) <= blocks.MOST_CLASSES:
            distinct = distinct.copy()
            distinct.update(_counted(labels))
        index_zero = block.header.indexed and bool(numbers.nnz and numbers.indices.min() == 0)
        return FirstPass(
            header=block.header,
            rows=self.rows + numbers.shape[0],
            labelled=self.labelled + int(blocks.is_labelled(labels).sum()),
            entries=self.entries + numbers.size + len(block.words) * numbers.shape[0],
            width=max(self.width, numbers.shape[1]),
            uses_index_zero=self.uses_index_zero or index_zero,
            word_labels=isinstance(labels, words_lib.Words),
            weighted=self.weighted or block.weights is not None,
            label_norm=label_norm,
            labels=distinct,
            first=_with_first_rows(self.first, block),
            openings=_with_openings(self.openings, block),
            words=words,
            filled=filled,
            id_types=id_types,
            notes=self.notes if self.rows else tuple(checks.of_first_rows(block)),
            leak=self.leak if self.rows else checks.leak(block),
            times=self.times.including(block),
            awaited=self.awaited.including(block, blocks.is_labelled(labels), self.labelled),
            logs=self.logs.including(block),
        )

    def classes(self, classify: bool | None) -> tuple[tuple[str, ...] | None, str | None]:
        """The sorted class names, or None for numbers; and why, if that was judged."""
        target, note = self.header.target, None
        if self.header.outputs and not classify:
            return None, note
        if self.word_labels and classify is False:
            examples = errors.listing(sorted(map(str, self.labels)), 3)
            raise errors.InputError(
                f"The labels in {target!r} are words ({examples}), which need the hinge or "
                "logistic loss. If that is the wrong column, set data.target."
            )
        if classify is None and self.header.quantity and len(self.labels) > 2:
            classify = False
        if classify is None and not self.word_labels:
            classify, note = label_kinds.are_classes(target, self.labels)
        if classify is False:
            return None, note
        if len(self.labels) > blocks.MOST_CLASSES:
            raise errors.InputError(
                f"{target!r} has more than {blocks.MOST_CLASSES:,} classes, which is the limit. "
                "Check data.target, or use the squared loss for numbers."
            )
        names = [x if isinstance(x, str) else words_lib.name_number(x) for x in self.labels]
        return words_lib.sort_words(names), note

    def first_ranges(self, classifies: bool) -> tuple[tuple[float, float], ...]:
        if not len(self.first):
            return ()
        labels, weights = self.first[:, :-1], self.first[:, -1]
        first, *rest = label_ranges.first_ranges(None if classifies else labels, weights)
        return first if classifies else label_ranges.widened(first, self.openings), *rest

    def label_size(self) -> float:
        """The power of two nearest to the numeric labels' root mean square."""
        size = self.label_norm / math.sqrt(self.labelled)
        return 2.0 ** round(math.log2(size)) if 0 < size < 1e300 else 1.0

    def categories(self) -> tuple[dict[str, list[str]], list[str]]:
        """The categories of each word column, but for those like identifiers; and notes on them."""
        result, notes, asked = {}, [], {*self.header.asked, *self.header.declared}
        for name, seen in self.words.items():
            if name in self.header.series and len(seen) > _MOST_NAMED_SERIES:
                notes.append(
                    f"{name!r} has over {_MOST_NAMED_SERIES} series, so the model tells them apart "
                    "by their own lags. For a weight of its own for each, name it in data.hashed."
                )
                continue
            if totals := sorted(word for word in seen if word.lower() in schema_lib.TOTAL_WORDS):
                notes.append(f"Warning: {name!r} has {totals[0]!r}. Remove any row of totals.")
            if len(seen) > blocks.MOST_CATEGORIES and name in self.header.asked:
                raise errors.InputError(
                    f"data.categorical: {name!r} has more than {blocks.MOST_CATEGORIES:,} values, "
                    "which is the limit. Name it in data.hashed instead, or in data.ignore."
                )
            mostly_new = len(seen) >= _LEAST_IDENTIFIERS and len(seen) > self.filled[name] / 2
            if len(seen) > blocks.MOST_CATEGORIES or (mostly_new and name not in asked):
                count = f"{min(len(seen), blocks.MOST_CATEGORIES):,} different values or more"
                notes.append(
                    f"Left out {name!r}: with {count}, it looks like an identifier. To use it, "
                    "name it in data.hashed, or in data.text if it holds sentences."
                )
            elif seen:
                notes.append(f"One-hot encoded {name!r}: {len(seen):,} categories.")
                notes += _lookalikes(name, seen)
                result[name] = list(words_lib.sort_words(list(seen)))
        return result, notes


def infer_schema(
    name: str, found: FirstPass, options: blocks.ReadOptions, one_pass: bool
) -> Schema:
    """With notes on what was found and decided."""
    header, (schema, category_notes) = found.header, _columns(found, options, one_pass)
    classes, label_note = _classes(name, found, options, one_pass)
    class_notes = _lookalikes(header.target, classes or ())
    guessed, seen = found.word_labels and not options.classify, () if options.classes else classes
    doubts = checks.of_totals(name, header.target, found.rows, found.labelled, seen or (), guessed)
    schema = dataclasses.replace(
        schema,
        label=schema_lib.Label(
            header.target,
            classes,
            len(header.outputs) or None,
            found.weighted,
            found.label_size(),
            found.first_ranges(bool(classes)),
            label_note,
        ),
        derived=schema_lib.DerivedFeatures(
            options.calendar, _cross(schema, header, options), hash_bits=options.hash_bits
        ),
        missing_words=options.missing_words(has_nulls=header.has_nulls),
        leak=found.leak,
    )
    schema, time_notes = infer_clock.with_clock(
        schema, found.times, header, None if one_pass else found.labelled, options
    )
    schema, log_notes = logged.with_models(schema, found.logs, header)
    made = [f"Features from {what}: {size:,}." for what, size in schema.derived_sizes.items()]
    notes = [*header.notes, *found.notes, *class_notes, *category_notes, *made, *doubts]
    if not (schema.num_features or options.logged):
        why = " ".join(notes)
        raise errors.InputError(f"{name} has no features beside its label. {why}".strip())
    full = found.entries >= _DENSE_SHARE * found.rows * schema.num_features
    dense = full or schema.num_features <= schema_lib.WIDEST_ALWAYS_DENSE
    return dataclasses.replace(schema, dense=dense, notes=(*notes, *time_notes, *log_notes))


def check_same_columns(name: str, found: FirstPass, schema: Schema) -> None:
    """Requires rows that the schema of an earlier run can take."""
    header = found.header
    same_width = header.indexed or schema.width == found.width
    same_names = list(schema.names or ()) == list(header.names or ())
    if not (
        same_names
        and same_width
        and {*schema.categories, *schema.hashed} <= {*found.words, *header.hashed}
    ):
        was = errors.listing(schema.order or [f"{schema.width} unnamed"], 20)
        has = errors.listing(header.order or [f"{found.width} unnamed"], 20)
        raise errors.InputError(
            f"{name} has the columns {has}, but began with {was}. New rows need the same "
            "header, and numbers in the same columns. To start again, add --overwrite."
        )


def _columns(
    found: FirstPass, options: blocks.ReadOptions, one_pass: bool
) -> tuple[Schema, list[str]]:
    (width, first_index), (categories, notes) = _width(found, options, one_pass), found.categories()
    left_out, header = set(found.words) - set(categories), found.header
    order = header.order and [column for column in header.order if column not in left_out]
    if order is None:
        return Schema(width, first_index=first_index), notes
    numeric = set(header.names or ())
    columns = [
        Column(
            x,
            Role.FEATURE,
            Kind.NUMBER if x in numeric else Kind.WORD,
            tuple(categories[x]) if x in categories else None,
        )
        for x in order
    ]
    for role in (Role.TIME, Role.LOGGED, Role.HASHED, Role.TEXT, Role.SERIES, Role.LABEL_TIME):
        kind = ROLE_TABLE[role].kind or Kind.WORD
        ids = found.id_types if role == Role.HASHED else {}
        columns += [Column(x, role, kind, None, ids.get(x)) for x in getattr(header, role)]
    return Schema(width, tuple(columns), first_index=first_index), notes


def _cross(
    schema: Schema, header: blocks.Header, options: blocks.ReadOptions
) -> tuple[tuple[str, ...], ...]:
    """The factors of each product, such as "hour*weekday", among the columns and the calendar."""
    for part in options.calendar:
        errors.check_choice("data.calendar", part, schema_lib.CALENDAR_SIZES)
    if options.calendar and not header.time:
        raise errors.InputError("data.calendar needs the column of times, in data.time.")
    # A part of the calendar comes before a column of its name only if it is asked for.
    known = {part: f"@{part}" for part in schema_lib.CALENDAR_SIZES if header.time}
    known |= {
        x.strip().casefold(): x for x in (*(schema.names or ()), *schema.categories, *header.hashed)
    }
    known |= {part: f"@{part}" for part in options.calendar}
    cross = []
    for product in options.cross:
        names = [name.strip().casefold() for name in product.split("*")]
        if len(names) < 2:
            raise errors.InputError(f"data.cross takes products such as a*b, not {product!r}.")
        for name in (name for name in names if name not in known):
            raise errors.InputError(
                f"data.cross: {name!r} is no column of numbers, categories or hashed identifiers, "
                f"and no part of a time.{errors.suggestion(name, known)}"
            )
        cross.append(tuple(known[name] for name in names))
    return tuple(dict.fromkeys(cross))


def _id_type(name: str, words: list[str], before: str | None) -> dict[str, str]:
    lines = "\n".join(words)
    if rounded := _ROUNDED_NUMBER.search(lines):
        raise errors.InputError(
            f"data.hashed: {name!r} has {rounded[0]!r}. A spreadsheet has rounded these "
            "identifiers, so many are now one. Export them as text."
        )
    if before == "text" or _SPELT_NUMBER.search(lines):
        return {name: "text"}
    return {name: "integer"} if _LONG_NUMBER.search(lines) else {}


def _counted(labels: np.ndarray | words_lib.Words) -> Mapping[Any, int]:
    if isinstance(labels, words_lib.Words):
        return collections.Counter(labels.values)
    values, counts = np.unique(labels[~np.isnan(labels)], return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


def _with_first_rows(first: np.ndarray, block: blocks.ParsedRows) -> np.ndarray:
    if len(first) >= label_ranges.FIRST_ROWS:
        return first
    kept = _is_learnt(block)
    labels = block.labels.codes if isinstance(block.labels, words_lib.Words) else block.labels
    rows = np.column_stack([labels, np.ones(len(kept)) if block.weights is None else block.weights])
    return np.vstack([*first, rows[kept][: label_ranges.FIRST_ROWS]])


def _with_openings(known: np.ndarray, block: blocks.ParsedRows) -> np.ndarray:
    labels = block.labels
    if not block.header.series or isinstance(labels, words_lib.Words) or labels.ndim > 1:
        return known
    rows = np.column_stack([encode.series_of(block.words, block.header.series), labels])
    return label_ranges.openings(np.vstack([known, rows[_is_learnt(block)]]))


def _is_learnt(block: blocks.ParsedRows) -> np.ndarray:
    return blocks.is_labelled(block.labels) & (block.weights is None or block.weights > 0)


def _lookalikes(column: str, values: Iterable[str]) -> list[str]:
    """A warning if two values differ only in case, Unicode form or a final full stop."""
    first: dict[str, str] = {}
    for value in sorted(values):
        other = first.setdefault(unicodedata.normalize("NFKC", value).casefold().rstrip("."), value)
        if other != value:
            return [f"Warning: {column!r} has both {other!r} and {value!r}, taken as different."]
    return []


def _width(found: FirstPass, options: blocks.ReadOptions, one_pass: bool) -> tuple[int, int]:
    """The number of numeric columns, and the first one's index in a sparse format."""
    if not found.header.indexed:
        return found.width, 0
    # Without a first pass, index 0 could still come, so it keeps a column.
    width, first_index = found.width, int(not (one_pass or found.uses_index_zero))
    if options.num_features:
        from_zero = found.uses_index_zero and not one_pass and width <= options.num_features
        width = options.num_features + (not from_zero)
    return width - first_index, first_index


def _classes(
    name: str, found: FirstPass, options: blocks.ReadOptions, one_pass: bool
) -> tuple[tuple[str, ...] | None, str | None]:
    note = None
    if found.header.outputs and (options.classify or options.classes):
        raise errors.InputError(
            f"data.target names several columns ({found.header.target}), which must be numbers to "
            "predict, and not classes. Name one, or choose a loss such as squared."
        )
    if options.classes:
        names = [label.strip() for label in options.classes]
        if not found.word_labels:
            with contextlib.suppress(ValueError, OverflowError):
                names = [words_lib.name_number(float(label)) for label in names]
        classes: tuple[str, ...] | None = words_lib.sort_words(list(set(names)))
    else:
        classes, note = found.classes(options.classify)
    if classes is not None and len(classes) < 2:
        advice = "List them all in data.classes." if one_pass else "Check data.target."
        raise errors.InputError(
            f"{name} has only one class, {classes[0]!r}, in {found.header.target!r}. {advice}"
        )
    return classes, note
