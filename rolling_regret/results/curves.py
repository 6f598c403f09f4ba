"""`curves.parquet`: a folder of parts, each a fixed range of windows of runs that share them."""

import pathlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rolling_regret import errors
from rolling_regret.results import files

if TYPE_CHECKING:
    import pyarrow as pa

COLUMNS = (
    "window_loss",
    "regret_lower",
    "regret_upper",
    "running_max",
    "error",
    "last_label_error",
    "running_guess_error",
)
_WINDOWS_PER_PART = 4096


class Rows(NamedTuple):
    """Consecutive stored windows. `values` is `(columns, runs, windows)`, NaN where unknown."""

    runs: Sequence[int]
    stride: int
    starts: np.ndarray
    values: np.ndarray


def concatenated(parts: Sequence[Rows]) -> Rows:
    """Consecutive rows of the same runs as one."""
    starts = np.concatenate([part.starts for part in parts])
    return parts[0]._replace(starts=starts, values=np.dstack([part.values for part in parts]))


def write(workdir: pathlib.Path, rows: Rows) -> None:
    """Stores the rows, in place of any that these runs had from the same start on.

    So rows that were written ahead of a checkpoint, or for an unfinished segment, never stay.
    """
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    if not len(rows.starts):
        return
    folder, prefix = workdir / files.CURVES, f"run-{rows.runs[0]:03}"
    parts = rows.starts // (rows.stride * _WINDOWS_PER_PART)
    for part in np.unique(parts):
        path, chosen = folder / f"{prefix}-{part:07}.parquet", parts == part
        starts = rows.starts[chosen]
        keys = {"run": np.repeat(rows.runs, len(starts)), "start": np.tile(starts, len(rows.runs))}
        values = (pa.array(x[:, chosen].ravel(), from_pandas=True) for x in rows.values)
        table = pa.table(keys | dict(zip(COLUMNS, values, strict=True)))
        if starts[0] % (rows.stride * _WINDOWS_PER_PART):
            table = pa.concat_tables([_read(path).filter(pc.field("start") < starts[0]), table])
        table = table.sort_by([("run", "ascending"), ("start", "ascending")])
        sink = pa.BufferOutputStream()
        pq.write_table(table.replace_schema_metadata({"format": str(files.FORMAT)}), sink)
        files.write(path, sink.getvalue())
    for later in folder.glob(f"{prefix}-*.parquet"):
        if later.name > path.name:
            later.unlink()


def parts(workdir: pathlib.Path) -> Iterator["pa.Table"]:
    """The parts as Arrow tables, one at a time, each run's in order of time."""
    return map(_read, sorted((workdir / files.CURVES).glob("run-*.parquet")))


def _read(path: pathlib.Path) -> "pa.Table":
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            return file.read(use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise errors.InputError(
            f"{path} is damaged or missing. Restore it from a copy, or use a new workdir."
        ) from error
