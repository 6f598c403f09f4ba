"""Decides a stream's features and classes, from its survey and from what the user says."""

import contextlib
import dataclasses

from rolling_regret._core import errors
from rolling_regret.streams import base, blocks, checks, survey
from rolling_regret.streams.features import columns, derived

WIDEST_ALWAYS_DENSE = 1024
_DENSE_SHARE = 0.1


@dataclasses.dataclass(frozen=True)
class Known:
    """What the user says about the data, in place of the survey's findings. See `read`.

    A resumed stream also has the `origin` that it began with, as its next rows may show less, or
    more. With `lags`, a stream needs no other features.
    """

    classify: bool | None = None
    classes: tuple[str, ...] = ()
    num_features: int | None = None
    hash_bits: int = derived.HASH_BITS
    calendar: tuple[str, ...] = ()
    cross: tuple[str, ...] = ()
    lags: tuple[int | str, ...] = ()
    origin: base.Origin | None = None


def origin_of(
    name: str, found: survey.Survey, known: Known, options: blocks.Options, one_pass: bool
) -> base.Origin:
    """What the survey calls for, with notes on what was found and decided."""
    schema = found.schema
    if not found.labelled:
        what = f"no row with a label in {schema.target!r}" if found.rows else "no rows of data"
        raise errors.InputError(f"{name} has {what}.")
    width, first_index = _width(found, known, one_pass)
    categories, category_notes = found.categories(options)
    left_out = set(found.words) - set(categories)
    order = schema.order and [column for column in schema.order if column not in left_out]
    layout = columns.Columns(width, schema.names, categories, order)
    if before := known.origin:
        _check_same_columns(name, columns.Columns.from_json(before.columns), layout, found)
        if before.extents:
            return before
        known = dataclasses.replace(
            known, classify=bool(before.classes), classes=before.class_names or ()
        )
    classes, class_notes = _classes(name, found, known, one_pass)
    guessed = found.word_labels and not (known.classify or options.legacy)
    seen = () if known.classes else classes or ()
    doubts = checks.of_totals(name, schema.target, found.rows, found.labelled, seen, guessed)
    layout = (
        columns.Columns.from_json(before.columns) if before else _derived(layout, schema, known)
    )
    sizes = layout.derived.blocks.items() if layout.derived else ()
    made = [f"Features from {what}: {size:,}." for what, size in sizes]
    notes = [*schema.notes, *found.notes, *class_notes, *category_notes, *made, *doubts]
    if layout.num_features < 1 and not (options.logged or known.lags):
        why = " ".join(notes)
        raise errors.InputError(f"{name} has no features beside its label. {why}".strip())
    full = found.entries >= _DENSE_SHARE * found.rows * layout.num_features
    return base.Origin(
        columns=layout.to_json(),
        classes=list(classes) if classes else None,
        label_size=before.label_size if before else found.label_size(),
        weighted=before.weighted if before else found.weighted,
        first_index=first_index,
        dense=full or layout.num_features <= WIDEST_ALWAYS_DENSE,
        notes=notes,
    )


def _width(found: survey.Survey, known: Known, one_pass: bool) -> tuple[int, int]:
    """The number of numeric columns, and the first one's index in a sparse format."""
    if not found.schema.indexed:
        return found.width, 0
    # Without a first pass, index 0 could still come, so it keeps a column.
    width, first_index = found.width, int(not (one_pass or found.uses_index_zero))
    if known.num_features:
        from_zero = found.uses_index_zero and not one_pass and width <= known.num_features
        width = known.num_features + (not from_zero)
    return width - first_index, first_index


def _derived(layout: columns.Columns, schema: blocks.Schema, known: Known) -> columns.Columns:
    sizes = dict.fromkeys(layout.names or (), 1)
    sizes |= {name: len(categories) for name, categories in layout.categories.items()}
    products = [[product] for product in known.cross]
    calendar = list(dict.fromkeys(known.calendar))
    asked = derived.Derived(schema.hashed, schema.text, known.hash_bits, calendar, products, [])
    found = derived.planned(asked, sizes, bool(schema.time))
    return dataclasses.replace(
        layout, derived=found, time=schema.time, time_forms=schema.time_forms
    )


def _check_same_columns(
    name: str, before: columns.Columns, now: columns.Columns, found: survey.Survey
) -> None:
    same_width = found.schema.indexed or before.width == now.width
    if before.names != now.names or not same_width or set(before.categories) - set(found.words):
        was, has = (errors.listing(x.order or [f"{x.width} unnamed"], 20) for x in (before, now))
        raise errors.InputError(
            f"{name} has the columns {has}, but began with {was}. New rows need the same "
            "header, and numbers in the same columns."
        )


def _classes(
    name: str, found: survey.Survey, known: Known, one_pass: bool
) -> tuple[tuple[str, ...] | None, list[str]]:
    notes: list[str] = []
    if found.schema.outputs and (known.classify or known.classes):
        raise errors.InputError(
            f"data.target names several columns ({found.schema.target}), which must be numbers to "
            "predict, and not classes. Name one, or choose a loss such as squared."
        )
    if known.classes:
        names = [label.strip() for label in known.classes]
        if not found.word_labels:
            with contextlib.suppress(ValueError, OverflowError):
                names = [columns.number_label(float(label)) for label in names]
        classes: tuple[str, ...] | None = columns.sorted_labels(list(set(names)))
    else:
        classes, notes = found.classes(known.classify)
    if classes is not None and len(classes) < 2:
        advice = "List them all in data.classes." if one_pass else "Check data.target."
        raise errors.InputError(
            f"{name} has only one class, {classes[0]!r}, in {found.schema.target!r}. {advice}"
        )
    return classes, notes
