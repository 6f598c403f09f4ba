"""Expands a config into runs, and gathers those that can share a pass over the data."""

import collections
import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence

from rolling_regret import domains, losses
from rolling_regret._core import durations, errors
from rolling_regret.config import config_file, keys, values
from rolling_regret.config.keys import Config
from rolling_regret.data import generators
from rolling_regret.data.schema import CALENDAR_SIZES, Schema
from rolling_regret.models import network
from rolling_regret.pipeline import learners, problems, scale
from rolling_regret.workdir import ranking

IMPORTS, READS_CONFIG = "imports", "config()"
DEFAULT_GENERATED = 50_000
_DEFAULT_DIGITS, _DIGITS_L2 = 10_000, 0.01
_PER_RUN = ("learners", "step_sizes")
# These may change between launches. The content of the data is checked instead of its path.
_FREE_KEYS = ("data.limit", "data.cache", "data.path", "rank_by", "tune_seeds")
_NOT_FOR_THE_SCHEMA = {"scale", "clip_labels", "limit", "seed", "shuffle", "cache"}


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
    config: Config
    overrides: keys.Settings
    logged: int | None = None
    asked: dict[str, str] = dataclasses.field(default_factory=dict)
    reads_config: bool = False


@dataclasses.dataclass(frozen=True)
class Group:
    """Runs that see the same samples."""

    index: int
    runs: list[Run]
    file: config_file.ConfigFile

    @property
    def config(self) -> Config:
        """Right for all its runs in the keys that concern the data."""
        return self.runs[0].config

    @property
    def data_key(self) -> str:
        """Equal for groups that see the same samples."""
        return _data_key(self.config, self.file)

    @property
    def schema_key(self) -> str:
        """Equal for groups that make the same features of the same rows."""
        labels = problems.labels_of(self.config, self.file.losses())
        return repr(([x for x in self.config.data if x[0] not in _NOT_FOR_THE_SCHEMA], labels))

    @property
    def limit(self) -> int | None:
        """The number of samples to stop after, if any."""
        data = self.config.data
        if data.limit is not None or data.path or self.has_custom_stream:
            return data.limit or None
        return _DEFAULT_DIGITS if data.generator == "digits" else DEFAULT_GENERATED

    @property
    def has_custom_stream(self) -> bool:
        return _has_custom_stream(self.config, self.file)


@dataclasses.dataclass(frozen=True)
class Plan:
    """`config` is that before the sweep, and `defaults` are those that the workdir began with."""

    config: Config
    runs: list[Run]
    groups: list[Group]
    defaults: keys.Settings

    def identity(self) -> list[keys.Settings]:
        """What must be the same to resume. Defaults are left out, so new keys can be added."""
        file, defaults, result = self.groups[0].file, Config().settings().items(), []
        code = {
            hook: [x(file.source, hook) for x in (config_file.source_of, config_file.imports_of)]
            for hook in ("learners", "losses", "models", "streams")
        }
        for run in self.runs:
            given = (x for x in run.config.settings().items() if x not in defaults)
            fixed = {key: value for key, value in given if key not in _FREE_KEYS}
            fixed |= {"learners": run.learner, "step_sizes": run.step_size}
            hooks = hooks_of(run, file)
            if "learners" in hooks:
                fixed |= zip(("learners()", IMPORTS), code["learners"], strict=True)
            fixed |= {f"{hook}()": code[hook] for hook in hooks if hook != "learners"}
            result.append(fixed | ({READS_CONFIG: True} if run.reads_config else {}))
        return json.loads(json.dumps(result))


def make(
    file: config_file.ConfigFile, overrides: keys.Settings, defaults: keys.Settings | None = None
) -> Plan:
    """The plan of a config file and the flags. A sweep's values win over both.

    `defaults` take the place of today's. Durations and logged models are left for `fitted`.
    """
    try:
        runs = _runs(file, overrides, defaults or {})
    except errors.InputError as error:
        raise errors.InputError(" ".join([str(error), *file.near_misses()])) from error
    seeds, tuning = {run.config.seed for run in runs}, set(runs[0].config.tune_seeds)
    if tuning and not tuning < seeds:
        raise errors.InputError(
            "tune_seeds must be some of the sweep's seeds, "
            f"{errors.listing(map(str, sorted(seeds)))}, and not all."
        )
    grouped: dict[str, list[Run]] = {}
    for run in runs:
        grouped.setdefault(_data_key(run.config, file), []).append(run)
    groups = [Group(index, members, file) for index, members in enumerate(grouped.values())]
    if len(groups) > 1 and any(map(_never_ends_or_repeats, groups)):
        raise errors.InputError(
            f"This sweep needs {len(groups)} passes over the data, one after the other, which "
            "standard input or an endless stream does not allow. Use a file, or set data.limit."
        )
    return Plan(file.config(overrides), runs, groups, defaults or {})


