"""Files as streams: finds them, parses them, infers their schema and encodes them."""

import codecs
import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from rolling_regret._core import errors
from rolling_regret.data import formats, infer
from rolling_regret.data.batch import Batch, skip_rows
from rolling_regret.data.readers import blocks, cache, inputs, joining, shuffle, transforms
from rolling_regret.data.schema import Schema
from rolling_regret.data.source import Source

_PIPE_SURVEY_ROWS = 100

Parser = Callable[[], Iterator[blocks.ParsedRows]]


def open_files(
    options: blocks.ReadOptions,
    schema: Schema | None = None,
    progress: Callable[[int], None] = lambda rows: None,
) -> Source:
    """`schema` is that of an earlier run, if any. `progress` hears of the first pass's rows."""
    assert options.path
    files = formats.data_files(inputs.find(options.path))
    name, piped = files[0].name if len(files) == 1 else options.path, any(x.once for x in files)
    _check(options, piped)
    options = options.model_copy(update={"by_position": schema is not None})
    format_name = options.format or formats.detect(files[0], options).names[0]
    format = formats.BY_NAME[format_name]
    declared = bool(options.num_features and (options.classes or options.classify is False))
    one_pass = piped or (declared and format.indexed and not options.shuffle)
    found, parser = _first_pass(
        functools.partial(_parser, format, files), options, one_pass, piped, progress
    )
    if not found.labelled:
        what = (
            f"no row with a label in {found.header.target!r}" if found.rows else "no rows of data"
        )
        raise errors.InputError(f"{name} has {what}.")
    if schema:
        infer.check_same_columns(name, found, schema)
    else:
        schema = infer.infer_schema(name, found, options, one_pass)
        if schema.target in files[0].partition and not options.shuffle:
            note = (
                f"Warning: the label {schema.target!r} names the folders, so the rows come sorted "
                "by it. Set data.shuffle, or check data.target."
            )
            schema = dataclasses.replace(schema, notes=(*schema.notes, note))
    if options.label_time and not found.header.label_time:
        raise errors.InputError(
            f"data.label_time: neither file has a column {options.label_time!r}."
        )
    if (sorts := bool(schema.series) and found.times.descends) and one_pass:
        raise errors.InputError(
            f"Series that come through a pipe must be in order of time. {found.times.disorder}."
        )
    counts, series_names = collections.Counter[str](), dict[float, str]()

    def batches_from(start: int) -> Iterator[Batch]:
        stream = transforms.encoded(schema, parser(), counts, series_names)
        size = 8 * found.rows * schema.num_features if schema.dense else 12 * found.entries
        if options.shuffle:
            stream = shuffle.shuffled(stream, size + 24 * found.rows, options.seed or 0)
        if sorts:
            keyed = ((found.times.ranks(np.asarray(batch.time)), batch) for batch in stream)
            stream = shuffle.in_order(keyed, size + 64 * found.rows)
        return skip_rows(stream, start)

    source = Source(
        name=name,
        schema=schema,
        length=None if one_pass else found.labelled,
        batches_from=batches_from,
        notes=schema.notes,
        format=format_name,
        counts=counts,
        piped=piped,
        files={x.name: x.size for x in files},
        series_names=series_names,
    )
    # Rows are learnt in order, so those after a label that is still to come wait for the next run.
    if not (one_pass or sorts) and (settled := found.awaited.settled(found.times.clock)):
        note = f"The last {found.labelled - settled:,} labelled rows wait for earlier ones' labels."
        source = dataclasses.replace(source.take(settled), notes=(*source.notes, note))
    return source


def _parser(
    format: formats.Format, files: list[inputs.Input], options: blocks.ReadOptions
) -> Parser:
    """It goes through the cache, where that pays."""
    parse = functools.partial(_parsed, format, files, _label_files(format, options), options)
    is_large = not any(x.once for x in files) and sum(x.size for x in files) >= cache.LEAST_BYTES
    return cache.cached(parse) if options.cache and format.text and is_large else parse


