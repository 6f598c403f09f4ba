"""What stays fixed while a group runs: its learners, its metrics, and which run has which.

Runs that differ only in how they are scored share a learner. Runs with one window, one
comparator and one measure of error share a scope, and so each metric's state.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax

from rolling_regret._core import durations, errors
from rolling_regret.config import config_file
from rolling_regret.data.schema import Schema
from rolling_regret.data.source import Source
from rolling_regret.experiment import capacity, catalogue, plan
from rolling_regret.metrics import base, measures
from rolling_regret.models import base as models
from rolling_regret.monitoring import challenger
from rolling_regret.pipeline import learners, preprocessing, problems
from rolling_regret.regret import comparators, tracking
from rolling_regret.scan import sweep
from rolling_regret.serving.pipeline import Pipeline
from rolling_regret.workdir import ranking

_SCORING_KEYS = {"window", "burn_in", "stride", "regret", "coverage", "tune_until"}


class Entry(NamedTuple):
    """A run, with the numbers of its learner and of its scope. Logged models come last."""

    run: plan.Run
    pipeline: Pipeline
    model: models.Model
    learner: int
    scope: int

    @property
    def rule(self) -> str | None:
        """Its learner's name, if that is one of ours."""
        return None if "learners" in self.pipeline.custom else self.pipeline.learner


class Setup(NamedTuple):
    """`members` are the distinct learners, in their initial states. Each scope has its metrics."""

    group: plan.Group
    source: Source
    entries: list[Entry]
    members: list[sweep.Member]
    scopes: list[base.Scope]
    metrics: list[dict[str, base.Metric]]
    budget: capacity.Budget

    @property
    def preprocessor(self) -> preprocessing.Preprocessor:
        return self.entries[0].pipeline.preprocessor

    def entry_of(self, learner: int) -> Entry:
        """The first of the runs that share a learner."""
        return next(entry for entry in self.entries if entry.learner == learner)


class _Built(NamedTuple):
    """A learner. `aux` names its model's own metrics."""

    optimizer: optax.GradientTransformation | None
    model: models.Model
    aux: tuple[str, ...]


def make(group: plan.Group, source: Source) -> Setup:
    """Builds the learners, or refuses a group that cannot fit in memory."""
    runs = group.runs
    pipelines = [_pipeline(run, group.file, source) for run in runs]
    own = [_learning_key(run) if run.logged is None else run.index for run in runs]
    distinct = sorted(dict.fromkeys(own), key=lambda key: isinstance(key, int))
    learner_of, firsts = list(map(distinct.index, own)), list(map(own.index, distinct))
    built = _built([pipelines[first] for first in firsts], group.file, source)
    scoring = [_scoring_key(run, built[x]) for run, x in zip(runs, learner_of, strict=True)]
    scope_of = list(map(list(dict.fromkeys(scoring)).index, scoring))
    entries = [
        Entry(run, pipeline, built[learner].model, learner, scope)
        for run, pipeline, learner, scope in zip(runs, pipelines, learner_of, scope_of, strict=True)
    ]
    has_scores = len(source.schema.classes or ()) == 2 and all(x.model.score_loss for x in built)
    members_of = ([x for x in entries if x.scope == scope] for scope in range(max(scope_of) + 1))
    scopes = [_scope(each, built[each[0].learner].aux, has_scores, source) for each in members_of]
    pairs = [
        (x.optimizer, x.model.with_scores() if has_scores else x.model)
        for x in built
        if x.optimizer
    ]
    budget = capacity.budget(
        pairs + 2 * [_challenger(x) for x in entries if x.run.logged is not None],  # In float64.
        [scope.window for scope in scopes if scope.regret],
        pipelines[0].preprocessor.scale,
        source.length,
    )
    capacity.check(budget)
    members = [learners.started(*x, runs[i].config) for x, i in zip(pairs, firsts, strict=False)]
    return Setup(group, source, entries, members, scopes, list(map(catalogue.of, scopes)), budget)


