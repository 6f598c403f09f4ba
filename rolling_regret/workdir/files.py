"""The layout of a workdir, its lock, and atomic writes: a file is either whole or as it was."""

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

CONFIG = "config.json"
SUMMARY = "summary.json"
REPORT = "report.html"
CURVES = "curves.parquet"
PERIODS = "periods.parquet"
REGRET_CURVES = "regret_curves"
FIGURES = "figures"
TABLES = "tables"
MODELS = "models"
CHECKPOINT = "checkpoint"
_FOLDERS = (CURVES, PERIODS, REGRET_CURVES, FIGURES, TABLES, MODELS, CHECKPOINT)

# The figures and tables that a report writes. Any other file among them is the user's.
REPORT_FILE = re.compile(
    r"(regret|step_size|error|running_max|effective_step|window_length|audit|intervals"
    r"|ranks|every_length|finding_\d|metric_\w*)"
    r"(-\d+)*\.(png|pdf)"
    r"|(comparison|regret|differences)\.(tex|csv)"
)

_TEMPORARY_SUFFIX = ".rr-partial"  # Of the folder in which a file is written.
_INCOMING = ".whole"  # The folder of complete results that are to replace the workdir's.
_CONFIG_KEYS = {"format", "config", "versions", "runs"}


def model_path(workdir: pathlib.Path, run: int) -> pathlib.Path:
    """Returns the path of a run's final weights."""
    return workdir / MODELS / f"run-{run:03}.safetensors"


def regret_curve_path(workdir: pathlib.Path, run: int) -> pathlib.Path:
    """Returns the path of a run's worst regret at every window length."""
    return workdir / REGRET_CURVES / f"run-{run:03}.safetensors"


def checkpoint_path(workdir: pathlib.Path, group: int) -> pathlib.Path:
    """Returns the path of a group's checkpoint."""
    return workdir / CHECKPOINT / f"group-{group:03}.safetensors"


@contextlib.contextmanager
def lock(workdir: pathlib.Path) -> Iterator[None]:
    """Makes the workdir, locks it, and tidies up after any process that was killed in it.

    The system releases the lock if this process dies.
    """
    import filelock

    file_lock = filelock.FileLock(workdir / ".lock", blocking=False)
    try:
        workdir.mkdir(parents=True, exist_ok=True)
        file_lock.acquire()
    except filelock.Timeout:
        raise errors.InputError(
            f"Another process is using {workdir}. Wait for it, or choose another --workdir."
        ) from None
    except OSError as error:
        raise errors.InputError(f"{workdir} cannot be a workdir: {error.strerror}.") from error
    try:
        _move_in_results(workdir)
        for folder in ("", *_FOLDERS):
            for leftover in (workdir / folder).glob(f".*{_TEMPORARY_SUFFIX}"):
                shutil.rmtree(leftover, ignore_errors=True)
        yield
    finally:
        file_lock.release()


def check_nothing_foreign(workdir: pathlib.Path) -> None:
    """Refuses a folder in which a run would replace files that no run wrote."""
    if _has_run_config(workdir):  # A run writes its config before anything else.
        return
    names = (CONFIG, SUMMARY, REPORT, *_FOLDERS)
    existing = [name for name in names if (workdir / name).exists()]
    if existing:
        raise errors.InputError(
            f"{workdir} is not the workdir of a run, and a run would write over its "
            f"{errors.listing(existing)}. Nothing was changed. Use another --workdir."
        )


