"""Infers a schema from a first pass: the width, the categories, the classes and the products."""

import contextlib
import dataclasses
import typing
from collections.abc import Iterable

from rolling_regret._core import errors
from rolling_regret.data import (
    clock_inference,
    fill_values,
    label_kinds,
    logged,
    plausibility,
)
from rolling_regret.data.columns import Column, Kind, Role
from rolling_regret.data.first_pass import FirstPass
from rolling_regret.data.readers import parsed_rows
from rolling_regret.data.readers.parsed_rows import ReadOptions
from rolling_regret.data.schema import (
    CALENDAR_SIZES,
    TOTAL_WORDS,
    WIDEST_ALWAYS_DENSE,
    DerivedFeatures,
    Label,
    Schema,
)
from rolling_regret.data.words import fold, merge_spellings, name_number, sort_words

_MIN_IDENTIFIERS = 20  # Fewer distinct words are categories, even if none recurs.
_MIN_DENSE_SHARE = 0.1
_MAX_ONE_HOT_SERIES = 256
_MAX_LOOKALIKES = 5
# `Label` describes the first two, and the others are done with once the rows are parsed.
_ROLES_NOT_STORED = (Role.TARGET, Role.WEIGHT, Role.ID, Role.CATEGORICAL)


def infer_schema(name: str, survey: FirstPass, options: ReadOptions, one_pass: bool) -> Schema:
    """Returns the schema that a first pass calls for, with notes on what was found and decided.

    Args:
        name: The data's name, for messages.
        survey: The first pass.
        options: What the user said.
        one_pass: The pass covered only the first rows, as the stream is read only once.
    """
    header = survey.header
    width, first_index = _infer_width(survey, options, one_pass)
    categories, category_notes = _infer_categories(survey)
    fills, fill_notes = fill_values.infer(survey.sample, header, may_guess=not options.missing)
    label = _infer_label(name, survey, options, one_pass)
    doubts = plausibility.check_label_counts(
        name,
        header.target,
        survey.rows,
        # Where labels have times, the rows without one are only waiting.
        survey.rows if options.label_time else survey.labelled + survey.unpredicted,
        classes=() if options.classes else label.classes or (),
        is_guess=survey.word_labels and not options.classify,
    )
    schema = Schema(
        width,
        _list_columns(survey, categories, fills),
        label,
        rows=None if one_pass else survey.labelled,
        missing_words=options.missing_words(has_nulls=header.has_nulls),
        first_index=first_index,
        leak=survey.leak,
    )
    derived = DerivedFeatures(
        calendar=options.calendar,
        cross=_resolve_cross(schema, options),
        lags=tuple(filter(None, options.lags)),
        hash_bits=options.hash_bits,
    )
    schema = dataclasses.replace(schema, derived=derived)
    schema, time_notes = clock_inference.add_clock(schema, survey.times, header, options)
    deployed, log_notes = logged.infer_models(survey.logs, header, label.classes)

    notes = [*header.notes, *survey.notes]
    notes += _warn_of_lookalikes(header.target, label.classes or ())
    notes += category_notes
    notes += fill_notes
    notes += [f"Features from {title}: {size:,}." for title, size in schema.derived_sizes.items()]
    notes += doubts
    if not (schema.num_features or options.logged):
        why = " ".join(notes)
        raise errors.InputError(f"{name} has no features beside its label. {why}".strip())
    is_full = survey.entries >= _MIN_DENSE_SHARE * survey.rows * schema.num_features
    return dataclasses.replace(
        schema,
        deployed=deployed,
        dense=is_full or schema.num_features <= WIDEST_ALWAYS_DENSE,
        notes=(*notes, *time_notes, *log_notes),
    )


def check_same_columns(name: str, survey: FirstPass, schema: Schema) -> None:
    """Requires rows that the schema of an earlier run can take."""
    header = survey.header
    same_width = header.indexed or schema.width == survey.width
    same_names = tuple(schema.names or ()) == header.numeric_names
    needed_words = {*schema.categories, *schema.hashed}
    has_words = needed_words <= {*survey.words, *header.names_of(Role.HASHED)}
    if not (same_names and same_width and has_words):
        was = errors.listing(schema.order or [f"{schema.width} unnamed"], 20)
        has = errors.listing(header.names_of(Role.FEATURE) or [f"{survey.width} unnamed"], 20)
        raise errors.InputError(
            f"{name} has the columns {has}, but began with {was}. New rows need the same "
            "header, and numbers in the same columns. To start again, add --overwrite."
        )