def _pipeline(run: plan.Run, file: config_file.ConfigFile, source: Source) -> Pipeline:
    custom = tuple(hook for hook in plan.hooks_of(run, file) if hook != "streams")
    learner = run.learner if run.logged is None else None
    return Pipeline(source.schema, run.config, learner, run.step_size, custom)


def _built(
    pipelines: Sequence[Pipeline], file: config_file.ConfigFile, source: Source
) -> list[_Built]:
    """Runs with equal configs get one and the same custom model, and so share its compilation."""
    task = pipelines[0].task._replace(packing=source.packing)
    label_type = jax.dtypes.canonicalize_dtype(source.label_type)
    task = task._replace(label_type=np.int32 if task.classes else label_type)
    made: dict[str | int, tuple[models.Model, tuple[str, ...]]] = {}
    result = []
    for place, pipeline in enumerate(pipelines):
        optimizer = pipeline.optimizer(file)
        key = repr(pipeline.config) if optimizer and "models" in pipeline.custom else place
        if key not in made:
            model, aux = pipeline.model(file, optimizer, task), tuple[str, ...]()
            if {"models", "losses"} & set(pipeline.custom):
                with file.explained():
                    aux = problems.metric_names(model, task)
            made[key] = model, aux
        result.append(_Built(optimizer, *made[key]))
    return result


def _challenger(entry: Entry) -> tuple[optax.GradientTransformation, models.Model]:
    config = entry.run.config
    delay = durations.delay_in_rows(config.data.label_delay, entry.pipeline.schema.spacing)
    scan = challenger.setup_of(entry.model, int(config.window), delay).scan
    return scan.recipe.build(), scan.model


def _scope(
    entries: Sequence[Entry], aux: tuple[str, ...], has_scores: bool, source: Source
) -> base.Scope:
    run, _, model = entries[0][:3]
    config, window = run.config, int(run.config.window)
    if aux:
        errors.check_choice("rank_by", config.rank_by.removeprefix("-"), [*ranking.RANKINGS, *aux])
    regret = None
    if _has_regret(run, model):
        options = config.regret.model_dump(exclude={"enabled"})
        domain, burn_in = learners.domain_of(config), int(config.burn_in)
        regret = tracking.Options(model, window, domain, burn_in, **options, keeps_weights=False)
    runs = [
        base.ScoredRun(
            x.run.index,
            x.run.learner,
            x.rule,
            x.run.step_size,
            x.run.config,
            x.model,
            x.run.logged is not None,
        )
        for x in entries
    ]
    period = _period(run, source.schema)
    return base.Scope(runs, source.schema, regret, aux, has_scores, period, source.series_names)


def _period(run: plan.Run, schema: Schema) -> str | None:
    """The window, if that is given as a time; or else the longest season that it holds."""
    if not schema.spacing or "window" in run.asked:
        return run.asked.get("window")
    span = int(run.config.window) * (
        schema.step if schema.series and schema.step else schema.spacing
    )
    held = [
        x
        for x in schema.seasons
        if durations.seconds(x) < 1.05 * span and (x != "52w" or x == schema.seasons[0])
    ]
    return (held or schema.seasons[:1] or [f"{span:f}s"])[-1]


def _has_regret(run: plan.Run, model: models.Model) -> bool:
    return run.config.regret.enabled and model.comparator() is not None


def _learning_key(run: plan.Run) -> str:
    learning = run.config.model_dump(exclude=None if run.reads_config else _SCORING_KEYS)
    # A learner without a step size tunes itself to the window.
    return repr((run.learner, run.step_size or run.config.window, learning))


def _scoring_key(run: plan.Run, built: _Built) -> str:
    config, model, posed = run.config, built.model, None
    if _has_regret(run, model):
        chosen = comparators.choose(model, learners.domain_of(config), config.regret.radius)
        posed = chosen.model, chosen.domain
    scoring = (
        config.window,
        config.burn_in,
        config.stride,
        config.coverage,
        config.tune_until,
        config.regret.model_dump(exclude={"enabled"}),
    )
    return repr((posed, measures.of(model), built.aux, scoring))
