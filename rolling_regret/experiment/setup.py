"""What stays fixed while a group runs: its learners, its metrics, and which run has which.

Runs that differ only in how they are scored share a learner. Runs with one window, one
comparator and one measure of error share a scope, and so each metric's state.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax

from rolling_regret._core import durations, errors
from rolling_regret.config.config_file import ConfigFile
from rolling_regret.data.schema import Schema
from rolling_regret.data.source import Source
from rolling_regret.experiment import capacity, catalogue, plan
from rolling_regret.metrics import base as metrics
from rolling_regret.metrics import measures
from rolling_regret.models import base as models
from rolling_regret.monitoring import challenger
from rolling_regret.pipeline import learners, problems
from rolling_regret.pipeline.pipeline import Pipeline
from rolling_regret.pipeline.spec import RunSpec
from rolling_regret.regret import comparators, streaming
from rolling_regret.scan import sweep
from rolling_regret.workdir import ranking

_SCORING_KEYS = {"window", "burn_in", "stride", "regret", "coverage", "tune_until"}


class Entry(NamedTuple):
    """A run, with the indices of its learner and of its scope. Logged models come last."""

    run: plan.PlannedRun
    spec: RunSpec
    model: models.Model
    learner: int
    scope: int

    @property
    def rule(self) -> str | None:
        """Its learner's name, if that is one of ours."""
        if "learners" in self.spec.custom:
            return None
        return self.spec.learner


class GroupSetup(NamedTuple):
    """The fixed parts of a group.

    Attributes:
        group: Its runs, as planned.
        source: Its data.
        entries: One for each run.
        members: The distinct learners, in their initial states.
        scopes: The sets of runs that are scored together, and `metrics` the metrics of each.
        budget: The memory that it needs.
    """

    group: plan.Group
    source: Source
    entries: list[Entry]
    members: list[sweep.Member]
    scopes: list[metrics.Scope]
    metrics: list[dict[str, metrics.Metric]]
    budget: capacity.Budget

    @property
    def pipeline(self) -> Pipeline:
        """The pipeline that all its runs share."""
        return self.entries[0].spec.pipeline

    def entry_of(self, learner: int) -> Entry:
        """Finds the first of the runs that share a learner."""
        return next(entry for entry in self.entries if entry.learner == learner)


class _Learner(NamedTuple):
    """An optimizer, which a logged model lacks; a model; and the names of that model's metrics."""

    optimizer: optax.GradientTransformation | None
    model: models.Model
    aux: tuple[str, ...]


def make(
    group: plan.Group, source: Source, on_progress: Callable[[float], None] = lambda share: None
) -> GroupSetup:
    """Builds the learners and the metrics, or refuses a group that cannot fit in memory.

    `on_progress` hears which share of a metric's long result is done.
    """
    runs = group.runs
    specs = [_make_spec(run, group.file, source.schema) for run in runs]
    learner_of = _number_learners(runs)
    first_specs = [specs[learner_of.index(index)] for index in range(max(learner_of) + 1)]
    built = _build_learners(first_specs, group.file, source)
    scope_of = _number_distinct(
        [_scoring_key(run, built[index]) for run, index in zip(runs, learner_of, strict=True)]
    )
    entries = [
        Entry(run, spec, built[learner].model, learner, scope)
        for run, spec, learner, scope in zip(runs, specs, learner_of, scope_of, strict=True)
    ]

    # The AUC needs the scores.
    has_scores = len(source.schema.classes or ()) == 2 and all(x.model.score_loss for x in built)
    scopes = []
    for index in range(max(scope_of) + 1):
        own = [entry for entry in entries if entry.scope == index]
        scope = _make_scope(own, built[own[0].learner].aux, has_scores, source)
        scopes.append(scope._replace(length=source.length, on_progress=on_progress))

    trained = [
        (each.optimizer, each.model.with_scores() if has_scores else each.model)
        for each in built
        if each.optimizer
    ]
    challengers = [_challenger(entry) for entry in entries if entry.run.logged is not None]
    budget = capacity.measure_budget(
        trained + 2 * challengers,  # They learn in float64.
        [scope.window for scope in scopes if scope.regret],
        specs[0].pipeline.features.scale,
        source.length,
    )
    capacity.check(budget)
    members = [
        learners.start_member(optimizer, model, spec.config)
        for (optimizer, model), spec in zip(trained, first_specs, strict=False)
    ]
    metric_tables = [catalogue.metrics_of(scope) for scope in scopes]
    return GroupSetup(group, source, entries, members, scopes, metric_tables, budget)


def _make_spec(run: plan.PlannedRun, file: ConfigFile, schema: Schema) -> RunSpec:
    custom = tuple(hook for hook in plan.hooks_of(run, file) if hook != "streams")
    learner = run.learner if run.logged is None else None
    return RunSpec(schema, run.config, learner, run.step_size, custom, run.needs_unit_labels)


