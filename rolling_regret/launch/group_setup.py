"""What stays fixed while a group runs: its learners, its scoreboards, and which run has which.

Runs that differ only in how they are scored share a learner. Runs with one window, one
comparator and one measure of error share a scoreboard.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import optax

from rolling_regret.evaluation import auditing, measures, scoreboard
from rolling_regret.launch import capacity, config_file, learners, modelling, plan, problem
from rolling_regret.models import base as models
from rolling_regret.regret import comparators, tracking
from rolling_regret.scan import sweep
from rolling_regret.streams import base as streams
from rolling_regret.streams.features import history

_SCORING_KEYS = ("window", "burn_in", "stride", "regret.")
_REGRET_OPTIONS = ("rtol", "radius", "max_solves", "every_window", "curve")


class Entry(NamedTuple):
    """A run, with its model and the numbers of its learner and its scoreboard.

    `name` is the learner's in the table of learners, and None for one from a config file or a log.
    The logged models are numbered after the learners.
    """

    run: plan.Run
    name: str | None
    model: models.Model
    learner: int
    board: int
    metrics: tuple[str, ...]


class Audited(NamedTuple):
    run: plan.Run
    plan: auditing.Plan


class Setup(NamedTuple):
    """`members` are the distinct learners, in their initial states.

    If it `has_auc`, there are two classes, and every run's outputs have its scores.
    """

    group: plan.Group
    source: streams.Source
    entries: list[Entry]
    members: list[sweep.Member]
    boards: list[scoreboard.Plan]
    budget: capacity.Budget
    audited: list[Audited]
    has_auc: bool

    def entry_of(self, learner: int) -> Entry:
        """The first of the runs that share a learner."""
        return next(entry for entry in self.entries if entry.learner == learner)

    def learners_on(self, board: int) -> list[int]:
        """The learner of each of a scoreboard's runs."""
        return [entry.learner for entry in self.entries if entry.board == board]


def make(group: plan.Group, source: streams.Source) -> Setup:
    """Builds the learners, or refuses a group that cannot fit in memory."""
    runs, learner_of = group.runs, learner_numbers(group.runs)
    firsts = [learner_of.index(number) for number in range(max(learner_of) + 1)]
    models_made: dict[str, tuple[models.Model, tuple[str, ...]]] = {}
    built = [_built(runs[first], group.file, source, models_made) for first in firsts]
    of_runs = [built[number] for number in learner_of]
    audited = [
        _audited(runs[x], y.model, source)
        for x, y in zip(firsts, built, strict=True)
        if not y.optimizer
    ]
    board_of, board_firsts = _numbered(list(map(_scoring_key, runs, of_runs)))
    entries = [
        Entry(run, own.name, own.model, learner, board, own.metrics)
        for run, own, learner, board in zip(runs, of_runs, learner_of, board_of, strict=True)
    ]
    boards = [
        _board([entry for entry in entries if entry.board == board], source)
        for board in range(len(board_firsts))
    ]
    has_auc = len(source.stream.classes or ()) == 2 and all(x.model.score_loss for x in built)
    pairs = [
        (x.optimizer, x.model.with_scores() if has_auc else x.model) for x in built if x.optimizer
    ]
    challengers = [(x.plan.setup.recipe.build(), x.plan.setup.model) for x in audited]
    windows = [board.window for board in boards if board.regret]
    # A challenger is in float64, and so counts twice.
    budget = capacity.budget(
        pairs + 2 * challengers, windows, group.settings["data.scale"], source.stream.length
    )
    capacity.check(budget)
    members = [learners.started(*x, runs[i].settings) for x, i in zip(pairs, firsts, strict=False)]
    return Setup(group, source, entries, members, boards, budget, audited, has_auc)


class _Built(NamedTuple):
    name: str | None
    optimizer: optax.GradientTransformation | None
    model: models.Model
    metrics: tuple[str, ...]


