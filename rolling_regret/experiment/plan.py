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
from rolling_regret.pipeline import custom_learners, learners, problems, scale, target
from rolling_regret.workdir import ranking

IMPORTS = "imports"
READS_CONFIG = "config()"
DEFAULT_GENERATED = 50_000
_DEFAULT_DIGITS = 10_000
_DIGITS_L2 = 0.01
_ROUND_LENGTH = 300  # A short file counts as this times a power of two, so its window seldom moves.
_PER_RUN = ("learners", "step_sizes")
# These may change between launches. The content of the data is checked instead of its path.
_FREE_KEYS = ("data.limit", "data.cache", "data.path", "rank_by", "tune_seeds")
_NOT_FOR_THE_SCHEMA = {"scale", "clip_labels", "limit", "seed", "shuffle", "cache"}


@dataclasses.dataclass(frozen=True)
class PlannedRun:
    """One learner at one step size.

    Attributes:
        overrides: The settings that the sweep gave it.
        logged: Which of the data's logged models it is, if it is no learner.
        asked: The durations that some of its settings were given as.
        reads_config: Its learner or its model is given the config, and may depend on any key.
        is_shortened: Its window was left unset, and has shrunk to fit a short file.
        needs_unit_labels: It is a network for a file's numbers, and `model.unit` is unset.
        is_only_monitored: It is a logged model with no learner to be compared with.
    """

    index: int
    learner: str
    step_size: float | None
    config: Config
    overrides: keys.Settings
    logged: int | None = None
    asked: dict[str, str] = dataclasses.field(default_factory=dict)
    reads_config: bool = False
    is_shortened: bool = False
    needs_unit_labels: bool = False
    is_only_monitored: bool = False

    @property
    def certifies(self) -> bool:
        """Whether its regret is wanted. No verdict needs it, so a lone log's must be asked for."""
        regret = self.config.regret
        is_ranked_by_it = self.config.rank_by == "worst_regret"
        is_asked = regret.every_window or regret.every_length or is_ranked_by_it
        return regret.enabled and (is_asked or not self.is_only_monitored)


@dataclasses.dataclass(frozen=True)
class Group:
    """Runs that see the same samples."""

    index: int
    runs: list[PlannedRun]
    file: config_file.ConfigFile

    @property
    def config(self) -> Config:
        """A config that is right for all its runs in the keys that concern the data."""
        return self.runs[0].config

    @property
    def data_key(self) -> str:
        """A key that is equal for groups that see the same samples."""
        return _data_key(self.config, self.file)

    @property
    def schema_key(self) -> str:
        """A key that is equal for groups that make the same features of the same rows."""
        labels = problems.labels_of(self.config, self.file.losses())
        settings = [
            (key, value) for key, value in self.config.data if key not in _NOT_FOR_THE_SCHEMA
        ]
        return repr((settings, labels))

    @property
    def limit(self) -> int | None:
        """The number of samples to stop after, if any."""
        data = self.config.data
        if data.limit is not None or data.path or self.has_custom_stream:
            return data.limit or None
        if data.generator == "digits":
            return _DEFAULT_DIGITS
        return DEFAULT_GENERATED

    @property
    def has_custom_stream(self) -> bool:
        """Whether its data is a stream that the config file defines."""
        return _has_custom_stream(self.config, self.file)


@dataclasses.dataclass(frozen=True)
class Plan:
    """All the runs of a launch, in their groups.

    Attributes:
        config: The settings before the sweep.
        defaults: The defaults that the workdir began with, where they differ from today's.
    """

    config: Config
    runs: list[PlannedRun]
    groups: list[Group]
    defaults: keys.Settings

    def identity(self) -> list[keys.Settings]:
        """Gives what must be the same to resume. Defaults are left out, so keys can be added."""
        file = self.groups[0].file
        defaults = Config().settings().items()
        code = {
            hook: [
                config_file.source_of(file.source, hook),
                config_file.imports_of(file.source, hook),
            ]
            for hook in ("learners", "losses", "models", "streams")
        }
        result = []
        for run in self.runs:
            fixed = {
                key: value
                for key, value in run.config.settings().items()
                if (key, value) not in defaults and key not in _FREE_KEYS
            }
            fixed |= {"learners": run.learner, "step_sizes": run.step_size}
            for hook in hooks_of(run, file):
                if hook == "learners":
                    fixed["learners()"], fixed[IMPORTS] = code[hook]
                else:
                    fixed[f"{hook}()"] = code[hook]
            if run.reads_config:
                fixed[READS_CONFIG] = True
            result.append(fixed)
        return json.loads(json.dumps(result))


