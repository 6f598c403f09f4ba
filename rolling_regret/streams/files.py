"""Files as streams: finds them, parses them, surveys them and encodes them."""

import collections
import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Sequence

from rolling_regret import chunks, errors
from rolling_regret.streams import base, blocks, formats, inputs, survey
from rolling_regret.streams import cache as cache_lib
from rolling_regret.streams import shuffle as shuffle_lib
from rolling_regret.streams.features import columns, encoder

_WIDEST_ALWAYS_DENSE = 1024
_DENSE_SHARE = 0.1
_PIPE_SURVEY_ROWS = 100

Parser = Callable[[], Iterator[blocks.ParsedRows]]


def read(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    target: str | int | None = None,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    header: bool | None = None,
    decimal: str | None = None,
    classify: bool | None = None,
    classes: Sequence[str] = (),
    num_features: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    cache: bool = True,
) -> base.Stream:
    """A file as a stream, in memory that does not depend on its length. Missing features are 0.

    Args:
        path: A file, a glob of files that make one stream, or "-" for standard input.
        format: "csv", "libsvm", "yahoo", "arff", "parquet", "npz" or "idx". By default, detected.
        target: The label's column, by name or by position from 0; by default the last. In a
            multilabel or Yahoo file, the label to predict.
        ignore: Columns to leave out.
        categorical: Columns to treat as categories, whatever they look like.
        header: Whether a CSV file has a header. By default, detected.
        decimal: A CSV file's decimal mark, "." or ",". By default, detected.
        classify: Whether the labels are classes. By default, words and up to 50 whole numbers are.
        classes: All the classes. With `num_features`, this spares a sparse file its first pass.
        num_features: The largest index of a sparse format.
        shuffle: Give the samples in a random order.
        seed: Chooses that order.
        cache: Keep a large text file's parsed form under `~/.cache/rolling_regret`.

    >>> _ = open("pets.csv", "w").write("kg,coat,pet\\n4,long,cat\\n30,short,dog\\n")
    >>> stream = rr.streams.read("pets.csv")
    >>> stream.classes, stream.arrays()[0].tolist()
    (('cat', 'dog'), [[4.0, 1.0, 0.0], [30.0, 0.0, 1.0]])
    """
    name = None if target is None else str(target)
    options = blocks.Options(name, _names(ignore), _names(categorical), header, decimal)
    known = Known(classify, _names(classes), num_features)
    source = open_files(os.fspath(path), format, options, known, seed if shuffle else None, cache)
    return source.stream.scaled("none", intercept=False)


@dataclasses.dataclass(frozen=True)
class Known:
    """What the user says about the data, in place of the survey's findings. See `read`.

    A resumed pipe also has the `layout` that it began with, as its next rows may show less.
    """

    classify: bool | None = None
    classes: tuple[str, ...] = ()
    num_features: int | None = None
    layout: columns.Columns | None = None


def open_files(
    path: str,
    format_name: str | None,
    options: blocks.Options,
    known: Known,
    shuffle_seed: int | None,
    cache: bool,
    progress: Callable[[int], None] = lambda rows: None,
) -> base.Source:
    """`read`, with missing values left as NaN. `progress` hears of the first pass's rows."""
    files = formats.data_files(inputs.find(path))
    once = any(file.once for file in files)
    if once and shuffle_seed is not None:
        raise errors.InputError("A pipe cannot be shuffled, as it may never end. Use a file.")
    _check(options, known)
    format_name = format_name or formats.detect(files[0]).names[0]
    format = formats.named(format_name)
    companions = [x for file in files for x in format.companions(file.path) if os.path.exists(x)]
    digest = "" if once else inputs.digest([*(file.path for file in files), *companions])

    def parse() -> Iterator[blocks.ParsedRows]:
        parsed = (block for block in format.read(files, options) if block.numbers.shape[0])
        large = not once and sum(os.path.getsize(x.path) for x in files) >= cache_lib.LEAST_BYTES
        if not (cache and large and format.text):
            return parsed
        identity = ([os.path.abspath(file.path) for file in files], format_name, options)
        return cache_lib.cached(lambda: parsed, identity, digest)

    declared = bool(known.num_features and (known.classes or known.classify is False))
    one_pass = once or (declared and format.indexed and shuffle_seed is None)
    name = files[0].name if len(files) == 1 else path
    found, parser = _survey(parse, one_pass, once, progress)
    coder, notes = _encoder(name, found, known, options, one_pass)

    def chunks_from(start: int) -> Iterator[chunks.Chunk]:
        stream = coder.encode(parser())
        if shuffle_seed is not None:
            size = (
                8 * found.rows * coder.columns.num_features if coder.dense else 12 * found.entries
            )
            stream = shuffle_lib.shuffled(stream, size + 24 * found.rows, shuffle_seed)
        return base.skipped(stream, start)

    stream = base.Stream(
        name,
        coder.columns.num_features,
        coder.classes,
        None if one_pass else found.labelled,
        chunks_from,
        notes,
    )
    about = (found.schema.target, coder.columns, digest, coder.counts, found.label_size())
    return base.Source(stream, format_name, *about)