def choices(file: config_file.ConfigFile) -> dict[str, list[str]]:
    """The names that some keys choose from."""
    return {
        "data.generator": [*file.stream_names(), *generators.GENERATORS],
        "data.calendar": list(CALENDAR_SIZES),
        "data.scale": list(scale.SCALES),
        "model.name": [*file.models(), problems.NETWORK],
        "model.loss": [*losses.LOSSES, *file.losses()],
        "model.activation": list(network.ACTIVATIONS),
        "domain.kind": ["none", *domains.DOMAINS],
        "learners": [*learners.LEARNERS, *file.learners()],
    }


def hooks_of(run: Run, file: config_file.ConfigFile) -> list[str]:
    """The config file's functions that a run uses."""
    used = {
        "learners": run.learner in file.learners(),
        "losses": run.config.model.loss in file.losses(),
        "models": run.config.model.name in file.models(),
        "streams": _has_custom_stream(run.config, file),
    }
    return [hook for hook in used if used[hook]]


def warnings(planned: Plan) -> list[str]:
    """Sentences on the parts of the config file that have no effect."""
    file = planned.groups[0].file
    offered = {"model.name": list(file.models()), "data.generator": file.stream_names()}
    return file.near_misses() + [
        f"{file.path} offers {errors.listing(names)}, but {key} chooses none."
        for key, names in offered.items()
        if names and not any(run.config.settings()[key] in names for run in planned.runs)
    ]


def fitted(planned: Plan, schemas: Mapping[int, Schema]) -> Plan:
    """With what only the data can tell: samples for durations, and a run for each logged model.

    `schemas` has that of each group that needs one.
    """
    group_of = {run.index: group.index for group in planned.groups for run in group.runs}
    placed = [
        (each, group_of[run.index])
        for run in planned.runs
        for each in _fitted_runs(run, schemas.get(group_of[run.index], Schema(0)))
    ]
    return _arranged(planned, placed)


def _arranged(planned: Plan, placed: Sequence[tuple[Run, int]]) -> Plan:
    """With these runs, numbered in this order, each in the group of that number."""
    runs = [dataclasses.replace(run, index=index) for index, (run, _) in enumerate(placed)]
    members: dict[int, list[Run]] = {}
    for run, (_, group) in zip(runs, placed, strict=True):
        members.setdefault(group, []).append(run)
    groups = [Group(index, members[index], planned.groups[0].file) for index in sorted(members)]
    return dataclasses.replace(planned, runs=runs, groups=groups)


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
    return _arranged(planned, placed)


def _runs(
    file: config_file.ConfigFile, overrides: keys.Settings, defaults: keys.Settings
) -> list[Run]:
    runs: dict[str, Run] = {}
    custom, declared = file.learners(), file.config({}).settings()
    stepped = {name: x.has_step_size for name, x in learners.LEARNERS.items()}
    stepped |= {name: learners.has_step_size(x) for name, x in custom.items()}
    points = list(file.sweep(overrides))
    for point in points:
        values.check_user_spelling(overrides | point, declared)
        config = file.config(overrides | point)
        if "learners" not in overrides | point and config.learners == Config().learners:
            config = config.replace({"learners": defaults.get("learners", config.learners)})
        config = _completed(config, file, defaults)
        varied = {key: value for key, value in point.items() if key not in _PER_RUN}
        shared = config.replace(dict.fromkeys(_PER_RUN, ()))
        for name, size in itertools.product(config.learners, config.step_sizes):
            step = size if stepped[name] else None
            reads = config.model.name in file.models() or config_file.takes_config(custom.get(name))
            # An earlier workdir has a run for each value of a key, even one that is ignored.
            idle = {} if name in custom or defaults else _ignored(name, shared, varied, points)
            own, heeded = shared.replace(idle), {x: varied[x] for x in varied if x not in idle}
            run = Run(len(runs), name, step, own, heeded, reads_config=reads)
            runs.setdefault(repr((name, step, own)), run)
        if config.data.logged:
            runs.setdefault(repr(shared), Run(len(runs), "logged", None, shared, varied, logged=0))
    return list(runs.values())


def _ignored(
    name: str, config: Config, varied: keys.Settings, points: list[keys.Settings]
) -> keys.Settings:
    """The swept keys whose values make no difference to this learner, each with its first."""
    own = (key for key in varied if key.startswith(("optimizer.", "model.")))
    values = {key: list(dict.fromkeys(x[key] for x in points if key in x)) for key in own}
    return {
        key: each[0]
        for key, each in values.items()
        if each[1:] and not any(learners.heeds(name, config, key, x) for x in each)
    }


def has_default_window(run: Run) -> bool:
    """It then shrinks to fit a short file."""
    return run.config.window == Config().window and "window" not in run.asked


