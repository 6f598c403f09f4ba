"""Files as streams: finds them, parses them, surveys them and encodes them."""

import codecs
import collections
import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Sequence

from rolling_regret import chunks, errors
from rolling_regret.streams import amendments, asides, base, blocks, checks, formats, inputs, survey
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
    encoding: str | None = None,
    skip_rows: int = 0,
    missing: Sequence[str] = (),
    labels: str | os.PathLike[str] | None = None,
    weight: str | int | None = None,
    classify: bool | None = None,
    classes: Sequence[str] = (),
    num_features: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    cache: bool = True,
) -> base.Stream:
    """A file as a stream, in memory that does not depend on its length. Missing features are 0.

    Args:
        path: A file, a folder or glob of files that make one stream, or "-" for standard input.
        format: "csv", "libsvm", "yahoo", "arff", "parquet", "npz" or "idx". By default, detected.
        target: The label's column, by name or by position from 0; by default the last. In a
            multilabel or Yahoo file, the label to predict. Numeric columns "a,b" give labels of
            the shape `(n, 2)`.
        ignore: Columns to leave out.
        categorical: Columns to treat as categories, whatever they look like.
        header: Whether a CSV file has a header. By default, detected.
        decimal: A CSV file's decimal mark, "." or ",". By default, detected.
        encoding: A text file's encoding, by Python's name for it. By default, detected.
        skip_rows: The lines at the top of a text file that are no data.
        missing: The words or numbers for a missing value, in place of "NA", "?" and the like.
        labels: A second file that holds the labels, one for each row.
        weight: The column of sample weights. Chunks are then `(features, labels, weights)`.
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
    options = blocks.Options(
        target=None if target is None else str(target),
        ignore=_names(ignore),
        categorical=_names(categorical),
        header=header,
        decimal=decimal,
        encoding=encoding,
        skip_rows=skip_rows,
        missing=_names(missing),
        labels=None if labels is None else os.fspath(labels),
        weight=None if weight is None else str(weight),
        classify=classify,
        classes=_names(classes),
    )
    known = Known(classify, options.classes, num_features)
    source = open_files(os.fspath(path), format, options, known, seed if shuffle else None, cache)
    return source.stream.scaled("none", intercept=False)


@dataclasses.dataclass(frozen=True)
class Known:
    """What the user says about the data, in place of the survey's findings. See `read`.

    A resumed pipe also has the `layout` that it began with, and was `weighted` or not, as its next
    rows may show less.
    """

    classify: bool | None = None
    classes: tuple[str, ...] = ()
    num_features: int | None = None
    layout: columns.Columns | None = None
    weighted: bool | None = None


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
    if once and options.labels:
        raise errors.InputError("data.labels needs a file of features, and not a pipe.")
    if shuffle_seed is not None and (options.time or options.logged):
        raise errors.InputError("data.time and data.logged need the rows in order: do not shuffle.")
    _check(options, known)
    format_name = format_name or formats.detect(files[0], options).names[0]
    format = formats.named(format_name)
    label_files = _label_files(format, options)
    companions = [x for file in files for x in format.companions(file.path) if os.path.exists(x)]
    companions = [file.path for file in label_files] or companions
    digest = "" if once else inputs.digest([*(file.path for file in files), *companions])

    def parse() -> Iterator[blocks.ParsedRows]:
        parsed = _parsed(format, files, label_files, options)
        large = not once and sum(os.path.getsize(x.path) for x in files) >= cache_lib.LEAST_BYTES
        if not (cache and large and format.text):
            return parsed
        identity = ([os.path.abspath(file.path) for file in files], format_name, options)
        return cache_lib.cached(lambda: parsed, identity, digest)

    declared = bool(known.num_features and (known.classes or known.classify is False))
    one_pass = once or (declared and format.indexed and shuffle_seed is None)
    name = files[0].name if len(files) == 1 else path
    while True:
        try:
            found, parser = _survey(parse, one_pass, once, progress)
            break
        except blocks.LateKindError as late:
            if once or late.column in dict(options.late_kinds):
                raise
            kinds = (*options.late_kinds, (late.column, late.kind))
            options = dataclasses.replace(options, late_kinds=kinds)
    coder, notes = _encoder(name, found, known, options, one_pass)
    aside, aside_notes = asides.understood(found.of_asides, found.schema, found.rows, coder.classes)
    notes += tuple(aside_notes)
    if found.schema.target in files[0].partition and shuffle_seed is None:
        notes += (
            f"Warning: the label {found.schema.target!r} names the folders, so the rows come "
            "sorted by it. Set data.shuffle, or check data.target.",
        )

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
        len(found.schema.outputs) or None,
        coder.weighted,
    )
    about = (found.schema.target, coder.columns, digest, coder.counts, found.label_size())
    return base.Source(stream, format_name, *about, asides=aside)


def _label_files(format: formats.base.Format, options: blocks.Options) -> list[inputs.Input]:
    if options.labels is None:
        return []
    if not format.takes_labels:
        raise errors.InputError(f"data.labels does not apply to {format.names[0]} files.")
    files = inputs.find(options.labels)
    if files[0].once:
        raise errors.InputError("data.labels must be a file, and not a pipe.")
    return files


def _parsed(
    format: formats.base.Format,
    files: list[inputs.Input],
    label_files: list[inputs.Input],
    options: blocks.Options,
) -> Iterator[blocks.ParsedRows]:
    parsed: Iterator[blocks.ParsedRows]
    parsed = (block for block in format.read(files, options) if block.numbers.shape[0])
    if label_files and "idx" not in format.names:  # Which always reads two files.
        own = dataclasses.replace(
            options, ignore=(), categorical=(), skip_rows=0, late_kinds=(), is_label_file=True
        )
        own = dataclasses.replace(own, weight=None, time=(), logged=())
        labelled = formats.detect(label_files[0], own).read(label_files, own)
        parsed = amendments.joined(parsed, labelled, label_files[0].name)
    if options.missing:
        parsed = (amendments.without_placeholders(block, options.missing) for block in parsed)
    if options.unlabelled:
        parsed = map(amendments.with_zero_labels, parsed)
    return map(amendments.with_checked_weights, parsed)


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
    categories, category_notes = found.categories(options)
    guessed = found.word_labels and not (known.classify or options.legacy)
    seen = () if known.classes else classes or ()
    doubts = checks.of_totals(name, schema.target, found.rows, found.labelled, seen, guessed)
    notes = (*schema.notes, *found.notes, *class_notes, *category_notes, *doubts)
    left_out = set(found.words) - set(categories)
    order = schema.order and [column for column in schema.order if column not in left_out]
    layout = columns.Columns(width, schema.names, categories, order)
    if known.layout:
        _check_same_columns(name, known.layout, layout, found)
        layout = known.layout
    if layout.num_features < 1 and not options.logged:
        why = " ".join(notes)
        raise errors.InputError(f"{name} has no features beside its label. {why}".strip())
    full = found.entries >= _DENSE_SHARE * found.rows * layout.num_features
    dense = full or layout.num_features <= _WIDEST_ALWAYS_DENSE
    weighted = found.weighted if known.weighted is None else known.weighted
    coder = encoder.Encoder(layout, classes, first_index, dense, collections.Counter(), weighted)
    return coder, notes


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


def _check(options: blocks.Options, known: Known) -> None:
    if options.decimal is not None:
        errors.check_choice("data.decimal", options.decimal, ".,")
    if options.time[2:]:
        raise errors.InputError("data.time takes one column, or one of days and one of hours.")
    errors.check_count("data.skip_rows", options.skip_rows, least=0)
    try:
        "".encode(codecs.lookup(options.encoding or "utf-8").name)
    except LookupError as error:
        raise errors.InputError(
            f"data.encoding cannot be {options.encoding!r}. Use a name such as utf-8 or cp1252."
        ) from error
    if known.num_features is not None:
        errors.check_count("data.num_features", known.num_features)
        errors.check_number("data.num_features", known.num_features, below=blocks.MOST_FEATURES + 1)
    if known.classes and known.classify is False:
        raise errors.InputError("data.classes needs the hinge or the logistic loss.")


def _names(names: Sequence[object]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(map(str, names))
