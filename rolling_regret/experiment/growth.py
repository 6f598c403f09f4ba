"""Chooses again as data grows, so that a nightly run has the results of a fresh one."""

import dataclasses

from rolling_regret._core import errors
from rolling_regret.data import checksums, digests
from rolling_regret.data.schema import Schema
from rolling_regret.data.source import Source
from rolling_regret.experiment import plan
from rolling_regret.workdir import summaries


class StartAgain(Exception):
    """The data is the workdir's, but the runs must learn it anew. The message says why."""


def choose_again(group: plan.Group, source: Source, saved: summaries.CheckpointMetadata) -> Source:
    """Returns the source to go on with, given the one that was opened with the stored schema.

    It has today's notes if today's choices are the stored ones. Data that lacks the rows that were
    learnt keeps its schema, whether it then turns out to be a rotated log or is refused.

    Raises:
        StartAgain: If the data has grown, and a fresh run would choose otherwise.
    """
    stored = source.schema
    if source.reopen is None or stored.rows is None:
        return source
    if stored.ready is None and stored.rows == source.labelled:  # An earlier release chose it.
        return source
    try:
        fresh = source.reopen(None)
    except errors.InputError:  # What is left of a log may be too little to choose from.
        return source
    change = _describe_change(group, stored, fresh.schema)
    if change is None:
        if group.limit:
            return fresh.take(group.limit)
        return fresh
    if has_only_gained(source, saved) or _has_learnt_rows(source, fresh.schema, saved):
        raise StartAgain(f"With the new rows, {change}")
    return source


def has_only_gained(source: Source, saved: summaries.CheckpointMetadata) -> bool:
    """Tells whether the files hold the whole stream, and have only gained bytes."""
    return digests.have_only_gained(saved.digests, source.digests)


def describe_rotation(source: Source) -> list[str]:
    """Says that a log was rotated, and what its schema has had no room for."""
    notes = [
        "The data has lost its first rows, as a rotated log does, so the runs go on from where "
        "they were. To forget the earlier rows, use another --workdir."
    ]
    for name, words in source.new_categories.items():
        notes.append(
            f"{summaries.WARNING}{name!r} has new categories ({errors.listing(words, 3)}), which "
            "count as none, since the runs cannot start again without the first rows."
        )
    return notes


def _has_learnt_rows(source: Source, fresh: Schema, saved: summaries.CheckpointMetadata) -> bool:
    """Tells whether the source begins with the rows that were learnt."""
    assert source.reopen
    # The new rows are read in the same blocks, so they need room, which leaves the old as they are.
    schema = source.schema
    if schema.classes and fresh.classes:
        classes = tuple(dict.fromkeys(schema.classes + fresh.classes))
        label = dataclasses.replace(schema.label, classes=classes)
        schema = dataclasses.replace(schema, label=label)
    schema = dataclasses.replace(schema, width=max(schema.width, fresh.width))
    try:
        checksums.verify_and_skip(saved.checksums, source.reopen(schema))
    except (checksums.ChangedError, errors.InputError):
        return False
    return True


def _describe_change(group: plan.Group, stored: Schema, fresh: Schema) -> str | None:
    """Names a choice that differs and bears on the results, if any does."""
    if stored.classes != fresh.classes:
        return f"the classes of {fresh.target!r} are others"
    for name in stored.categories | fresh.categories:
        if stored.categories.get(name) != fresh.categories.get(name):
            return f"the categories of {name!r} are others"
    if stored.derived != fresh.derived:
        return "the lags or the calendar are others"
    for run in group.runs:
        window = plan.choose_window(run, fresh)
        if window != run.config.window:
            return f"the window is {window:,} samples and not {run.config.window:,}"
    if stored.patience != fresh.patience:
        return "labels are waited for during another time"
    old = _keep_choices(stored)
    new = _keep_choices(fresh)
    if old.clock != new.clock:
        return "the times have another spacing or form"
    if old.label != new.label:
        return "the labels have another size"
    if old != new:
        return "the columns are read otherwise"
    return None


def _keep_choices(schema: Schema) -> Schema:
    """Blanks what only describes the data. Any other field is taken to bear on the results."""
    return dataclasses.replace(
        schema,
        label=dataclasses.replace(schema.label, note=None),
        clock=schema.clock and dataclasses.replace(schema.clock, offsets=()),
        rows=None,
        ready=None,
        leak=None,
        notes=(),
    )
