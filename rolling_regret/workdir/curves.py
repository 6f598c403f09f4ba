"""`curves.parquet`, and an audit's `periods.parquet`.

Each is a folder of parts, and a part is a fixed range of windows of runs that share them.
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
_UNSEALED = b"crc32 00000000"


def write(workdir: pathlib.Path, rows: base.Series, widest: int = 0o666) -> None:
    """Stores the rows, in place of any that these runs had from the same start on.

    So rows that were written ahead of a checkpoint, or for an unfinished segment, never stay.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    if not len(rows.starts):
        return
    folder, prefix = workdir / f"{rows.table}.parquet", f"run-{rows.runs[0]:03}"
    parts = rows.starts // (rows.stride * _WINDOWS_PER_PART)
    columns = rows.columns
    if rows.table == "curves":  # The documented columns are always there.
        due = scores.CURVE_COLUMNS + ("period_ago_error",) * ("time" in columns)
        columns = dict.fromkeys(due, np.full((len(rows.runs), len(parts)), np.nan)) | columns
    for part in np.unique(parts):
        path, chosen = folder / f"{prefix}-{part:07}.parquet", parts == part
        starts = rows.starts[chosen]
        keys = {"run": np.repeat(rows.runs, len(starts)), "start": np.tile(starts, len(rows.runs))}
        values = {name: x[:, chosen].ravel() for name, x in columns.items()}
        table = pa.table(
            keys | {name: pa.array(x, mask=~np.isfinite(x)) for name, x in values.items()}
        )
        if starts[0] % (rows.stride * _WINDOWS_PER_PART):
            earlier = _read(path).filter(pc.field("start") < starts[0])
            table = pa.concat_tables([earlier, table], promote_options="default")
        table = table.sort_by([("run", "ascending"), ("start", "ascending")])
        files.write(path, _sealed(table), widest)
    for later in folder.glob(f"{prefix}-*.parquet"):
        if later.name > path.name:
            later.unlink()


def parts(workdir: pathlib.Path, folder: str = files.CURVES) -> Iterator["pa.Table"]:
    """The parts as Arrow tables, one at a time, each run's in order of time."""
    return map(_read, sorted((workdir / folder).glob("run-*.parquet")))


def due_starts(samples: int, window: int, burn_in: int, stride: int) -> range:
    """The windows that are stored for certain once so many samples are saved."""
    return range(0, samples - window + 1 if samples >= window + burn_in else 0, stride)


def check(workdir: pathlib.Path, due: Mapping[int, range], folder: str = files.CURVES) -> None:
    """Reads every part, and requires each run's `due_starts`."""
    found = dict.fromkeys(due, 0)
    for part in parts(workdir, folder):
        runs, starts = np.asarray(part["run"]), np.asarray(part["start"])
        for run in due.keys() & set(np.unique(runs).tolist()):
            found[run] += int(np.sum(starts[runs == run] < due[run].stop))
    for run, count in found.items():
        check_count(workdir / folder, run, count, due[run])


def check_count(folder: pathlib.Path, run: int, count: int, due: range) -> None:
    """Requires that a run's `count` stored windows before `due.stop` are all that are due."""
    if count != len(due):
        raise errors.InputError(
            f"{folder} is damaged: run {run} has {count:,} windows in it, and "
            f"should have {len(due):,}. Restore its parts from a copy, or use a new workdir."
        )


def _sealed(table: "pa.Table") -> bytes:
    """A Parquet file with a checksum. Parquet's own would cover the pages, but not the footer."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink = pa.BufferOutputStream()
    table = table.replace_schema_metadata({"format": str(files.FORMAT)})
    with pq.ParquetWriter(sink, table.schema) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"checksum": _UNSEALED})
    content = sink.getvalue().to_pybytes()
    return _replaced_last(content, _UNSEALED, _seal(content))


def _seal(unsealed: bytes) -> bytes:
    return b"crc32 %08x" % zlib.crc32(unsealed)


def _replaced_last(content: bytes, old: bytes, new: bytes) -> bytes:
    return new.join(content.rsplit(old, 1))


def _read(path: pathlib.Path) -> "pa.Table":
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        content = path.read_bytes()
        with pq.ParquetFile(pa.BufferReader(content)) as file:
            metadata = file.metadata.metadata or {}
            for seal in (metadata[key] for key in metadata.keys() - {b"format", b"ARROW:schema"}):
                if seal != _seal(_replaced_last(content, seal, _UNSEALED)):
                    raise ValueError("its checksum is wrong")
            table = file.read(use_threads=False)
        table.select(
            ["run", "start", *(scores.CURVE_COLUMNS if path.parent.name == files.CURVES else ())]
        )
        return table
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        raise errors.InputError(
            f"{path} is damaged or missing. Restore it from a copy, or use a new workdir."
        ) from error
