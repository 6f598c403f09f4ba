"""Expands a config into runs, and gathers those that can share a pass over the data."""

import collections
import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from rolling_regret import losses
from rolling_regret._core import durations, errors
from rolling_regret.launch import (
    config_file,
    keys,
    learners,
    modelling,
    own_learners,
    problem,
    source_code,
    user_keys,
)
from rolling_regret.streams import base, generators

IMPORTS = "imports"  # The part of a run's identity that release 0.1 did not store.
READS_CONFIG = "config()"
_DEFAULT_DIGITS, DEFAULT_GENERATED = 10_000, 50_000
_DIGITS_L2 = 0.01
# These may change between launches. The content of the data is checked instead of its path.
_FREE_KEYS = ("data.limit", "data.cache", "data.path")


@dataclasses.dataclass(frozen=True)
class Run:
    """One learner at one step size. `overrides` are the settings that the sweep gave it.

    Attributes:
        logged: Which of the data's logged models it is, if it is no learner.
        asked: The durations that some of its settings were given as.
        reads_config: Its learner or its model is given the config, and may depend on any key.
    """

    index: int
    learner: str
    step_size: float | None
    settings: keys.Settings
    overrides: keys.Settings
    logged: int | None = None
    asked: dict[str, str] = dataclasses.field(default_factory=dict)
    reads_config: bool = False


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
        return repr(_data_key(self.settings, self.file))

    @property
    def limit(self) -> int | None:
        """The number of samples to stop after, if any."""
        limit, generator = self.settings["data.limit"], self.settings["data.generator"]
        if limit is not None or self.settings["data.path"] or self.has_own_stream:
            return limit or None
        return _DEFAULT_DIGITS if generator == "digits" else DEFAULT_GENERATED

    @property
    def has_own_stream(self) -> bool:
        return _has_own_stream(self.settings, self.file)


@dataclasses.dataclass(frozen=True)
class Plan:
    """`settings` are those before the sweep."""

    settings: keys.Settings
    runs: list[Run]
    groups: list[Group]

    def identity(self) -> list[keys.Settings]:
        """What must be the same to resume. Defaults are left out, so new keys can be added."""
        file, defaults, result = self.groups[0].file, keys.defaults(), []
        code = {
            hook: [x(file.source, hook) for x in (source_code.source_of, source_code.imports_of)]
            for hook in ("learners", "losses", "models", "streams")
        }
        for run in self.runs:
            given = {k: v for k, v in run.settings.items() if k not in defaults or v != defaults[k]}
            fixed = {key: value for key, value in given.items() if key not in _FREE_KEYS}
            fixed |= {"learners": run.learner, "step_sizes": run.step_size}
            if run.learner in file.learners():
                fixed |= zip(("learners()", IMPORTS), code["learners"], strict=True)
            used = {
                "losses": run.settings["model.loss"] in file.losses(),
                "models": run.settings["model.name"] in file.models(),
                "streams": _has_own_stream(run.settings, file),
            }
            fixed |= {f"{hook}()": code[hook] for hook in used if used[hook]}
            result.append(fixed | ({READS_CONFIG: True} if run.reads_config else {}))
        return json.loads(json.dumps(result))


def make(file: config_file.ConfigFile, overrides: keys.Settings) -> Plan:
    """The plan of a config file and the flags. A sweep's values win over both.

    Durations and logged models are left for `fitting`.
    """
    try:
        runs = _runs(file, overrides)
    except errors.InputError as error:
        raise errors.InputError(" ".join([str(error), *file.near_misses()])) from error
    grouped: dict[str, list[Run]] = {}
    for run in runs:
        grouped.setdefault(repr(_data_key(run.settings, file)), []).append(run)
    groups = [Group(index, members, file) for index, members in enumerate(grouped.values())]
    if len(groups) > 1 and any(map(_never_ends_or_repeats, groups)):
        raise errors.InputError(
            f"This sweep needs {len(groups)} passes over the data, one after the other, which "
            "standard input or an endless stream does not allow. Use a file, or set data.limit."
        )
    return Plan(file.settings(overrides), runs, groups)


