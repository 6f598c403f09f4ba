"""Writes and reads `curves.parquet`, and an audit's `periods.parquet`.

Each is a folder of Parquet files, its parts. A part holds a fixed range of windows, for runs that
share those windows, so a long stream rewrites only its last part.
"""

import pathlib
import zlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from rolling_regret._core import errors
from rolling_regret.metrics import base, scores
from rolling_regret.workdir import files

if TYPE_CHECKING:
    import pyarrow as pa

_WINDOWS_PER_PART = 4096
# A part's metadata holds the checksum of the whole file, taken with this in the checksum's place.
_CHECKSUM_PLACEHOLDER = b"crc32 00000000"
# Any other key counts as the checksum's, so that damage to the key's own name hides nothing.
_OTHER_METADATA_KEYS = {b"format", b"ARROW:schema"}


def write(workdir: pathlib.Path, rows: base.Series, max_mode: int = 0o666) -> None:
    """Stores the rows, in place of any that these runs had from the same start on.

    So rows that were written ahead of a checkpoint, or for an unfinished segment, never stay.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    if not len(rows.starts):
        return
    folder = workdir / f"{rows.table}.parquet"
    prefix = f"run-{rows.runs[0]:03}"
    samples_per_part = rows.stride * _WINDOWS_PER_PART
    part_numbers = rows.starts // samples_per_part
    columns = _complete_columns(rows)

    for number in np.unique(part_numbers):
        path = folder / f"{prefix}-{number:07}.parquet"
        in_part = part_numbers == number
        starts = rows.starts[in_part]
        arrays = {
            "run": np.repeat(rows.runs, len(starts)),
            "start": np.tile(starts, len(rows.runs)),
        }
        for name, column in columns.items():
            values = column[:, in_part].ravel()
            arrays[name] = pa.array(values, mask=~np.isfinite(values))
        table = pa.table(arrays)
        if starts[0] % samples_per_part:
            earlier_rows = _read_part(path).filter(pc.field("start") < starts[0])
            table = pa.concat_tables([earlier_rows, table], promote_options="default")
        table = table.sort_by([("run", "ascending"), ("start", "ascending")])
        files.write(path, _encode_part(table), max_mode)

    for other in folder.glob(f"{prefix}-*.parquet"):
        if other.name > path.name:
            other.unlink()


def read_parts(workdir: pathlib.Path, folder: str = files.CURVES) -> Iterator["pa.Table"]:
    """Reads the parts as Arrow tables, one at a time. Each run's come in order of time."""
    return map(_read_part, sorted((workdir / folder).glob("run-*.parquet")))


def due_starts(samples: int, window: int, burn_in: int, stride: int) -> range:
    """Returns the starts of the windows that must be stored once so many samples are saved."""
    if samples < window + burn_in:
        return range(0, 0, stride)
    return range(0, samples - window + 1, stride)


def check(workdir: pathlib.Path, due: Mapping[int, range], folder: str = files.CURVES) -> None:
    """Reads every part, and raises an `InputError` unless each run has its `due_starts`."""
    counts = dict.fromkeys(due, 0)
    for part in read_parts(workdir, folder):
        runs = np.asarray(part["run"])
        starts = np.asarray(part["start"])
        for run in due.keys() & set(np.unique(runs).tolist()):
            counts[run] += int(np.sum(starts[runs == run] < due[run].stop))
    for run, count in counts.items():
        check_count(workdir / folder, run, count, due[run])


def check_count(folder: pathlib.Path, run: int, count: int, due: range) -> None:
    """Requires that a run's `count` stored windows before `due.stop` are all that are due."""
    if count != len(due):
        raise errors.InputError(
            f"{folder} is damaged: run {run} has {count:,} windows in it, and "
            f"should have {len(due):,}. Restore its parts from a copy, or use a new workdir."
        )


def _complete_columns(rows: base.Series) -> dict[str, np.ndarray]:
    """Returns the rows' columns, with NaN for any documented one that they lack."""
    if rows.table != "curves":
        return dict(rows.columns)
    names = list(scores.CURVE_COLUMNS)
    if "time" in rows.columns:
        names.append("period_ago_error")
    missing = np.full((len(rows.runs), len(rows.starts)), np.nan)
    return {**dict.fromkeys(names, missing), **rows.columns}


def _encode_part(table: "pa.Table") -> bytes:
    """Returns a Parquet file with a checksum. Parquet's own would not cover the footer."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink = pa.BufferOutputStream()
    table = table.replace_schema_metadata({"format": str(files.FORMAT)})
    with pq.ParquetWriter(sink, table.schema) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"checksum": _CHECKSUM_PLACEHOLDER})
    content = sink.getvalue().to_pybytes()
    return _replace_last(content, _CHECKSUM_PLACEHOLDER, _checksum(content))


def _read_part(path: pathlib.Path) -> "pa.Table":
    """Reads a part, and requires its checksum and its columns to be right."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    required_columns = ["run", "start"]
    if path.parent.name == files.CURVES:
        required_columns.extend(scores.CURVE_COLUMNS)
    try:
        content = path.read_bytes()
        with pq.ParquetFile(pa.BufferReader(content)) as file:
            _verify_checksum(content, file.metadata.metadata or {})
            table = file.read(use_threads=False)
        table.select(required_columns)  # Raises a KeyError if one is missing.
        return table
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        raise errors.InputError(
            f"{path} is damaged or missing. Restore it from a copy, or use a new workdir."
        ) from error


def _verify_checksum(content: bytes, metadata: Mapping[bytes, bytes]) -> None:
    for key in metadata.keys() - _OTHER_METADATA_KEYS:
        original = _replace_last(content, metadata[key], _CHECKSUM_PLACEHOLDER)
        if metadata[key] != _checksum(original):
            raise ValueError("its checksum is wrong")


def _checksum(content: bytes) -> bytes:
    return b"crc32 %08x" % zlib.crc32(content)


def _replace_last(content: bytes, old: bytes, new: bytes) -> bytes:
    return new.join(content.rsplit(old, 1))
