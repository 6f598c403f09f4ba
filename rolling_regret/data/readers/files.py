"""Files as streams: finds them, parses them, infers their schema and encodes them."""

import codecs
import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rolling_regret._core import errors
from rolling_regret.data import digests, formats, infer, late_labels
from rolling_regret.data.batch import Batch, skip_rows
from rolling_regret.data.columns import Role
from rolling_regret.data.first_pass import FirstPass
from rolling_regret.data.readers import batching, cache, inputs, joining, parsed_rows, shuffle
from rolling_regret.data.schema import Schema
from rolling_regret.data.source import Source

_PIPE_SURVEY_ROWS = 100
# The options that apply to a second file of labels too.
_LABEL_FILE_OPTIONS = (
    *("target", "header", "decimal", "encoding", "missing", "labels", "classify", "classes"),
    *("id", "label_time"),
)

BlockReader = Callable[[], Iterator[parsed_rows.ParsedRows]]


class _Surveyed(NamedTuple):
    """Files after their first pass, which covered only the first rows if `one_pass`."""

    name: str
    format_name: str
    files: list[inputs.Input]
    options: parsed_rows.ReadOptions
    one_pass: bool
    survey: FirstPass
    read_blocks: BlockReader
    digests: digests.Digests


def open_files(
    options: parsed_rows.ReadOptions,
    schema: Schema | None = None,
    progress: Callable[[int], None] = lambda rows: None,
) -> Source:
    """Opens the files that `options.path` names as one source, after a first pass over them.

    Args:
        options: What the user said.
        schema: That of an earlier run, if any. Otherwise it is inferred.
        progress: Hears how many rows the first pass has read.
    """
    assert options.path
    files = formats.drop_companions(inputs.find(options.path))
    name = files[0].name if len(files) == 1 else options.path
    piped = any(file.once for file in files)
    _check_options(options, piped)
    options = options.model_copy(update={"is_resumed": schema is not None})
    format_name = options.format or formats.detect(files[0], options).names[0]
    format = formats.BY_NAME[format_name]
    is_declared = bool(options.num_features and (options.classes or options.classify is False))
    one_pass = piped or (is_declared and format.indexed and not options.shuffle)

    survey, read_blocks = _run_first_pass(format, files, options, one_pass, progress)
    if not survey.rows:
        raise errors.InputError(f"{name} has no rows of data.")
    on_disk = {}
    every_file = [*files, *_find_label_files(format, options)]
    if not (one_pass or any(file.is_frame for file in every_file)):
        on_disk = {file.path: file.size for file in every_file}
    surveyed = _Surveyed(
        name, format_name, files, options, one_pass, survey, read_blocks, digests.compute(on_disk)
    )
    if not survey.labelled and not (schema and schema.time and not one_pass):
        raise _make_unlabelled_error(surveyed)
    if schema:
        infer.check_same_columns(name, survey, schema)
    if options.label_time and not survey.header.names_of(Role.LABEL_TIME):
        raise errors.InputError(
            f"data.label_time: neither file has a column {options.label_time!r}."
        )
    return _make_source(surveyed, schema)


def _make_source(surveyed: _Surveyed, stored: Schema | None) -> Source:
    """Makes the source of surveyed files, with an inferred schema unless one is given."""
    schema = stored or _infer_schema(surveyed)
    survey = surveyed.survey
    options = surveyed.options
    needs_sorting = _needs_sorting(survey, schema)
    if needs_sorting and surveyed.one_pass:
        raise errors.InputError(
            f"Series that come through a pipe must be in order of time. {survey.times.disorder}."
        )
    counts = collections.Counter[str]()
    series_names: dict[float, str] = {}
    if schema.dense:
        feature_bytes = 8 * survey.rows * schema.num_features
    else:
        feature_bytes = 12 * survey.entries

    def batches_from(start: int) -> Iterator[Batch]:
        blocks = surveyed.read_blocks()
        if schema.patience and options.label_time:
            blocks = late_labels.blank_stragglers(blocks, schema.patience, counts)
        stream = batching.encode_blocks(schema, blocks, counts, series_names)
        if options.shuffle:
            stream = shuffle.shuffle(stream, feature_bytes + 24 * survey.rows, options.seed or 0)
        if needs_sorting:
            keyed = ((survey.times.rank(np.asarray(batch.time)), batch) for batch in stream)
            stream = shuffle.sort_by_keys(keyed, feature_bytes + 64 * survey.rows)
        return skip_rows(stream, start)

    source = Source(
        name=surveyed.name,
        schema=schema,
        length=None,
        batches_from=batches_from,
        notes=schema.notes,
        format=surveyed.format_name,
        counts=counts,
        piped=any(file.once for file in surveyed.files),
        files={file.name: file.size for file in surveyed.files},
        series_names=series_names,
    )
    if surveyed.one_pass:
        return source
    labels = _count_labels(surveyed, schema)
    if labels.waiting:
        note = f"The last {labels.waiting:,} labelled rows wait for earlier ones' labels."
        source = dataclasses.replace(source.take(labels.ready), notes=(*source.notes, note))
    return dataclasses.replace(
        source,
        length=labels.ready,
        digests=surveyed.digests,
        labelled=survey.labelled,
        new_categories=_find_new_categories(survey, schema),
        feeds=survey.feeds,
        usual_wait=survey.awaited.find_usual_wait(),
        waiting=labels.waiting,
        reopen=functools.partial(_make_source, surveyed),
    )


