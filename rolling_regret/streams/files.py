"""Files as streams: finds them, parses them, surveys them and encodes them."""

import codecs
import collections
import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from rolling_regret._core import chunks, errors
from rolling_regret.streams import (
    amendments,
    asides,
    base,
    blocks,
    formats,
    growth,
    inputs,
    layouts,
    shuffle,
    survey,
)
from rolling_regret.streams import cache as cache_lib
from rolling_regret.streams.features import columns, derived, encoder
from rolling_regret.streams.layouts import Known

_PIPE_SURVEY_ROWS = 100

Parser = Callable[[], Iterator[blocks.ParsedRows]]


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
    once, origin = any(file.once for file in files), known.origin
    _check(options, known, once, shuffled=shuffle_seed is not None)
    format_name = format_name or formats.detect(files[0], options).names[0]
    format = formats.named(format_name)
    label_files = _label_files(format, options)
    companions = [x for file in files for x in format.companions(file.path) if os.path.exists(x)]
    companions_found = label_files or list(map(inputs.Input, companions))
    before = origin.extents if origin else []
    now = None if once else growth.measured([*files, *companions_found], before, format.text)
    name = files[0].name if len(files) == 1 else path
    job = _Job(name, format, files, label_files, options, known, shuffle_seed, progress)
    in_order = shuffle_seed is None and not companions_found
    if now is None:
        return _opened(job, None, format_name)
    grew = bool(origin and in_order and now.kept)
    if origin and before and not (grew or now.extents == before or origin.has_checksum):
        raise base.changed(name)
    source = None
    if origin and origin.rows and grew:
        with contextlib.suppress(errors.InputError):  # The whole of it may yet make sense.
            source = _opened_after(job, origin, now, format_name)
    large = sum(x.size for x in now.extents) >= cache_lib.LEAST_BYTES
    source = source or _opened(
        job, now.digest if cache and large and format.text else None, format_name
    )
    # Bytes do not show that a file which was written anew begins as it did, but its rows can.
    by_rows = shuffle_seed is None and not (now.are_text and in_order) and format_name != "idx"
    by_rows = origin.has_checksum if origin and before else by_rows
    assert source.origin
    about = dataclasses.replace(source.origin, extents=now.extents, has_checksum=by_rows)
    return dataclasses.replace(source, digest=now.digest, origin=about, grew=grew)


class _Job(NamedTuple):
    name: str
    format: formats.base.Format
    files: list[inputs.Input]
    label_files: list[inputs.Input]
    options: blocks.Options
    known: Known
    shuffle_seed: int | None
    progress: Callable[[int], None]


def _opened(
    job: _Job, cached_as: str | None, format_name: str, counts: Mapping[str, int] | None = None
) -> base.Source:
    """With a digest to be `cached_as`, the parsed rows are kept. `counts` are those so far."""
    name, format, files, label_files, options, known, shuffle_seed, progress = job

    def parse() -> Iterator[blocks.ParsedRows]:
        parsed = _parsed(format, files, label_files, options)
        if cached_as is None:
            return parsed
        identity = ([os.path.abspath(file.path) for file in files], format_name, options)
        return cache_lib.cached(lambda: parsed, identity, cached_as)

    once = any(file.once for file in files)
    declared = bool(known.num_features and (known.classes or known.classify is False))
    one_pass = once or (declared and format.indexed and shuffle_seed is None)
    while True:
        try:
            found, parser = _survey(parse, one_pass, once, progress)
            break
        except blocks.LateKindError as late:
            if once or late.column in dict(options.late_kinds):
                raise
            kinds = (*options.late_kinds, (late.column, late.kind))
            options = dataclasses.replace(options, late_kinds=kinds)
    origin = layouts.origin_of(name, found, known, options, one_pass)
    aside, notes = asides.understood(found.of_asides, found.schema, found.rows, origin.class_names)
    if found.schema.target in files[0].partition and shuffle_seed is None:
        notes.append(
            f"Warning: the label {found.schema.target!r} names the folders, so the rows come "
            "sorted by it. Set data.shuffle, or check data.target."
        )
    if not (known.origin and known.origin.extents):
        origin = dataclasses.replace(origin, notes=[*origin.notes, *notes])
    layout = columns.Columns.from_json(origin.columns)
    how = (
        origin.first_index,
        origin.dense,
        collections.Counter[str](),
        origin.weighted,
        counts or {},
    )
    coder = encoder.Encoder(layout, origin.class_names, *how)

    def chunks_from(start: int) -> Iterator[chunks.Chunk]:
        stream = coder.encode(parser())
        if shuffle_seed is not None:
            size = 8 * found.rows * layout.num_features if coder.dense else 12 * found.entries
            stream = shuffle.shuffled(stream, size + 24 * found.rows, shuffle_seed)
        return base.skipped(stream, start)

    stream = base.Stream(
        name,
        layout.num_features,
        coder.classes,
        None if one_pass else found.labelled,
        chunks_from,
        tuple(origin.notes),
        len(found.schema.outputs) or None,
        coder.weighted,
    )
    about = (found.schema.target, layout, "", coder.counts, origin.label_size)
    return base.Source(stream, format_name, *about, asides=aside, origin=origin)


def _opened_after(
    job: _Job, origin: base.Origin, now: growth.Measured, format_name: str
) -> base.Source:
    """A source that can be read only from the end of the rows that were there before."""
    old, both = growth.abridged(job.files, origin.extents, now.lines, job.format.text)
    head = _opened(job._replace(files=old), None, format_name)
    left_out = (origin.rows or 0) - sum(len(chunk[1]) for chunk in head.stream)
    counts = collections.Counter(origin.counts)
    counts.subtract(head.counts)
    source = _opened(job._replace(files=both), None, format_name, counts)
    stream = dataclasses.replace(
        source.stream,
        length=source.stream.length and source.stream.length + left_out,
        chunks_from=lambda start: source.stream.chunks_from(start - left_out),
    )
    return dataclasses.replace(source, stream=stream)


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
        own = dataclasses.replace(own, weight=None, time=(), logged=(), hashed=(), text=())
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


def _check(options: blocks.Options, known: Known, once: bool, shuffled: bool) -> None:
    if once and shuffled:
        raise errors.InputError("A pipe cannot be shuffled, as it may never end. Use a file.")
    if once and options.labels:
        raise errors.InputError("data.labels needs a file of features, and not a pipe.")
    if shuffled and (options.time or options.logged or known.lags):
        raise errors.InputError(
            "data.time, data.logged and data.lags need the rows in order: do not shuffle."
        )
    errors.check_count("data.hash_bits", known.hash_bits)
    errors.check_number("data.hash_bits", known.hash_bits, below=derived.MOST_HASH_BITS + 1)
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