def _built(
    run: plan.Run,
    file: config_file.ConfigFile,
    source: streams.Source,
    made: dict[str, tuple[models.Model, tuple[str, ...]]],
) -> _Built:
    """Runs with equal settings get one and the same own model, and so share its compilation."""
    own, settings, task = file.learners().get(run.learner), run.settings, problem.Task.of(source)
    name, optimizer = None if own or run.logged is not None else run.learner, None
    if run.logged is None:
        with file.explained() if own else contextlib.nullcontext():
            how = run.step_size, settings, own, source.asides.spacing
            optimizer = learners.optimizer_of(run.learner, *how)
    is_own = bool(optimizer) and settings["model.name"] in file.models()
    if is_own and repr(settings) in made:
        return _Built(name, optimizer, *made[repr(settings)])
    model, metrics = modelling.model_of(name, optimizer, settings, task, file), tuple[str, ...]()
    if is_own or settings["model.loss"] in file.losses():
        with file.explained():
            metrics = modelling.metric_names(model, task)
    made |= {repr(settings): (model, metrics)} if is_own else {}
    return _Built(name, optimizer, model, metrics)


def learner_numbers(runs: Sequence[plan.Run]) -> list[int]:
    """The number of each of a group's runs' learner, as a checkpoint has it."""
    own = [_learning_key(run) if run.logged is None else run.index for run in runs]
    distinct = sorted(dict.fromkeys(own), key=lambda key: isinstance(key, int))
    return list(map(distinct.index, own))


def _audited(run: plan.Run, model: models.Model, source: streams.Source) -> Audited:
    delay = history.usual_delay(run.settings["data.label_delay"], source.asides.spacing)
    return Audited(run, auditing.plan(model, run.settings["window"], delay))


def _board(entries: Sequence[Entry], source: streams.Source) -> scoreboard.Plan:
    run, model = entries[0].run, entries[0].model
    settings, regret = run.settings, None
    window, burn_in = settings["window"], settings["burn_in"]
    if _has_regret(run, model):
        options = {name: settings[f"regret.{name}"] for name in _REGRET_OPTIONS}
        domain = learners.domain_of(settings)
        regret = tracking.Options(model, window, domain=domain, burn_in=burn_in, **options)
    runs = tuple(entry.run.index for entry in entries)
    kind = measures.of(model), source.stream.weighted, bool(source.asides.spacing)
    more = entries[0].metrics, _seeds(entries) if regret else ()
    return scoreboard.Plan(runs, window, burn_in, settings["stride"], regret, *kind, *more)


def _seeds(entries: Sequence[Entry]) -> tuple[tuple[int, ...], ...]:
    """The places of the runs that differ only in seed, on data that has its own."""
    places: dict[str, list[int]] = {}
    for place, run in enumerate(entry.run for entry in entries):
        if run.settings["data.seed"] is not None:
            key = repr((run.learner, run.step_size, run.settings | {"seed": None}))
            places.setdefault(key, []).append(place)
    return tuple(tuple(each) for each in places.values() if len(each) > 1)


def _has_regret(run: plan.Run, model: models.Model) -> bool:
    return run.settings["regret.enabled"] and model.comparator() is not None


def _learning_key(run: plan.Run) -> str:
    unread = () if run.reads_config else _SCORING_KEYS
    learning = sorted(x for x in run.settings.items() if not x[0].startswith(unread))
    # A learner without a step size tunes itself to the window.
    return repr((run.learner, run.step_size or run.settings["window"], learning))


def _scoring_key(run: plan.Run, built: _Built) -> str:
    settings, model = run.settings, built.model
    names = ("window", "burn_in", "stride", *(f"regret.{name}" for name in _REGRET_OPTIONS))
    posed = None
    if _has_regret(run, model):
        chosen = comparators.choose(model, learners.domain_of(settings), settings["regret.radius"])
        posed = chosen.model, chosen.domain
    return repr((posed, measures.of(model), built.metrics, [settings[name] for name in names]))


def _numbered(keys: list[str]) -> tuple[list[int], list[int]]:
    """Each key's number among the distinct keys, and the first place of each of those."""
    distinct = list(dict.fromkeys(keys))
    return [distinct.index(key) for key in keys], [keys.index(key) for key in distinct]