def _infer_schema(surveyed: _Surveyed) -> Schema:
    """Infers the schema, with what only whole files can tell."""
    survey = surveyed.survey
    if not survey.labelled:
        raise _make_unlabelled_error(surveyed)
    schema = infer.infer_schema(surveyed.name, survey, surveyed.options, surveyed.one_pass)
    if schema.target in surveyed.files[0].partition and not surveyed.options.shuffle:
        note = (
            f"Warning: the label {schema.target!r} names the folders, so the rows come sorted "
            "by it. Set data.shuffle, or check data.target."
        )
        schema = dataclasses.replace(schema, notes=(*schema.notes, note))
    if surveyed.one_pass:
        return schema
    schema = dataclasses.replace(schema, patience=survey.awaited.choose_patience(schema.dated))
    return dataclasses.replace(schema, ready=_count_labels(surveyed, schema).ready)


def _needs_sorting(survey: FirstPass, schema: Schema) -> bool:
    return bool(schema.series) and survey.times.descends


def _count_labels(surveyed: _Surveyed, schema: Schema) -> late_labels.LabelCounts:
    survey = surveyed.survey
    if not (schema.patience and surveyed.options.label_time):
        return late_labels.LabelCounts(survey.labelled, waiting=0)
    return survey.awaited.count(schema.patience, survey.times.clock, _needs_sorting(survey, schema))


def _find_new_categories(survey: FirstPass, schema: Schema) -> dict[str, list[str]]:
    new = {
        name: sorted(survey.words.get(name, set()).difference(known))
        for name, known in schema.categories.items()
    }
    return {name: words for name, words in new.items() if words}


def _make_unlabelled_error(surveyed: _Surveyed) -> errors.InputError:
    target = surveyed.survey.header.target
    if surveyed.survey.unpredicted:
        columns = errors.listing(map(repr, surveyed.options.logged))
        return errors.InputError(
            f"data.logged: every labelled row of {surveyed.name} lacks a prediction in {columns}."
        )
    return errors.InputError(f"{surveyed.name} has no row with a label in {target!r}.")


def _run_first_pass(
    format: formats.Format,
    files: list[inputs.Input],
    options: parsed_rows.ReadOptions,
    one_pass: bool,
    progress: Callable[[int], None],
) -> tuple[FirstPass, BlockReader]:
    """Surveys all blocks or just the first few, and also returns a way to read from the start."""
    piped = any(file.once for file in files)
    parse = _make_reader(format, files, options)
    parsed = parse()
    survey = FirstPass()
    head = []
    try:
        for block in parsed:
            survey.update(block)
            progress(survey.rows)
            if one_pass:
                head.append(block)
                if survey.labelled >= _PIPE_SURVEY_ROWS:
                    break
    except parsed_rows.LateKindError as late:
        if piped or late.column in dict(options.late_kinds):
            raise
        kinds = (*options.late_kinds, (late.column, late.kind))
        options = options.model_copy(update={"late_kinds": kinds})
        return _run_first_pass(format, files, options, one_pass, progress)
    unread = [itertools.chain(head, parsed)] if one_pass else []

    def read_blocks() -> Iterator[parsed_rows.ParsedRows]:
        if unread:
            return unread.pop()
        if piped:
            raise errors.InputError("A pipe can be read only once. Save it to a file first.")
        return parse()

    return survey, read_blocks


def _make_reader(
    format: formats.Format, files: list[inputs.Input], options: parsed_rows.ReadOptions
) -> BlockReader:
    """Returns a function that parses the files, through the cache where that pays."""
    label_files = _find_label_files(format, options)
    parse = functools.partial(_parse_files, format, files, label_files, options)
    piped = any(file.once for file in files)
    is_large = sum(file.size for file in files) >= cache.MIN_BYTES
    if options.cache and format.text and is_large and not piped:
        return cache.BlockCache(parse).read
    return parse


def _find_label_files(
    format: formats.Format, options: parsed_rows.ReadOptions
) -> list[inputs.Input]:
    if options.labels is None:
        return []
    if not format.takes_labels:
        raise errors.InputError(f"data.labels does not apply to {format.names[0]} files.")
    files = inputs.find(options.labels)
    if files[0].once:
        raise errors.InputError("data.labels must be a file, and not a pipe.")
    return files


def _parse_files(
    format: formats.Format,
    files: list[inputs.Input],
    label_files: list[inputs.Input],
    options: parsed_rows.ReadOptions,
) -> Iterator[parsed_rows.ParsedRows]:
    """Yields the blocks that have rows, joined to their labels and checked."""
    parsed: Iterator[parsed_rows.ParsedRows]
    parsed = (block for block in format.read(files, options) if block.size)
    if label_files and "idx" not in format.names:  # That format always reads two files.
        shared = {name: getattr(options, name) for name in _LABEL_FILE_OPTIONS}
        label_options = parsed_rows.ReadOptions(is_label_file=True, **shared)
        labels = formats.detect(label_files[0], label_options).read(label_files, label_options)
        join = joining.join_by_id if options.id else joining.join_by_position
        parsed = join(parsed, labels, label_files[0].name, options)
    placeholders = options.placeholders
    for block in parsed:
        block = batching.blank_placeholders(block, placeholders)
        if options.unlabelled:
            block = batching.add_zero_labels(block)
        batching.check_weights(block)
        yield block


def _check_options(options: parsed_rows.ReadOptions, piped: bool) -> None:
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
    if len(options.time) > 2:
        raise errors.InputError("data.time takes one column, or one of days and one of hours.")
    try:
        "".encode(codecs.lookup(options.encoding or "utf-8").name)
    except LookupError as error:
        raise errors.InputError(
            f"data.encoding cannot be {options.encoding!r}. Use a name such as utf-8 or cp1252."
        ) from error
    errors.check_number(
        "data.num_features", options.num_features or 0, below=parsed_rows.MAX_FEATURES + 1
    )
    if options.classes and options.classify is False:
        raise errors.InputError("data.classes needs the hinge or the logistic loss.")
