"""Expands a config into runs, and gathers those that can share a pass over the data."""

import collections
import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from rolling_regret import durations, errors, losses
from rolling_regret.launch import config_file, keys, learners, problem
from rolling_regret.streams import base, generators

IMPORTS = "imports"  # The part of a run's identity that release 0.1 did not store.
_DEFAULT_DIGITS, _DEFAULT_GENERATED = 10_000, 50_000
_DIGITS_L2 = 0.01
# These may change between launches. The content of the data is checked instead of its path.
_FREE_KEYS = ("data.limit", "data.cache", "data.path")


@dataclasses.dataclass(frozen=True)
class Run:
    """One learner at one step size. `overrides` are the settings that the sweep gave it.

    Attributes:
        logged: Which of the data's logged models it is, if it is no learner.
        asked: The durations that some of its settings were given as.
    """

    index: int
    learner: str
    step_size: float | None
    settings: keys.Settings
    overrides: keys.Settings
    logged: int | None = None
    asked: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Group:
    """Runs that see the same samples. `reading` is the workdir's version of the rules for files."""

    index: int
    runs: list[Run]
    file: config_file.ConfigFile
    reading: int = base.READING

    @property
    def settings(self) -> keys.Settings:
        """Right for all its runs in the keys that concern the data."""
        return self.runs[0].settings

    @property
    def data_key(self) -> str:
        """Equal for groups that see the same samples."""
        return repr(_data_key(self.settings, self.file.losses()))


@dataclasses.dataclass(frozen=True)
class Plan:
    """`settings` are those before the sweep."""

    settings: keys.Settings
    runs: list[Run]
    groups: list[Group]

    def identity(self) -> list[keys.Settings]:
        """What must be the same to resume. Defaults are left out, so new keys can be added."""
        file, result = self.groups[0].file, []
        own, own_losses, defaults = file.learners(), file.losses(), keys.defaults()
        code = {"learners()": file.source_of("learners"), IMPORTS: file.imports_of("learners")}
        loss_code = {"losses()": [file.source_of("losses"), file.imports_of("losses")]}
        for run in self.runs:
            given = {k: v for k, v in run.settings.items() if v != defaults[k]}
            fixed = {key: value for key, value in given.items() if key not in _FREE_KEYS}
            fixed |= {"learners": run.learner, "step_sizes": run.step_size}
            fixed |= loss_code if run.settings["model.loss"] in own_losses else {}
            result.append(fixed | (code if run.learner in own else {}))
        return json.loads(json.dumps(result))


def make(file: config_file.ConfigFile, overrides: keys.Settings) -> Plan:
    """The plan of a config file and the flags. A sweep's values win over both.

    Durations and logged models are left for `fitting`.
    """
    runs: dict[str, Run] = {}
    own, own_losses = file.learners(), file.losses()
    for point in file.sweep(overrides):
        settings = _completed(file.settings(overrides | point), own)
        if settings["model.loss"]:
            errors.check_choice("model.loss", settings["model.loss"], [*losses.LOSSES, *own_losses])
        varied = {k: v for k, v in point.items() if k not in ("learners", "step_sizes")}
        shared = {k: v for k, v in settings.items() if k not in ("learners", "step_sizes")}
        for name, step in itertools.product(settings["learners"], settings["step_sizes"]):
            step = step if name in own or learners.LEARNERS[name].has_step_size else None
            runs.setdefault(repr((name, step, shared)), Run(len(runs), name, step, shared, varied))
        if settings["data.logged"]:
            runs.setdefault(repr(shared), Run(len(runs), "logged", None, shared, varied, logged=0))
    grouped: dict[str, list[Run]] = {}
    for run in runs.values():
        grouped.setdefault(repr(_data_key(run.settings, own_losses)), []).append(run)
    groups = [Group(index, members, file) for index, members in enumerate(grouped.values())]
    if len(groups) > 1 and any(_never_ends_or_repeats(group.settings) for group in groups):
        raise errors.InputError(
            f"This sweep needs {len(groups)} passes over the data, one after the other, which "
            "standard input or an endless stream does not allow. Use a file, or set data.limit."
        )
    return Plan(file.settings(overrides), list(runs.values()), groups)