def make(
    file: config_file.ConfigFile, overrides: keys.Settings, defaults: keys.Settings | None = None
) -> Plan:
    """Plans the runs of a config file and the flags. A sweep's values win over both.

    `defaults` take the place of today's. Durations and logged models are left for `fit_to_data`.
    """
    try:
        runs = _expand_runs(file, overrides, defaults or {})
    except errors.InputError as error:
        raise errors.InputError(" ".join([str(error), *file.near_misses()])) from error
    seeds = {run.config.seed for run in runs}
    tuning = set(runs[0].config.tune_seeds)
    if tuning and not tuning < seeds:
        raise errors.InputError(
            "tune_seeds must be some of the sweep's seeds, "
            f"{errors.listing(map(str, sorted(seeds)))}, and not all."
        )
    grouped: dict[tuple[str, bool], list[PlannedRun]] = {}
    for run in runs:
        grouped.setdefault((_data_key(run.config, file), run.needs_unit_labels), []).append(run)
    groups = [Group(index, members, file) for index, members in enumerate(grouped.values())]
    if len(groups) > 1 and any(map(_never_ends_or_repeats, groups)):
        raise errors.InputError(
            f"This sweep needs {len(groups)} passes over the data, one after the other, which "
            "standard input or an endless stream does not allow. Use a file, or set data.limit. "
            "Networks share a pass with linear learners only if model.unit is set."
        )
    return Plan(file.config(overrides), runs, groups, defaults or {})


def choices(file: config_file.ConfigFile) -> dict[str, list[str]]:
    """Lists the names that some keys choose from."""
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


def hooks_of(run: PlannedRun, file: config_file.ConfigFile) -> list[str]:
    """Names the config file's functions that a run uses."""
    used = {
        "learners": run.learner in file.learners(),
        "losses": run.config.model.loss in file.losses(),
        "models": run.config.model.name in file.models(),
        "streams": _has_custom_stream(run.config, file),
    }
    return [hook for hook in used if used[hook]]


def warnings(planned: Plan) -> list[str]:
    """Names, in sentences, the parts of the config file that have no effect."""
    file = planned.groups[0].file
    offered = {"model.name": list(file.models()), "data.generator": file.stream_names()}
    return file.near_misses() + [
        f"{file.path} offers {errors.listing(names)}, but {key} chooses none."
        for key, names in offered.items()
        if names and not any(run.config.settings()[key] in names for run in planned.runs)
    ]


def fit_to_data(planned: Plan, schemas: Mapping[int, Schema]) -> Plan:
    """Adds what only the data can tell: rows for durations, and a run for each logged model.

    `schemas` has that of each group that needs one.
    """
    group_of = {run.index: group.index for group in planned.groups for run in group.runs}
    placed = [
        (each, group_of[run.index])
        for run in planned.runs
        for each in _fit_run(run, schemas.get(group_of[run.index], Schema(0)))
    ]
    return _arrange(planned, placed)


def _arrange(planned: Plan, placed: Sequence[tuple[PlannedRun, int]]) -> Plan:
    """Gives the plan these runs, numbered in this order, each in the group of that number."""
    runs = [dataclasses.replace(run, index=index) for index, (run, _) in enumerate(placed)]
    members: dict[int, list[PlannedRun]] = {}
    for run, (_, group) in zip(runs, placed, strict=True):
        members.setdefault(group, []).append(run)
    groups = [Group(index, members[index], planned.groups[0].file) for index in sorted(members)]
    return dataclasses.replace(planned, runs=runs, groups=groups)


