"""Data frames, of pandas, polars or Arrow, in the place of a file's path."""

import sys
from typing import Any

from rolling_regret._core import errors


class Frame(str):
    """A frame's `content` as a Parquet file. As text it is a name, so that a config can hold it."""

    content: bytes


class _NoPandas:
    """A None in `sys.modules` will not do, as pyarrow takes that for the module."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name, name=name)


def hide_pandas() -> None:
    """For a process that runs only our own code, in which pyarrow would load it for nothing."""
    sys.meta_path.insert(0, _NoPandas())


def is_frame(value: object) -> bool:
    return hasattr(value, "__arrow_c_stream__")


def as_path(frame: Any) -> Frame:
    import pyarrow as pa
    import pyarrow.parquet

    sink, path = pa.BufferOutputStream(), Frame("a data frame")
    try:
        pyarrow.parquet.write_table(pa.table(frame), sink, compression="none")
    except (pa.ArrowException, ValueError, TypeError) as error:
        cause = "; ".join(map(str, error.args))
        raise errors.InputError(f"The data frame is no table of plain columns: {cause}.") from error
    path.content = sink.getvalue().to_pybytes()
    return path