def _survey(
    parse: Parser, one_pass: bool, once: bool, progress: Callable[[int], None]
) -> tuple[survey.Survey, Parser]:
    """The survey of all blocks or just the first few, and a way to read from the start."""
    found, parsed, head = survey.Survey(), parse(), []
    for block in parsed:
        found = found.including(block)
        progress(found.rows)
        if one_pass:
            head.append(block)
            if found.labelled >= _PIPE_SURVEY_ROWS:
                break
    unread = [itertools.chain(head, parsed)] if one_pass else []

    def parser() -> Iterator[blocks.ParsedRows]:
        if once and not unread:
            raise errors.InputError("A pipe can be read only once. Save it to a file first.")
        return unread.pop() if unread else parse()

    return found, parser


def _encoder(
    name: str, found: survey.Survey, known: Known, options: blocks.Options, one_pass: bool
) -> tuple[encoder.Encoder, tuple[str, ...]]:
    """The encoder that the survey calls for, and the notes on what was found and decided."""
    schema = found.schema
    if not found.labelled:
        what = f"no row with a label in {schema.target!r}" if found.rows else "no rows of data"
        raise errors.InputError(f"{name} has {what}.")
    classes, class_notes = _classes(name, found, known, one_pass)
    width, first_index = found.width, 0
    if schema.indexed:
        # Without a first pass, index 0 could still come, so it keeps a column.
        first_index = int(not (one_pass or found.uses_index_zero))
        if known.num_features:
            from_zero = found.uses_index_zero and not one_pass and width <= known.num_features
            width = known.num_features + (not from_zero)
        width -= first_index
    categories, category_notes = found.categories(options.categorical)
    notes = (*schema.notes, *found.notes, *class_notes, *category_notes)
    left_out = set(found.words) - set(categories)
    order = schema.order and [column for column in schema.order if column not in left_out]
    layout = columns.Columns(width, schema.names, categories, order)
    if known.layout:
        _check_same_columns(name, known.layout, layout, found)
        layout = known.layout
    if layout.num_features < 1:
        why = " ".join(notes)
        raise errors.InputError(f"{name} has no features beside its label. {why}".strip())
    full = found.entries >= _DENSE_SHARE * found.rows * layout.num_features
    dense = full or layout.num_features <= _WIDEST_ALWAYS_DENSE
    return encoder.Encoder(layout, classes, first_index, dense, collections.Counter()), notes


def _check_same_columns(
    name: str, before: columns.Columns, now: columns.Columns, found: survey.Survey
) -> None:
    same_width = found.schema.indexed or before.width == now.width
    if before.names != now.names or not same_width or set(before.categories) - set(found.words):
        was, has = (errors.listing(x.order or [f"{x.width} unnamed"], 20) for x in (before, now))
        raise errors.InputError(
            f"{name} has the columns {has}, but began with {was}. Each batch needs the same "
            "header, and numbers in the same columns."
        )


def _classes(
    name: str, found: survey.Survey, known: Known, one_pass: bool
) -> tuple[tuple[str, ...] | None, list[str]]:
    notes: list[str] = []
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


def _check(options: blocks.Options, known: Known) -> None:
    if options.decimal is not None:
        errors.check_choice("data.decimal", options.decimal, ".,")
    if known.num_features is not None:
        errors.check_count("data.num_features", known.num_features)
        errors.check_number("data.num_features", known.num_features, below=blocks.MOST_FEATURES + 1)
    if known.classes and known.classify is False:
        raise errors.InputError("data.classes needs the hinge or the logistic loss.")


def _names(names: Sequence[object]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(map(str, names))
