"""Reads what was stored in any format as the current one. No other package knows an earlier format.

Each module upgrades one format to the next. Nothing is rewritten until a run goes on.
"""

import dataclasses
import pathlib
from collections.abc import Sequence

from rolling_regret._core import serialise
from rolling_regret._core.codec import Json
from rolling_regret._core.serialise import Arrays
from rolling_regret.data.source import Source
from rolling_regret.metrics import base
from rolling_regret.workdir import files, records
from rolling_regret.workdir.migrate import format1, format2_monitor, format2_schema
from rolling_regret.workdir.migrate.format1 import defaults, identity, summary

__all__ = ["checkpoint", "completed", "defaults", "identity", "live", "model", "summary"]


def model(path: pathlib.Path, run: int) -> tuple[Json, Arrays]:
    content, arrays = format1.model(path, run)
    if content["format"] < 3:
        content["pipeline"]["schema"] = format2_schema.upgrade(content["pipeline"]["schema"])
    return content, arrays


def live(path: pathlib.Path) -> tuple[Json, Arrays]:
    content, arrays = format1.live(path)
    if content.get("format", 1) < 3 and "live" in content:
        content["live"]["schema"] = format2_schema.upgrade(content["live"]["schema"])
    return content, arrays


def checkpoint(path: pathlib.Path) -> records.Checkpoint:
    content, arrays = format1.checkpoint(path)
    if content["format"] < 3:
        schema = content["schema"] and format2_schema.upgrade(content["schema"])
        content = content | {"schema": schema, "unmigrated": content.get("unmigrated") or content}
    return records.Checkpoint(files.parsed(records.CheckpointMetadata, content, path), arrays)


def completed(
    saved: records.Checkpoint, source: Source, scopes: Sequence[base.Scope]
) -> records.Checkpoint:
    if saved.metadata.unmigrated is None:
        return saved
    if saved.metadata.unmigrated["format"] == 1:
        saved = format1.completed(saved, source, scopes)
    arrays = dict(saved.arrays)
    for number, scope in enumerate(scopes):
        states = serialise.under(f"metrics/{number}", arrays)
        for name in states:
            del arrays[f"metrics/{number}/{name}"]
        for name, values in format2_monitor.upgrade(states, scope).items():
            arrays[f"metrics/{number}/{name}"] = values
    return records.Checkpoint(dataclasses.replace(saved.metadata, unmigrated=None), arrays)