def continuing(planned: Plan, places: Sequence[int], started: Mapping[int, int]) -> Plan:
    """Reorders the plan to have the runs at these places first, as a workdir has them.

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
    return _arrange(planned, placed)


def _expand_runs(
    file: config_file.ConfigFile, overrides: keys.Settings, defaults: keys.Settings
) -> list[PlannedRun]:
    """Makes a run of each distinct learner, step size and point of the sweep."""
    runs: dict[str, PlannedRun] = {}
    custom = file.learners()
    declared = file.config({}).settings()
    has_step_size = {name: named.has_step_size for name, named in learners.LEARNERS.items()}
    has_step_size |= {name: custom_learners.has_step_size(own) for name, own in custom.items()}
    points = list(file.sweep(overrides))
    for point in points:
        values.check_user_spelling(overrides | point, declared)
        config = file.config(overrides | point)
        if "learners" not in overrides | point and config.learners == Config().learners:
            config = config.replace({"learners": defaults.get("learners", config.learners)})
        config = _fill_defaults(config, file, defaults)
        varied = {key: value for key, value in point.items() if key not in _PER_RUN}
        shared = config.replace(dict.fromkeys(_PER_RUN, ()))
        for name, step_size in itertools.product(config.learners, config.step_sizes):
            step = step_size if has_step_size[name] else None
            reads = config.model.name in file.models() or config_file.takes_config(custom.get(name))
            ignored = {}
            if name not in custom and not defaults:  # A workdir with its own defaults merges none.
                ignored = _find_ignored_keys(name, shared, varied, points)
            own = shared.replace(ignored)
            heeded = {key: value for key, value in varied.items() if key not in ignored}
            run = PlannedRun(
                len(runs),
                name,
                step,
                own,
                heeded,
                reads_config=reads,
                needs_unit_labels=_needs_unit_labels(name, step, own, file),
            )
            runs.setdefault(repr((name, step, own)), run)
        if config.data.logged:
            alone = not config.learners
            log = PlannedRun(len(runs), "logged", None, shared, varied, 0, is_only_monitored=alone)
            runs.setdefault(repr(shared), log)
    return list(runs.values())


def _needs_unit_labels(
    name: str, step: float | None, config: Config, file: config_file.ConfigFile
) -> bool:
    """Whether a run is a network that learns a file's numbers, in a unit that nobody has given."""
    if not config.data.path or config.model.unit or config.model.loss not in (None, "squared"):
        return False
    if config.model.name:
        return config.model.name == problems.NETWORK
    if name not in file.learners():
        return name in learners.NETWORK_LEARNERS
    with file.explain_errors():
        optimizer = custom_learners.build_optimizer(name, file.learners()[name], step, config, None)
    return custom_learners.find_network_algorithm(optimizer) is not None


def _find_ignored_keys(
    name: str, config: Config, varied: keys.Settings, points: list[keys.Settings]
) -> keys.Settings:
    """Finds the swept keys that make no difference to this learner, each with its first value."""
    own = (key for key in varied if key.startswith(("optimizer.", "model.")))
    values = {key: list(dict.fromkeys(x[key] for x in points if key in x)) for key in own}
    return {
        key: each[0]
        for key, each in values.items()
        if len(each) > 1 and not any(learners.depends_on(name, config, key, x) for x in each)
    }


def has_default_window(run: PlannedRun) -> bool:
    """Whether a run's window was left unset, and so shrinks to fit a short file."""
    return run.is_shortened or (run.config.window == Config().window and "window" not in run.asked)


