"""Reads what was stored in any format as the current one. No other package knows an earlier format.

Each module upgrades one format to the next. Nothing is rewritten until a run goes on.
"""

import json
import pathlib
from collections.abc import Sequence

import numpy as np

from rolling_regret._core import serialise
from rolling_regret._core.codec import Json
from rolling_regret._core.serialise import Arrays
from rolling_regret.config import keys
from rolling_regret.data.source import Source
from rolling_regret.metrics.base import Scope
from rolling_regret.workdir import files, summaries
from rolling_regret.workdir.migrate import format1, format1_resume, format2, format2_monitor

# An earlier checkpoint's metadata travels among its arrays, until `complete_checkpoint`.
_ORIGINAL = "original metadata"


def read_summary(path: pathlib.Path) -> Json:
    """Reads a workdir's `summary.json`."""
    content = files.read_json(path)
    with files.reading(path):
        runs = map(format1.upgrade_outcome, content["runs"])
        return content | {"runs": list(map(format2.upgrade_outcome, runs))}


def read_defaults(workdir: pathlib.Path) -> keys.Settings:
    """Reads the defaults that a workdir began with, where they are not today's."""
    try:
        content = json.loads((workdir / files.CONFIG).read_bytes())
        if content["format"] == 1:
            return format1.find_defaults(workdir, content)
        return content.get("defaults", {})
    except (OSError, ValueError, LookupError, TypeError):  # Opening it will say what is wrong.
        return {}


def upgrade_identity(
    stored: list[Json], planned: list[Json], defaults: keys.Settings
) -> list[Json]:
    """Completes the stored settings of each run, so that they can be compared with a plan's."""
    return format1.upgrade_identity(stored, planned, defaults)


def read_model(path: pathlib.Path, run: int) -> tuple[Json, Arrays]:
    """Reads one run's file in a workdir's `models`."""
    content, arrays = files.read_arrays(path)
    version = content["format"]
    if version < 2:
        content, arrays = format1.upgrade_model(content, arrays, path.parent.parent, run)
    if version < 3:
        content, arrays = format2.upgrade_model(content, arrays)
    return content, arrays


def read_live(path: pathlib.Path) -> tuple[Json, Arrays]:
    """Reads what `Live.save` wrote. Another kind of file is returned as it is."""
    content, arrays = files.read_arrays(path)
    version = content["format"]
    if version < 2 and "live" in content:
        content, arrays = format1.upgrade_live(content, arrays)
    if version < 3 and "live" in content:
        content, arrays = format2.upgrade_live(content, arrays)
    return content, arrays


def read_checkpoint(path: pathlib.Path) -> summaries.Checkpoint:
    """Reads a checkpoint, whose learners and pipeline are ready at once.

    To resume from it, call `complete_checkpoint`.
    """
    original, arrays = files.read_arrays(path)
    content = original
    with files.reading(path):
        if original["format"] < 2:
            content, arrays = format1.upgrade_checkpoint(content, arrays)
        if original["format"] < 3:
            content, arrays = format2.upgrade_checkpoint(content, arrays)
            arrays[_ORIGINAL] = np.frombuffer(json.dumps(original).encode(), np.uint8)
    return summaries.Checkpoint(
        files.parse_record(summaries.CheckpointMetadata, content, path), arrays
    )


def complete_checkpoint(
    saved: summaries.Checkpoint, source: Source, scopes: Sequence[Scope]
) -> summaries.Checkpoint:
    """Adds what only the data and the runs' models can tell of an earlier checkpoint.

    Raises:
        checksums.ChangedError: If the data is not what was learnt.
    """
    if _ORIGINAL not in saved.arrays:
        return saved
    original = json.loads(saved.arrays[_ORIGINAL].tobytes())
    metadata, arrays = saved
    if original["format"] < 2:
        metadata, arrays = format1_resume.complete(saved, original, source, scopes)
        arrays = format2.upgrade_metrics(arrays)
    metric_states = {}
    for number, scope in enumerate(scopes):
        states = serialise.under(f"metrics/{number}", arrays)
        metric_states[str(number)] = format2_monitor.upgrade(states, scope)
    others = {
        name: values
        for name, values in arrays.items()
        if name != _ORIGINAL and not name.startswith("metrics/")
    }
    return summaries.Checkpoint(metadata, others | serialise.to_arrays(metric_states, "metrics"))
