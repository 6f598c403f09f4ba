"""What stays fixed while a group runs: its learners, its scoreboards, and which run has which.

Runs that differ only in how they are scored share a learner. Runs with one window, one
comparator and one measure of error share a scoreboard.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rolling_regret.evaluation import auditing, measures, scoreboard
from rolling_regret.launch import capacity, learners, plan, problem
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


class Audited(NamedTuple):
    run: plan.Run
    plan: auditing.Plan


class Setup(NamedTuple):
    """`members` are the distinct learners, in their initial states."""

    group: plan.Group
    source: streams.Source
    entries: list[Entry]
    members: list[sweep.Member]
    boards: list[scoreboard.Plan]
    budget: capacity.Budget
    audited: list[Audited]

    @property
    def has_auc(self) -> bool:
        """Whether there are two classes, and so every run's outputs have its scores."""
        return len(self.source.stream.classes or ()) == 2

    def entry_of(self, learner: int) -> Entry:
        """The first of the runs that share a learner."""
        return next(entry for entry in self.entries if entry.learner == learner)

    def learners_on(self, board: int) -> list[int]:
        """The learner of each of a scoreboard's runs."""
        return [entry.learner for entry in self.entries if entry.board == board]


def make(group: plan.Group, source: streams.Source) -> Setup:
    """Builds the learners, or refuses a group that cannot fit in memory."""
    runs, own = group.runs, group.file.learners()
    names = [None if run.learner in own or run.logged is not None else run.learner for run in runs]
    own_losses = group.file.losses()
    made = [
        learners.model_of(name, run.settings, problem.Task.of(source), own_losses)
        for name, run in zip(names, runs, strict=True)
    ]
    with group.file.explained():
        for model in {x for x, run in zip(made, runs, strict=True) if _loss(run) in own_losses}:
            problem.try_out(model)
    learner_of = learner_numbers(runs)
    audited = [
        _audited(x, y, source) for x, y in zip(runs, made, strict=True) if x.logged is not None
    ]
    board_of, board_firsts = _numbered(list(map(_scoring_key, runs, made)))
    entries = list(map(Entry, runs, names, made, learner_of, board_of))
    boards = [
        _board([entry for entry in entries if entry.board == board], source)
        for board in range(len(board_firsts))
    ]
    distinct = [entries[learner_of.index(x)] for x in range(max(learner_of) + 1 - len(audited))]
    members, budget = _members(group, source, distinct, boards, audited)
    return Setup(group, source, entries, members, boards, budget, audited)


def learner_numbers(runs: Sequence[plan.Run]) -> list[int]:
    """The number of each of a group's runs' learner, as a checkpoint has it."""
    own = [_learning_key(run) if run.logged is None else run.index for run in runs]
    distinct = sorted(dict.fromkeys(own), key=lambda key: isinstance(key, int))
    return list(map(distinct.index, own))


def _audited(run: plan.Run, model: models.Model, source: streams.Source) -> Audited:
    delay = history.usual_delay(run.settings["data.label_delay"], source.asides.spacing)
    return Audited(run, auditing.plan(model, run.settings["window"], delay))


def _members(
    group: plan.Group,
    source: streams.Source,
    entries: Sequence[Entry],
    boards: Sequence[scoreboard.Plan],
    audited: Sequence[Audited],
) -> tuple[list[sweep.Member], capacity.Budget]:
    own, runs = group.file.learners(), [entry.run for entry in entries]
    with group.file.explained():
        optimizers = [
            learners.optimizer_of(
                run.learner,
                run.step_size,
                run.settings,
                own.get(run.learner),
                source.asides.spacing,
            )
            for run in runs
        ]
    binary = len(source.stream.classes or ()) == 2
    made = (entry.model.with_scores() if binary else entry.model for entry in entries)
    pairs = list(zip(optimizers, made, strict=True))
    challengers = [(x.plan.setup.recipe.build(), x.plan.setup.model) for x in audited]
    windows = [board.window for board in boards if board.regret]
    # A challenger is in float64, and so counts twice.
    budget = capacity.budget(
        pairs + 2 * challengers, windows, group.settings["data.scale"], source.stream.length
    )
    capacity.check(budget)
    members = [learners.started(*pair, run.settings) for pair, run in zip(pairs, runs, strict=True)]
    return members, budget


def _board(entries: Sequence[Entry], source: streams.Source) -> scoreboard.Plan:
    run, model = entries[0].run, entries[0].model
    settings, regret = run.settings, None
    window, burn_in = settings["window"], settings["burn_in"]
    if _has_regret(run, model):
        options = {name: settings[f"regret.{name}"] for name in _REGRET_OPTIONS}
        domain = learners.domain_of(settings)
        regret = tracking.plan(model, window, domain=domain, burn_in=burn_in, **options)
    runs = tuple(entry.run.index for entry in entries)
    kind = measures.of(model), source.stream.weighted, bool(source.asides.spacing)
    return scoreboard.Plan(runs, window, burn_in, settings["stride"], regret, *kind)


def _loss(run: plan.Run) -> str | None:
    return run.settings["model.loss"]


def _has_regret(run: plan.Run, model: models.Model) -> bool:
    return run.settings["regret.enabled"] and model.comparator() is not None


def _learning_key(run: plan.Run) -> str:
    learning = [value for key, value in run.settings.items() if not key.startswith(_SCORING_KEYS)]
    # A learner without a step size tunes itself to the window.
    return repr((run.learner, run.step_size or run.settings["window"], learning))


def _scoring_key(run: plan.Run, model: models.Model) -> str:
    settings = run.settings
    names = ("window", "burn_in", "stride", *(f"regret.{name}" for name in _REGRET_OPTIONS))
    posed = None
    if _has_regret(run, model):
        chosen = comparators.choose(model, learners.domain_of(settings), settings["regret.radius"])
        posed = chosen.model, chosen.domain
    return repr((posed, measures.of(model), [settings[name] for name in names]))


def _numbered(keys: list[str]) -> tuple[list[int], list[int]]:
    """Each key's number among the distinct keys, and the first place of each of those."""
    distinct = list(dict.fromkeys(keys))
    return [distinct.index(key) for key in keys], [keys.index(key) for key in distinct]