def _label_files(format: formats.Format, options: blocks.ReadOptions) -> list[inputs.Input]:
    if options.labels is None:
        return []
    if not format.takes_labels:
        raise errors.InputError(f"data.labels does not apply to {format.names[0]} files.")
    files = inputs.find(options.labels)
    if files[0].once:
        raise errors.InputError("data.labels must be a file, and not a pipe.")
    return files


def _parsed(
    format: formats.Format,
    files: list[inputs.Input],
    label_files: list[inputs.Input],
    options: blocks.ReadOptions,
) -> Iterator[blocks.ParsedRows]:
    parsed: Iterator[blocks.ParsedRows]
    parsed = (block for block in format.read(files, options) if block.numbers.shape[0])
    if label_files and "idx" not in format.names:  # Which always reads two files.
        shared = (
            "target",
            "header",
            "decimal",
            "encoding",
            "missing",
            "labels",
            "classify",
            "classes",
            "id",
            "label_time",
        )
        own = blocks.ReadOptions(is_label_file=True, **{x: getattr(options, x) for x in shared})
        labelled = formats.detect(label_files[0], own).read(label_files, own)
        join = joining.by_id if options.id else joining.by_position
        parsed = join(parsed, labelled, label_files[0].name, options)
    if placeholders := options.placeholders:
        parsed = (transforms.without_placeholders(block, placeholders) for block in parsed)
    if options.unlabelled:
        parsed = map(transforms.with_zero_labels, parsed)
    return map(transforms.with_checked_weights, parsed)


def _first_pass(
    parser_for: Callable[[blocks.ReadOptions], Parser],
    options: blocks.ReadOptions,
    one_pass: bool,
    piped: bool,
    progress: Callable[[int], None],
) -> tuple[infer.FirstPass, Parser]:
    """The totals of all blocks or just the first few, and a way to read from the start."""
    parse = parser_for(options)
    found, parsed, head = infer.FirstPass(), parse(), []
    try:
        for block in parsed:
            found = found.including(block)
            progress(found.rows)
            if one_pass:
                head.append(block)
                if found.labelled >= _PIPE_SURVEY_ROWS:
                    break
    except blocks.LateKindError as late:
        if piped or late.column in dict(options.late_kinds):
            raise
        kinds = (*options.late_kinds, (late.column, late.kind))
        return _first_pass(
            parser_for, options.model_copy(update={"late_kinds": kinds}), one_pass, piped, progress
        )
    unread = [itertools.chain(head, parsed)] if one_pass else []

    def parser() -> Iterator[blocks.ParsedRows]:
        if piped and not unread:
            raise errors.InputError("A pipe can be read only once. Save it to a file first.")
        return unread.pop() if unread else parse()

    return found, parser


def _check(options: blocks.ReadOptions, piped: bool) -> None:
    if piped and options.shuffle:
        raise errors.InputError("A pipe cannot be shuffled, as it may never end. Use a file.")
    if piped and options.labels:
        raise errors.InputError("data.labels needs a file of features, and not a pipe.")
    if options.shuffle and (options.time or options.logged or any(options.lags)):
        raise errors.InputError(
            "data.time, data.logged and data.lags need the rows in order: do not shuffle."
        )
    errors.check_choice("data.format", options.format or "csv", sorted(formats.BY_NAME))
    errors.check_choice("data.decimal", options.decimal or ".", ".,")
    for key in ("series", "label_time"):
        if getattr(options, key) and not options.time:
            raise errors.InputError(f"data.{key} needs the rows' own times, in data.time.")
    if options.time[2:]:
        raise errors.InputError("data.time takes one column, or one of days and one of hours.")
    try:
        "".encode(codecs.lookup(options.encoding or "utf-8").name)
    except LookupError as error:
        raise errors.InputError(
            f"data.encoding cannot be {options.encoding!r}. Use a name such as utf-8 or cp1252."
        ) from error
    errors.check_number(
        "data.num_features", options.num_features or 0, below=blocks.MOST_FEATURES + 1
    )
    if options.classes and options.classify is False:
        raise errors.InputError("data.classes needs the hinge or the logistic loss.")