def _number_distinct(keys: Sequence[Hashable]) -> list[int]:
    """Numbers the keys from 0, in the order in which each first comes."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _number_learners(runs: Sequence[plan.PlannedRun]) -> list[int]:
    """Gives the index of each run's learner. The logged models follow the distinct learners."""
    ordered = sorted(runs, key=lambda run: run.logged is not None)
    keys = [_learning_key(run) if run.logged is None else run.index for run in ordered]
    numbers = dict(zip((run.index for run in ordered), _number_distinct(keys), strict=True))
    return [numbers[run.index] for run in runs]


def _build_learners(specs: Sequence[RunSpec], file: ConfigFile, source: Source) -> list[_Learner]:
    """Runs with equal configs get one and the same custom model, and so share its compilation."""
    task = specs[0].task
    if task.classes:
        label_type = np.dtype(np.int32)
    else:
        label_type = jax.dtypes.canonicalize_dtype(source.label_type)
    task = task._replace(packing=source.packing, label_type=label_type)
    shared: dict[str | int, _Learner] = {}
    built = []
    for index, spec in enumerate(specs):
        optimizer = spec.build_optimizer(file)
        key = repr(spec.config) if optimizer and "models" in spec.custom else index
        if key not in shared:
            model = spec.build_model(file, optimizer, task)
            aux: tuple[str, ...] = ()
            if {"models", "losses"} & set(spec.custom):
                with file.explain_errors():
                    aux = problems.find_metric_names(model, task)
            shared[key] = _Learner(optimizer, model, aux)
        built.append(shared[key]._replace(optimizer=optimizer))
    return built


def _challenger(entry: Entry) -> tuple[optax.GradientTransformation, models.Model]:
    config = entry.run.config
    delay = durations.delay_in_rows(config.data.label_delay, entry.spec.schema.spacing)
    scan = challenger.setup_of(entry.model, int(config.window), delay).scan
    return scan.recipe.build(), scan.model


def _make_scope(
    entries: Sequence[Entry], aux: tuple[str, ...], has_scores: bool, source: Source
) -> metrics.Scope:
    first = entries[0]
    config = first.run.config
    if aux:
        errors.check_choice("rank_by", config.rank_by.removeprefix("-"), [*ranking.RANKINGS, *aux])
    regret = None
    if _has_regret(first.run, first.model):
        regret = streaming.Options(
            first.model,
            int(config.window),
            learners.domain_of(config),
            int(config.burn_in),
            **config.regret.model_dump(exclude={"enabled", "every_length"}),
            keeps_weights=False,
        )
    runs = [
        metrics.ScoredRun(
            index=entry.run.index,
            learner=entry.run.learner,
            rule=entry.rule,
            step_size=entry.run.step_size,
            config=entry.run.config,
            model=entry.model,
            logged=entry.run.logged is not None,
        )
        for entry in entries
    ]
    period = _choose_season(first.run, source.schema)
    return metrics.Scope(runs, source.schema, regret, aux, has_scores, period, source.series_names)


def _choose_season(run: plan.PlannedRun, schema: Schema) -> str | None:
    """Says how long ago the seasonal baseline looks.

    That is the window, if it is given as a time; or else the longest season that the window holds.
    """
    if not schema.spacing or "window" in run.asked:
        return run.asked.get("window")
    spacing = schema.step if schema.series and schema.step else schema.spacing
    span = int(run.config.window) * spacing
    if not schema.seasons:
        return f"{span:f}s"
    shortest, *longer = schema.seasons
    held = [x for x in longer if x != "52w" and durations.seconds(x) < 1.05 * span]
    return held[-1] if held else shortest


def _has_regret(run: plan.PlannedRun, model: models.Model) -> bool:
    return run.certifies and model.comparator() is not None


def _learning_key(run: plan.PlannedRun) -> str:
    learning = run.config.model_dump(exclude=None if run.reads_config else _SCORING_KEYS)
    # A learner without a step size tunes itself to the window.
    return repr((run.learner, run.step_size or run.config.window, learning))


def _scoring_key(run: plan.PlannedRun, learner: _Learner) -> str:
    config = run.config
    problem = None
    if _has_regret(run, learner.model):
        chosen = comparators.choose(learner.model, learners.domain_of(config), config.regret.radius)
        problem = chosen.model, chosen.domain
    scoring = (
        config.window,
        config.burn_in,
        config.stride,
        config.coverage,
        config.tune_until,
        config.regret.model_dump(exclude={"enabled"}),
    )
    return repr((problem, measures.measure_of(learner.model), learner.aux, scoring))
