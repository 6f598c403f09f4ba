"""Completes a plan with what only the data can tell: samples for durations, and logged models."""

import dataclasses
from collections.abc import Iterator, Mapping

from rolling_regret._core import durations, errors
from rolling_regret.launch import plan
from rolling_regret.streams import asides


def needs_data(group: plan.Group) -> bool:
    return bool(group.settings["data.time"] or group.settings["data.logged"])


def fitted(planned: plan.Plan, found: Mapping[int, asides.Asides]) -> plan.Plan:
    """`found` has an entry for each group that `needs_data`."""
    group_of = {run.index: group.index for group in planned.groups for run in group.runs}
    placed = [
        (own, group_of[run.index])
        for run in planned.runs
        for own in _runs(run, found.get(group_of[run.index], asides.Asides()))
    ]
    return plan.arranged(planned, placed)


def _runs(run: plan.Run, found: asides.Asides) -> Iterator[plan.Run]:
    run = _in_samples(run, found.spacing) if found.spacing else run
    if run.logged is None:
        yield run
        return
    for model in range(len(found.logged)):
        yield dataclasses.replace(
            run, learner=f"model logged in {found.name(model)!r}", logged=model
        )


def _in_samples(run: plan.Run, spacing: float) -> plan.Run:
    asked = {key: x for key in ("window", "burn_in") if isinstance(x := run.settings[key], str)}
    settings = run.settings | {key: durations.samples(x, spacing) for key, x in asked.items()}
    if "window" in asked and settings["window"] < 2:
        raise errors.InputError(
            f"A window of {asked['window']} is too short for samples that are usually "
            f"{durations.described(spacing)} apart."
        )
    return dataclasses.replace(run, settings=plan.with_stride(settings), asked=asked)