def _infer_width(survey: FirstPass, options: ReadOptions, one_pass: bool) -> tuple[int, int]:
    """Returns the number of numeric columns, and the first one's index in a sparse format."""
    if not survey.header.indexed:
        return survey.width, 0
    # Without a whole first pass, index 0 could still come, so it keeps a column.
    first_index = 0 if one_pass or survey.uses_index_zero else 1
    if not options.num_features:
        end = survey.width
    elif survey.uses_index_zero and not one_pass and survey.width <= options.num_features:
        end = options.num_features
    else:
        end = options.num_features + 1
    return end - first_index, first_index


def _infer_categories(survey: FirstPass) -> tuple[dict[str, tuple[str, ...]], list[str]]:
    """Returns the categories of each word column that is no identifier, and notes on them all."""
    header = survey.header
    asked = header.names_of(Role.CATEGORICAL, Role.SERIES)
    categories = {}
    notes = []
    for name, spellings in survey.words.items():
        words = merge_spellings(spellings)
        if name in header.names_of(Role.SERIES) and len(words) > _MAX_ONE_HOT_SERIES:
            notes.append(
                f"{name!r} has over {_MAX_ONE_HOT_SERIES} series, so the model tells them apart "
                "by their own lags. For a weight of its own for each, name it in data.hashed."
            )
            notes += _warn_of_lookalikes(name, words)
            continue
        totals = [word for word in words if word.lower() in TOTAL_WORDS]
        if totals:
            notes.append(f"Warning: {name!r} has {min(totals)!r}. Remove any row of totals.")
        too_many = len(spellings) > parsed_rows.MAX_CATEGORIES
        if too_many and name in asked:
            raise errors.InputError(
                f"data.categorical: {name!r} has more than {parsed_rows.MAX_CATEGORIES:,} values, "
                "which is the limit. Name it in data.hashed instead, or in data.ignore."
            )
        mostly_new = len(words) >= _MIN_IDENTIFIERS and len(words) > survey.filled[name] / 2
        if too_many or (mostly_new and name not in (*asked, *header.declared)):
            count = f"{min(len(words), parsed_rows.MAX_CATEGORIES):,} different values or more"
            notes.append(
                f"Left out {name!r}: with {count}, it looks like an identifier. To use it, "
                "name it in data.hashed, or in data.text if it holds sentences."
            )
        elif words:
            notes.append(f"One-hot encoded {name!r}: {len(words):,} categories.")
            notes += _warn_of_lookalikes(name, words)
            categories[name] = sort_words(words)
    return categories, notes


def _list_columns(
    survey: FirstPass, categories: dict[str, tuple[str, ...]], fills: dict[str, tuple[float, ...]]
) -> tuple[Column, ...] | None:
    """Returns the columns to store, with what was found of each. Identifiers are left out."""
    if survey.header.columns is None:
        return None
    columns = []
    for column in survey.header.columns:
        is_word_feature = column.role == Role.FEATURE and column.kind == Kind.WORD
        if is_word_feature and column.name in survey.words:
            if column.name in categories:
                columns.append(dataclasses.replace(column, categories=categories[column.name]))
        elif column.role == Role.FEATURE and column.name in fills:
            columns.append(dataclasses.replace(column, fill_values=fills[column.name]))
        elif column.role == Role.HASHED:
            columns.append(dataclasses.replace(column, id_type=survey.id_types.get(column.name)))
        elif column.role not in _ROLES_NOT_STORED:
            columns.append(column)
    is_array = survey.width and not survey.header.numeric_names  # Its labels' file has names.
    return None if is_array else tuple(columns)