def _fitted_runs(run: Run, schema: Schema) -> Iterator[Run]:
    run = _in_samples(run, schema) if schema.time else run
    needed = int(run.config.window) + int(run.config.burn_in)
    if schema.rows and has_default_window(run) and schema.rows < needed:
        shorter = {"window": max(schema.rows // 4, 2), "stride": max(schema.rows // 40, 1)}
        run = dataclasses.replace(run, config=run.config.replace(shorter))
    if run.logged is None:
        yield run
        return
    for model, columns in enumerate(schema.logged_models):
        name = ",".join(schema.logged[column] for column in columns)
        yield dataclasses.replace(run, learner=f"model logged in {name!r}", logged=model)


def _in_samples(run: Run, schema: Schema) -> Run:
    lengths = {"window": run.config.window, "burn_in": run.config.burn_in}
    asked = {key: length for key, length in lengths.items() if isinstance(length, str)}
    if asked and not schema.spacing:
        raise errors.InputError(schema.no_dates)
    spacing = schema.spacing or 1
    if (
        schema.regular
        and schema.step
        and not schema.series
        and all(durations.seconds(x) < durations.DAY for x in asked.values())
    ):
        spacing = min(spacing, schema.step)  # So short a time seldom holds a night or a weekend.
    counts = {key: durations.samples(length, spacing) for key, length in asked.items()}
    if schema.automatic and not run.config.burn_in:  # The first rows have no past to go by.
        delay = durations.delay_in_rows(run.config.data.label_delay, schema.step)
        counts["burn_in"] = (delay + 1) * math.ceil(
            (schema.step or 1) / spacing if schema.series else 1
        )
    if counts.get("window", 2) < 2:
        raise errors.InputError(
            f"A window of {asked['window']} is too short for samples that are usually "
            f"{durations.described(spacing)} apart."
        )
    return dataclasses.replace(run, config=_with_stride(run.config.replace(counts)), asked=asked)


def _with_stride(config: Config) -> Config:
    """Its default follows the window, once that is known in samples."""
    if config.stride or isinstance(config.window, str):
        return config
    return config.replace({"stride": max(config.window // 10, 1)})


def _has_custom_stream(config: Config, file: config_file.ConfigFile) -> bool:
    return config.data.path is None and config.data.generator in file.stream_names()


def _completed(config: Config, file: config_file.ConfigFile, defaults: keys.Settings) -> Config:
    """With the defaults that depend on other keys, but not on the data, filled in."""
    _check(config, file)
    from_file, name = config.data.path is not None, config.model.name
    ours = None if from_file or _has_custom_stream(config, file) else config.data.generator
    networks = set(config.learners) & set(problems.NETWORK_LEARNERS) - set(file.learners())
    loss = "squared" if networks and from_file and not name else defaults.get("model.loss")
    penalised = ours == "digits" and not (networks or name)
    scaled = from_file and not problems.needs_raw_features(config)
    chosen: keys.Settings = {
        "model.loss": generators.GENERATORS[ours].loss if ours else loss,
        "model.l2": _DIGITS_L2 if penalised else 0.0,
        "data.scale": defaults.get("data.scale", "peak") if scaled else "none",
        "data.clip_labels": defaults.get("data.clip_labels", from_file and not config.data.logged),
    }
    chosen = {key: value for key, value in chosen.items() if config.settings()[key] is None}
    if config.tune_until:
        burn_in = 0 if isinstance(config.burn_in, str) else config.burn_in
        chosen |= {"burn_in": max(burn_in, config.tune_until)}
    chosen |= {"model.intercept": False} if name in file.models() else {}
    return _with_stride(config.replace(chosen))


def _check(config: Config, file: config_file.ConfigFile) -> None:
    settings = config.settings()

    def items(key: str) -> tuple[object, ...]:
        return settings[key] if keys.is_list(key) else (settings[key],)

    for key in _PER_RUN:
        if not (settings[key] or (key == "learners" and config.data.logged)):
            raise errors.InputError(f"{key} is empty, so there is nothing to run.")
    for key, names in choices(file).items():
        for name in filter(None, items(key)):
            errors.check_choice(key, name, names)
    if config.model.name not in file.models():  # Its own metrics are known only once it is built.
        errors.check_choice("rank_by", config.rank_by, ranking.RANKINGS)
    if config.rank_by == "worst_regret" and not config.regret.enabled:
        raise errors.InputError("rank_by=worst_regret needs regret.enabled.")
    if 0 < config.tune_until < (0 if isinstance(config.window, str) else config.window):
        raise errors.InputError(f"tune_until must hold a window, of {config.window:,} samples.")
    for key in () if config.data.time else ("data.lags", "data.label_delay", "window", "burn_in"):
        if any(map(durations.is_duration, items(key))):
            raise errors.InputError(f"{key} is a length of time, so name a column in data.time.")


def _data_key(config: Config, file: config_file.ConfigFile) -> str:
    """A config file's stream may depend on any key."""
    if _has_custom_stream(config, file):
        return repr(config.replace({"seed": config.data_seed}))
    seed = config.data_seed if config.data.path is None or config.data.shuffle else None
    labels = problems.labels_of(config, file.losses())
    # A series' labels are counted from the last one for some losses only.
    loss = (config.model.loss, config.model.name) if config.data.time else None
    return repr((config.data, seed, config.model.intercept, labels, loss))


def _never_ends_or_repeats(group: Group) -> bool:
    path = group.config.data.path
    return path == "-" or not (path or group.limit or group.has_custom_stream)
