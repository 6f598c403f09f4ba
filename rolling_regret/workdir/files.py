"""The workdir's layout, and files that are either whole or as they were."""

import contextlib
import errno
import json
import os
import pathlib
import re
import shutil
import stat
import tempfile
import zlib
from collections.abc import Callable, Iterator

import numpy as np

from rolling_regret._core import codec, errors

FORMAT = 3
CONFIG, SUMMARY, REPORT = "config.json", "summary.json", "report.html"
CURVES, FIGURES, MODELS, CHECKPOINT = "curves.parquet", "figures", "models", "checkpoint"
PERIODS = "periods.parquet"
_PARTIAL, _WHOLE = ".rr-partial", ".whole"
FIGURE_FILE = re.compile(
    r"(regret|step_size|error|running_max|effective_step|window_length|audit|intervals|finding_\d|metric_\w*)"
    r"(-\d+)*\.(png|pdf)"
)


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
        _finish_taking_over(workdir)
        for folder in ("", CURVES, PERIODS, FIGURES, MODELS, CHECKPOINT):
            for left_by_a_kill in (workdir / folder).glob(f".*{_PARTIAL}"):
                shutil.rmtree(left_by_a_kill, ignore_errors=True)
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


def mode_of(path: pathlib.Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)


def write(path: pathlib.Path, data: bytes, widest: int = 0o666) -> None:
    """Replaces the file atomically.

    It keeps its mode and its link, but gets none beyond `widest`.
    """
    _replace(path, lambda temporary: temporary.write_bytes(data), widest)


def _replace(path: pathlib.Path, fill: Callable[[pathlib.Path], object], widest: int) -> None:
    try:
        (target := path.resolve()).parent.mkdir(parents=True, exist_ok=True)
        # A private folder hides the file until it has its mode, and any that a library adds.
        with tempfile.TemporaryDirectory(_PARTIAL, f".{target.name}.", target.parent) as folder:
            (temporary := pathlib.Path(folder, target.name)).touch()
            before = (target if target.exists() else temporary).stat()
            fill(temporary)
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            with contextlib.suppress(OSError, AttributeError):  # Not every system or user can.
                os.chown(temporary, before.st_uid, before.st_gid)
            temporary.chmod(stat.S_IMODE(before.st_mode) & widest)
            temporary.replace(target)
    except OSError as error:
        raise errors.InputError(
            f"{path} could not be written: {error.strerror}. What was saved before is intact. Make "
            "room, and run the same command to go on."
        ) from error


def write_json(path: pathlib.Path, content: codec.Json, widest: int = 0o666) -> None:
    text = json.dumps({"format": FORMAT} | content, indent=1, allow_nan=False)
    write(path, f"{text}\n".encode(), widest)


def read_json(path: pathlib.Path) -> codec.Json:
    with reading(path):
        return _checked_format(path, json.loads(path.read_bytes()))


def parsed(kind: type[codec.Record], content: codec.Json, path: pathlib.Path) -> codec.Record:
    """The record in the JSON that was read from `path`."""
    with reading(path):
        return codec.from_json(kind, content)


def write_arrays(
    path: pathlib.Path, about: codec.Json, arrays: dict[str, np.ndarray], widest: int = 0o666
) -> None:
    """A safetensors file, with JSON and a checksum in its metadata."""
    import safetensors.numpy

    arrays = {name: np.asarray(values, order="C") for name, values in arrays.items()}
    text = json.dumps({"format": FORMAT} | about, allow_nan=False)
    metadata = {"about": text, "crc32": _checksum(text, arrays)}

    def fill(temporary: pathlib.Path) -> None:
        try:
            safetensors.numpy.save_file(
                arrays, temporary, metadata
            )  # `save` would copy them twice.
        except safetensors.SafetensorError as error:
            raise OSError(errno.EIO, str(error)) from error

    _replace(path, fill, widest)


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


def take_over(workdir: pathlib.Path, staged: pathlib.Path) -> None:
    """Moves the whole results in a folder into the workdir.

    After a kill, the next lock finishes it.
    """
    for name in (CURVES, PERIODS, FIGURES, MODELS, CHECKPOINT):
        (staged / name).mkdir(exist_ok=True)
    staged.rename(workdir / _WHOLE)
    _finish_taking_over(workdir)


def _finish_taking_over(workdir: pathlib.Path) -> None:
    for name in (CHECKPOINT, CURVES, PERIODS, MODELS, FIGURES, CONFIG, REPORT, SUMMARY):
        if (new := workdir / _WHOLE / name).is_dir():
            # The user's own files among the figures stay.
            for old in (workdir / name).glob("*") if name == FIGURES else ():
                if not (new / old.name).exists() and not FIGURE_FILE.fullmatch(old.name):
                    old.rename(new / old.name)
            shutil.rmtree(workdir / name, ignore_errors=True)
        if new.is_file() or any(new.glob("*")):
            new.replace(workdir / name)
    shutil.rmtree(workdir / _WHOLE, ignore_errors=True)