def _runs(file: config_file.ConfigFile, overrides: keys.Settings) -> list[Run]:
    runs: dict[str, Run] = {}
    own, declared = file.learners(), file.settings({})
    stepped = {name: x.has_step_size for name, x in learners.LEARNERS.items()}
    stepped |= {name: own_learners.has_step_size(x) for name, x in own.items()}
    for point in file.sweep(overrides):
        user_keys.check_spelling(overrides | point, declared)
        settings = _completed(file.settings(overrides | point), file)
        varied = {k: v for k, v in point.items() if k not in ("learners", "step_sizes")}
        shared = {k: v for k, v in settings.items() if k not in ("learners", "step_sizes")}
        own_model = settings["model.name"] in file.models()
        for name, step in itertools.product(settings["learners"], settings["step_sizes"]):
            step = step if stepped[name] else None
            reads = own_model or config_file.takes_config(own.get(name))
            run = Run(len(runs), name, step, shared, varied, reads_config=reads)
            runs.setdefault(repr((name, step, shared)), run)
        if settings["data.logged"]:
            runs.setdefault(repr(shared), Run(len(runs), "logged", None, shared, varied, logged=0))
    return list(runs.values())


def warnings(planned: Plan) -> list[str]:
    """Sentences on the parts of the config file that have no effect."""
    file = planned.groups[0].file
    offered = {"model.name": list(file.models()), "data.generator": file.stream_names()}
    return file.near_misses() + [
        f"{file.path} offers {errors.listing(names)}, but {key} chooses none."
        for key, names in offered.items()
        if names and not any(run.settings[key] in names for run in planned.runs)
    ]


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


def data_seed(settings: keys.Settings) -> int:
    return keys.first_set(settings, "data.seed", "seed")


def _has_own_stream(settings: keys.Settings, file: config_file.ConfigFile) -> bool:
    return settings["data.path"] is None and settings["data.generator"] in file.stream_names()


def _completed(settings: keys.Settings, file: config_file.ConfigFile) -> keys.Settings:
    """With the defaults that depend on other keys, but not on the data, filled in."""
    _check(settings, file)
    from_file = settings["data.path"] is not None
    own_model = settings["model.name"] in file.models()
    ours = None if from_file or _has_own_stream(settings, file) else settings["data.generator"]
    networks = set(settings["learners"]) & set(modelling.NETWORK_LEARNERS) - set(file.learners())
    loss = "squared" if networks and from_file and not settings["model.name"] else None
    penalised = ours == "digits" and not (networks or settings["model.name"])
    scaled = from_file and not problem.needs_raw_features(settings)
    chosen = {
        "model.loss": generators.GENERATORS[ours].loss if ours else loss,
        "model.l2": _DIGITS_L2 if penalised else 0.0,
        "data.scale": "maxabs" if scaled else "none",
    }
    chosen = {key: value for key, value in chosen.items() if settings[key] is None}
    return with_stride(settings | chosen | ({"model.intercept": False} if own_model else {}))


def _check(settings: keys.Settings, file: config_file.ConfigFile) -> None:
    for key in ("learners", "step_sizes"):
        if not (settings[key] or (key == "learners" and settings["data.logged"])):
            raise errors.InputError(f"{key} is empty, so there is nothing to run.")
    for name in settings["learners"]:
        errors.check_choice("learners", name, [*learners.LEARNERS, *file.learners()])
    for key, choices in {
        "model.loss": [*losses.LOSSES, *file.losses()],
        "model.name": [*file.models(), modelling.NETWORK],
        "data.generator": [*file.stream_names(), *generators.GENERATORS],
    }.items():
        if settings[key]:
            errors.check_choice(key, settings[key], choices)
    for key in (x.name for x in keys.KEYS.values() if x.timed and not settings["data.time"]):
        values = settings[key] if isinstance(settings[key], tuple) else [settings[key]]
        if any(map(durations.is_duration, values)):
            raise errors.InputError(f"{key} is a length of time, so name a column in data.time.")


def _data_key(settings: keys.Settings, file: config_file.ConfigFile) -> Any:
    """A config file's stream may depend on any key."""
    if _has_own_stream(settings, file):
        return settings | {"seed": data_seed(settings)}
    data = [value for key, value in settings.items() if key.startswith("data.")]
    is_random = settings["data.path"] is None or settings["data.shuffle"]
    seed = data_seed(settings) if is_random else None
    return data, seed, settings["model.intercept"], problem.labels_of(settings, file.losses())


def _never_ends_or_repeats(group: Group) -> bool:
    path = group.settings["data.path"]
    return path == "-" or not (path or group.limit or group.has_own_stream)
