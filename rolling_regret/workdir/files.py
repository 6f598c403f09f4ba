"""The workdir's layout, and files that are either whole or as they were."""

import contextlib
import errno
import json
import os
import pathlib
import zlib
from collections.abc import Callable, Iterator

import numpy as np

from rolling_regret._core import codec, errors

FORMAT = 2
CONFIG, SUMMARY, REPORT = "config.json", "summary.json", "report.html"
CURVES, FIGURES, MODELS, CHECKPOINT = "curves.parquet", "figures", "models", "checkpoint"
PERIODS = "periods.parquet"


def model_path(workdir: pathlib.Path, run: int) -> pathlib.Path:
    return workdir / MODELS / f"run-{run:03}.safetensors"


def checkpoint_path(workdir: pathlib.Path, group: int) -> pathlib.Path:
    return workdir / CHECKPOINT / f"group-{group:03}.safetensors"


@contextlib.contextmanager
def locked(workdir: pathlib.Path) -> Iterator[None]:
    """Makes the workdir, and holds it. The system releases the lock if the process dies."""
    import filelock

    lock = filelock.FileLock(workdir / ".lock", blocking=False)
    try:
        workdir.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise errors.InputError(
            f"Another process is using {workdir}. Wait for it, or choose another --workdir."
        ) from None
    except OSError as error:
        raise errors.InputError(f"{workdir} cannot be a workdir: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


def check_nothing_foreign(workdir: pathlib.Path) -> None:
    """Refuses a folder in which a run would replace files that no run wrote."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        # A run writes its config before anything else.
        if {"format", "config", "versions", "runs"} <= set(
            json.loads((workdir / CONFIG).read_bytes())
        ):
            return
    names = (CONFIG, SUMMARY, REPORT, CURVES, PERIODS, FIGURES, MODELS, CHECKPOINT)
    if taken := [name for name in names if (workdir / name).exists()]:
        raise errors.InputError(
            f"{workdir} is not the workdir of a run, and a run would write over its "
            f"{errors.listing(taken)}. Nothing was changed. Use another --workdir."
        )


def write(path: pathlib.Path, data: bytes) -> None:
    """Replaces the file atomically."""
    _replace(path, lambda temporary: temporary.write_bytes(data))


def _replace(path: pathlib.Path, fill: Callable[[pathlib.Path], object]) -> None:
    temporary = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        fill(temporary)
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise errors.InputError(
            f"{path} could not be written: {error.strerror}. What was saved before is intact. Make "
            "room, and run the same command to go on."
        ) from error


def write_json(path: pathlib.Path, content: codec.Json) -> None:
    write(
        path, (json.dumps({"format": FORMAT} | content, indent=1, allow_nan=False) + "\n").encode()
    )


def read_json(path: pathlib.Path) -> codec.Json:
    with reading(path):
        return _checked_format(path, json.loads(path.read_bytes()))


def parsed(kind: type[codec.Record], content: codec.Json, path: pathlib.Path) -> codec.Record:
    """The record in the JSON that was read from `path`."""
    with reading(path):
        return codec.from_json(kind, content)


def write_arrays(path: pathlib.Path, about: codec.Json, arrays: dict[str, np.ndarray]) -> None:
    """A safetensors file, with JSON and a checksum in its metadata."""
    import safetensors.numpy

    arrays = {name: np.asarray(values, order="C") for name, values in arrays.items()}
    text = json.dumps({"format": FORMAT} | about, allow_nan=False)
    metadata = {"about": text, "crc32": _checksum(text, arrays)}

    def fill(temporary: pathlib.Path) -> None:
        # `save` would hold two more copies. `save_file` goes through a private file of its own,
        # which a kill leaves behind.
        for left in temporary.parent.glob(".tmp??????"):
            left.unlink()
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            safetensors.numpy.save_file(arrays, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(errno.EIO, str(error)) from error
        temporary.chmod(mode)

    _replace(path, fill)


def read_arrays(path: pathlib.Path) -> tuple[codec.Json, dict[str, np.ndarray]]:
    import safetensors

    with reading(path, safetensors.SafetensorError), safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(metadata["about"], arrays) != metadata["crc32"]:
            raise ValueError("its checksum is wrong")
        return _checked_format(path, json.loads(metadata["about"])), arrays


@contextlib.contextmanager
def reading(path: pathlib.Path, *more: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors.InputError:
        raise
    except FileNotFoundError:
        raise errors.InputError(f"There is no {path}: is that the workdir of a run?") from None
    except (OSError, ValueError, KeyError, TypeError, *more) as error:  # type: ignore[misc]
        raise errors.InputError(
            f"{path} is damaged ({error}). Nothing was changed. Restore it from a copy, or delete "
            "it and run the command again."
        ) from error


def _checked_format(path: pathlib.Path, content: codec.Json) -> codec.Json:
    if content["format"] > FORMAT:
        raise errors.InputError(
            f"{path} has format {content['format']}, from a newer rolling_regret. Upgrade it."
        )
    return content


def _checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    value = zlib.crc32(text.encode())
    for name, values in sorted(arrays.items()):
        value = zlib.crc32(f"{name}{values.dtype}{values.shape}".encode(), value)
        value = zlib.crc32(values.reshape(-1).view(np.uint8).data, value)
    return str(value)
