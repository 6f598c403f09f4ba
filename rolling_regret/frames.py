"""Data frames, of pandas, polars or Arrow, in the place of a file's path."""

from typing import Any

from rolling_regret import errors


class Frame(str):
    """A frame's `content` as a Parquet file. As text it is a name, so that a config can hold it."""

    content: bytes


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