def arranged(planned: Plan, placed: Sequence[tuple[Run, int]]) -> Plan:
    """With these runs, numbered in this order, each in the group of that number."""
    runs = [dataclasses.replace(run, index=index) for index, (run, _) in enumerate(placed)]
    members: dict[int, list[Run]] = {}
    for run, (_, group) in zip(runs, placed, strict=True):
        members.setdefault(group, []).append(run)
    groups = [Group(index, members[index], planned.groups[0].file) for index in sorted(members)]
    return Plan(planned.settings, runs, groups)


def continuing(planned: Plan, places: Sequence[int], started: Mapping[int, int]) -> Plan:
    """The plan with the runs at these places first, as a workdir has them.

    `started` gives the group of each of those that has a checkpoint. The others form new groups.
    """
    planned_group = {run.index: group.index for group in planned.groups for run in group.runs}
    free = (number for number in itertools.count() if number not in started.values())
    numbers: dict[int, int] = collections.defaultdict(free.__next__)
    order = dict.fromkeys([*places, *range(len(planned.runs))])
    placed = [
        (planned.runs[place], started[index] if index in started else numbers[planned_group[place]])
        for index, place in enumerate(order)
    ]
    return arranged(planned, placed)


def with_stride(settings: keys.Settings) -> keys.Settings:
    """Its default follows the window, once that is known in samples."""
    if settings["stride"] or isinstance(settings["window"], str):
        return settings
    return settings | {"stride": max(settings["window"] // 10, 1)}


def limit(settings: keys.Settings) -> int | None:
    """The number of samples to stop after, if any."""
    if settings["data.limit"] is None and settings["data.path"] is None:
        return _DEFAULT_DIGITS if settings["data.generator"] == "digits" else _DEFAULT_GENERATED
    return settings["data.limit"] or None


def has_random_order(settings: keys.Settings) -> bool:
    return settings["data.path"] is None or settings["data.shuffle"]


def _completed(settings: keys.Settings, own: dict[str, Any]) -> keys.Settings:
    """With the defaults that depend on other keys, but not on the data, filled in."""
    for key in ("learners", "step_sizes"):
        if not (settings[key] or (key == "learners" and settings["data.logged"])):
            raise errors.InputError(f"{key} is empty, so there is nothing to run.")
    for name in settings["learners"]:
        errors.check_choice("learners", name, [*learners.LEARNERS, *own])
    for key in (x.name for x in keys.KEYS.values() if x.timed and not settings["data.time"]):
        values = settings[key] if isinstance(settings[key], tuple) else [settings[key]]
        if any(map(durations.is_duration, values)):
            raise errors.InputError(f"{key} is a length of time, so name a column in data.time.")
    generator = None if settings["data.path"] else settings["data.generator"]
    networks = set(settings["learners"]) & set(learners.NETWORKS) - set(own)
    loss = generators.GENERATORS[generator].loss if generator else "squared" if networks else None
    chosen = {
        "model.loss": loss,
        "model.l2": _DIGITS_L2 if generator == "digits" else 0.0,
        "data.scale": "none" if generator or problem.needs_raw_features(settings) else "maxabs",
    }
    chosen = {key: value for key, value in chosen.items() if settings[key] is None}
    return with_stride(settings | chosen)


def _data_key(settings: keys.Settings, own_losses: problem.OwnLosses) -> Any:
    data = [value for key, value in settings.items() if key.startswith("data.")]
    seed = settings["seed"] if has_random_order(settings) else None
    return data, seed, settings["model.intercept"], problem.labels_of(settings, own_losses)


def _never_ends_or_repeats(settings: keys.Settings) -> bool:
    return settings["data.path"] == "-" or not (settings["data.path"] or limit(settings))