def _infer_label(name: str, survey: FirstPass, options: ReadOptions, one_pass: bool) -> Label:
    header = survey.header
    if header.outputs and (options.classify or options.classes):
        raise errors.InputError(
            f"data.target names several columns ({header.target}), which must be numbers to "
            "predict, and not classes. Name one, or choose a loss such as squared."
        )
    classes = None
    note = None
    if options.classes:
        classes = _respell_classes(options.classes, survey.word_labels)
    elif not header.outputs:
        classes, note = _infer_classes(survey, options.classify)
        if classes:
            classes = logged.complete_classes(survey.logs, header, classes, survey.word_labels)
    if classes is not None and len(classes) < 2:
        advice = "Check data.target; or if the others are yet to come, list all in data.classes."
        if one_pass:
            advice = "List them all in data.classes."
        raise errors.InputError(
            f"{name} has only one class, {classes[0]!r}, in {header.target!r}. {advice}"
        )
    return Label(
        name=header.target,
        classes=classes,
        outputs=len(header.outputs) or None,
        weighted=survey.weighted,
        size=None,
        note=note,
    )


def _respell_classes(given: Iterable[str], word_labels: bool) -> tuple[str, ...]:
    """Sorts the user's classes, spelt as the labels are once they have been parsed."""
    names = [name.strip() for name in given]
    if not word_labels:
        with contextlib.suppress(ValueError, OverflowError):
            names = [name_number(float(name)) for name in names]
    return sort_words(merge_spellings(names))


def _infer_classes(
    survey: FirstPass, classify: bool | None
) -> tuple[tuple[str, ...] | None, str | None]:
    """Returns the sorted class names, or None for numbers; and why, if that had to be judged."""
    target = survey.header.target
    if survey.word_labels and classify is False:
        examples = errors.listing(sorted(map(str, survey.labels)), 3)
        raise errors.InputError(
            f"The labels in {target!r} are words ({examples}), which need the hinge or "
            "logistic loss. If that is the wrong column, set data.target."
        )
    note = None
    if classify is None and survey.header.quantity and len(survey.labels) > 2:
        classify = False
    if classify is None and not survey.word_labels:
        counts = typing.cast(dict[float, int], survey.labels)
        classify, note = label_kinds.are_classes(target, counts)
    if classify is False:
        return None, note
    if len(survey.labels) > parsed_rows.MAX_CLASSES:
        raise errors.InputError(
            f"{target!r} has more than {parsed_rows.MAX_CLASSES:,} classes, which is the limit. "
            "Check data.target, or use the squared loss for numbers."
        )
    names = [x if isinstance(x, str) else name_number(x) for x in survey.labels]
    return sort_words(merge_spellings(names)), note


def _resolve_cross(schema: Schema, options: ReadOptions) -> tuple[tuple[str, ...], ...]:
    """Finds the factors of each product, such as "hour*weekday", among columns and calendar."""
    for part in options.calendar:
        errors.check_choice("data.calendar", part, CALENDAR_SIZES)
    if options.calendar and not schema.time:
        raise errors.InputError("data.calendar needs the column of times, in data.time.")
    # A part of the calendar comes before a column of its name only if it is asked for.
    factors = {part: f"@{part}" for part in CALENDAR_SIZES if schema.time}
    for name in (*(schema.names or ()), *schema.categories, *schema.hashed):
        factors[name.strip().casefold()] = name
    factors |= {part: f"@{part}" for part in options.calendar}
    products = []
    for product in options.cross:
        names = [name.strip().casefold() for name in product.split("*")]
        if len(names) < 2:
            raise errors.InputError(f"data.cross takes products such as a*b, not {product!r}.")
        for name in names:
            if name not in factors:
                raise errors.InputError(
                    f"data.cross: {name!r} is no column of numbers, categories or hashed "
                    f"identifiers, and no part of a time.{errors.suggestion(name, factors)}"
                )
        products.append(tuple(factors[name] for name in names))
    return tuple(dict.fromkeys(products))


def _warn_of_lookalikes(column: str, values: Iterable[str]) -> list[str]:
    """Returns a warning that names the values which differ only in case or a final full stop."""
    first_spellings: dict[str, str] = {}
    pairs = []
    for value in sorted(values):
        other = first_spellings.setdefault(fold(value).casefold().rstrip("."), value)
        if other != value:
            pairs.append(f"both {other!r} and {value!r}")
    if not pairs:
        return []
    return [
        f"Warning: {column!r} has {errors.listing(pairs, _MAX_LOOKALIKES)}, taken as different."
    ]