def choose_window(run: PlannedRun, schema: Schema) -> int:
    """Gives a run's window in rows: its own, or a quarter of a file too short for the default."""
    if not has_default_window(run):
        return int(run.config.window)
    window = int(Config().window)
    rows = schema.ready or schema.rows
    if not rows or rows >= window + int(run.config.burn_in):
        return window
    if schema.ready:  # A schema from an earlier release has none, and keeps the window that it had.
        rows = int(_ROUND_LENGTH * 2.0 ** math.floor(math.log2(rows / _ROUND_LENGTH)))
    return max(rows // 4, 2)


def _fit_run(run: PlannedRun, schema: Schema) -> Iterator[PlannedRun]:
    run = _count_durations(run, schema) if schema.time else run
    window = choose_window(run, schema)
    if window != run.config.window:
        config = run.config.replace({"window": window, "stride": max(window // 10, 1)})
        run = dataclasses.replace(run, config=config, is_shortened=True)
    if run.logged is None:
        yield run
        return
    for model, columns in enumerate(schema.logged_models):
        name = ",".join(schema.logged[column] for column in columns)
        yield dataclasses.replace(run, learner=f"model logged in {name!r}", logged=model)


def _count_durations(run: PlannedRun, schema: Schema) -> PlannedRun:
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
            f"{durations.describe(spacing)} apart."
        )
    return dataclasses.replace(run, config=_with_stride(run.config.replace(counts)), asked=asked)


def _with_stride(config: Config) -> Config:
    """Fills in the default stride, once the window is known in rows."""
    if config.stride or isinstance(config.window, str):
        return config
    return config.replace({"stride": max(config.window // 10, 1)})


def _has_custom_stream(config: Config, file: config_file.ConfigFile) -> bool:
    return config.data.path is None and config.data.generator in file.stream_names()


def _fill_defaults(config: Config, file: config_file.ConfigFile, defaults: keys.Settings) -> Config:
    """Fills in the defaults that depend on other keys, but not on the data."""
    _check(config, file)
    from_file = config.data.path is not None
    name = config.model.name
    ours = None if from_file or _has_custom_stream(config, file) else config.data.generator
    networks = set(config.learners) & set(learners.NETWORK_LEARNERS) - set(file.learners())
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
    if name in file.models():
        chosen["model.intercept"] = False
    return _with_stride(config.replace(chosen))


def _check(config: Config, file: config_file.ConfigFile) -> None:
    settings = config.settings()

    def items(key: str) -> tuple[object, ...]:
        if keys.is_list(key):
            return settings[key]
        return (settings[key],)

    for key in _PER_RUN:
        if not (settings[key] or (key == "learners" and config.data.logged)):
            raise errors.InputError(f"{key} is empty, so there is nothing to run.")
    for key, names in choices(file).items():
        for name in filter(None, items(key)):
            errors.check_choice(key, name, names)
    learners.check_settings([x for x in config.learners if x not in file.learners()], config)
    if config.model.name not in file.models():  # Its own metrics are known only once it is built.
        errors.check_choice("rank_by", config.rank_by, ranking.RANKINGS)
    if config.rank_by == "worst_regret" and not config.regret.enabled:
        raise errors.InputError("rank_by=worst_regret needs regret.enabled.")
    if config.regret.every_length and not config.regret.enabled:
        raise errors.InputError("regret.every_length needs regret.enabled.")
    if 0 < config.tune_until < (0 if isinstance(config.window, str) else config.window):
        raise errors.InputError(f"tune_until must hold a window, of {config.window:,} samples.")
    for key in ("data.lags", "data.label_delay", "window", "burn_in"):
        if not config.data.time and any(map(durations.is_duration, items(key))):
            raise errors.InputError(f"{key} is a length of time, so name a column in data.time.")


def _data_key(config: Config, file: config_file.ConfigFile) -> str:
    """Gives a key that is equal for runs that can share a pipeline."""
    if _has_custom_stream(config, file):  # It may depend on any key.
        return repr(config.replace({"seed": config.data_seed}))
    seed = config.data_seed if config.data.path is None or config.data.shuffle else None
    labels = problems.labels_of(config, file.losses())
    # A series' labels are counted from the last one for some losses only.
    loss = (config.model.loss, config.model.name) if config.data.time else None
    clips = config.data.clip_labels and not labels.classify and target.can_clip_labels(config)
    return repr((config.data, seed, config.model.intercept, labels, loss, clips))


def _never_ends_or_repeats(group: Group) -> bool:
    path = group.config.data.path
    return path == "-" or not (path or group.limit or group.has_custom_stream)