def _has_run_config(workdir: pathlib.Path) -> bool:
    try:
        return _CONFIG_KEYS.issubset(json.loads((workdir / CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError):
        return False


def mode_of(path: pathlib.Path) -> int:
    """Returns a file's permission bits."""
    return stat.S_IMODE(path.stat().st_mode)


def write(path: pathlib.Path, data: bytes, max_mode: int = 0o666) -> None:
    """Replaces a file atomically.

    A link to it stays a link. The file keeps its permissions, but for any beyond `max_mode`.
    """
    _write_atomically(path, lambda temporary: temporary.write_bytes(data), max_mode)


def write_json(path: pathlib.Path, content: codec.Json, max_mode: int = 0o666) -> None:
    """Writes strict JSON, with the number of the format."""
    text = json.dumps({"format": FORMAT} | content, indent=1, allow_nan=False)
    write(path, f"{text}\n".encode(), max_mode)


def write_arrays(
    path: pathlib.Path, about: codec.Json, arrays: dict[str, np.ndarray], max_mode: int = 0o666
) -> None:
    """Writes a safetensors file, with the JSON `about` and a checksum in its metadata."""
    import safetensors.numpy

    arrays = {name: np.asarray(values, order="C") for name, values in arrays.items()}
    text = json.dumps({"format": FORMAT} | about, allow_nan=False)
    metadata = {"about": text, "crc32": _checksum(text, arrays)}

    def fill(temporary: pathlib.Path) -> None:
        try:
            # `save`, which returns the bytes, would copy the arrays twice.
            safetensors.numpy.save_file(arrays, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(errno.EIO, str(error)) from error

    _write_atomically(path, fill, max_mode)


def _write_atomically(
    path: pathlib.Path, fill: Callable[[pathlib.Path], object], max_mode: int
) -> None:
    """Has `fill` write a temporary file, and then renames that to `path`."""
    try:
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        # A private folder hides the file until it has its mode, and any that a library adds.
        with tempfile.TemporaryDirectory(
            suffix=_TEMPORARY_SUFFIX, prefix=f".{target.name}.", dir=target.parent
        ) as folder:
            temporary = pathlib.Path(folder, target.name)
            temporary.touch()
            before = target.stat() if target.exists() else temporary.stat()
            fill(temporary)
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            with contextlib.suppress(OSError, AttributeError):  # Not every system or user can.
                os.chown(temporary, before.st_uid, before.st_gid)
            temporary.chmod(stat.S_IMODE(before.st_mode) & max_mode)
            temporary.replace(target)
    except OSError as error:
        raise errors.InputError(
            f"{path} could not be written: {error.strerror}. What was saved before is intact. Make "
            "room, and run the same command to go on."
        ) from error


def read_json(path: pathlib.Path) -> codec.Json:
    """Reads what `write_json` wrote."""
    with reading(path):
        content = json.loads(path.read_bytes())
        _check_format(path, content)
    return content


def read_arrays(path: pathlib.Path) -> tuple[codec.Json, dict[str, np.ndarray]]:
    """Reads the JSON and the arrays that `write_arrays` wrote, and verifies their checksum."""
    import safetensors

    with reading(path, safetensors.SafetensorError), safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
        names = file.keys()
        arrays = {name: file.get_tensor(name) for name in names}
        if _checksum(metadata["about"], arrays) != metadata["crc32"]:
            raise ValueError("its checksum is wrong")
        about = json.loads(metadata["about"])
        _check_format(path, about)
    return about, arrays


def parse_record(kind: type[codec.Record], content: codec.Json, path: pathlib.Path) -> codec.Record:
    """Makes a typed record of the JSON that was read from `path`."""
    with reading(path):
        return codec.from_json(kind, content)


@contextlib.contextmanager
def reading(path: pathlib.Path, *more_errors: type[Exception]) -> Iterator[None]:
    """Turns the errors that a missing or damaged file causes into an `InputError` that names it."""
    signs_of_damage: tuple[type[Exception], ...] = (OSError, ValueError, KeyError, TypeError)
    signs_of_damage += more_errors
    try:
        yield
    except errors.InputError:
        raise
    except FileNotFoundError:
        raise errors.InputError(f"There is no {path}: is that the workdir of a run?") from None
    except signs_of_damage as error:
        raise errors.InputError(
            f"{path} is damaged ({error}). Nothing was changed. Restore it from a copy, or delete "
            "it and run the command again."
        ) from error


def _check_format(path: pathlib.Path, content: codec.Json) -> None:
    if content["format"] > FORMAT:
        raise errors.InputError(
            f"{path} has format {content['format']}, from a newer rolling_regret. Upgrade it."
        )


def _checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    value = zlib.crc32(text.encode())
    for name, values in sorted(arrays.items()):
        value = zlib.crc32(f"{name}{values.dtype}{values.shape}".encode(), value)
        value = zlib.crc32(values.reshape(-1).view(np.uint8).data, value)
    return str(value)


def take_over(workdir: pathlib.Path, staged: pathlib.Path) -> None:
    """Replaces the workdir's results by the complete ones in the folder `staged`.

    If the process is killed meanwhile, the next one to lock the workdir finishes the move.
    """
    for name in _FOLDERS:  # An empty folder still removes the old one.
        (staged / name).mkdir(exist_ok=True)
    staged.rename(workdir / _INCOMING)
    _move_in_results(workdir)


def _move_in_results(workdir: pathlib.Path) -> None:
    """Moves any incoming results into place, the summary last. It is safe to repeat."""
    folders = (CHECKPOINT, CURVES, PERIODS, REGRET_CURVES, MODELS, FIGURES, TABLES)
    for name in (*folders, CONFIG, REPORT, SUMMARY):
        old = workdir / name
        new = workdir / _INCOMING / name
        if new.is_dir():
            if name in (FIGURES, TABLES):
                _keep_user_files(old, new)
            shutil.rmtree(old, ignore_errors=True)
        if new.is_file() or any(new.glob("*")):
            new.replace(old)
    shutil.rmtree(workdir / _INCOMING, ignore_errors=True)


def _keep_user_files(old_folder: pathlib.Path, new_folder: pathlib.Path) -> None:
    for path in old_folder.glob("*"):
        destination = new_folder / path.name
        if not destination.exists() and not REPORT_FILE.fullmatch(path.name):
            path.rename(destination)
