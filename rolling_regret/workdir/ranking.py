"""Decides which runs can be compared with each other, and ranks them.

Runs that differ only in their seeds make a `Contender`. Contenders that differ only in step size
are a family. Those that solve one problem (the same data, loss and window) make a `Comparison`.

One outlying label can make every learner's worst window about the same, so that noise would pick
the winner. Where the data has outliers, contenders are therefore ranked by the other rows.
A ranking by the worst window puts those that have not learnt (`learning.py`) after the others.
Where that window is only the learners' start, they are ranked by the windows that follow it.
"""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from rolling_regret.metrics import scores as scores_lib
from rolling_regret.metrics.scores import Scores
from rolling_regret.workdir import learning, summaries, swept

Measure = Callable[[Scores], float]
Seeds = tuple[int, object]  # A run's own, and its data's.


def worst_loss(scores: Scores) -> float:
    """Returns the total loss of the worst window."""
    return scores.worst_loss.value


def after_start(scores: Scores) -> float:
    """Returns the total loss of the worst window after the start, or NaN if there is none."""
    if scores.after_start:
        return scores.after_start.value
    return math.nan


def mean_loss(scores: Scores) -> float:
    """Returns the mean loss over the stream."""
    return scores.mean_loss


def mean_error(scores: Scores) -> float:
    """Returns the error over the stream."""
    return scores.error.mean


def regret_lower(scores: Scores) -> float:
    """Returns the lower bound on the worst regret, or NaN if there is none."""
    if scores.worst_regret:
        return scores.worst_regret.lower
    return math.nan


def regret_upper(scores: Scores) -> float:
    """Returns the upper bound on the worst regret, or NaN if there is none."""
    if scores.worst_regret:
        return scores.worst_regret.upper
    return math.nan


def auc(scores: Scores) -> float:
    """Returns the area under the ROC curve, or NaN if there is none."""
    if scores.auc is None:
        return math.nan
    return scores.auc


def metric(name: str, field: str = "mean") -> Measure:
    """Returns the measure that reads a field of one of a model's own metrics, or else NaN."""

    def measure(scores: Scores) -> float:
        if not scores.metrics or name not in scores.metrics:
            return math.nan
        return getattr(scores.metrics[name], field)

    return measure


RANKINGS: dict[str, Measure] = {
    "worst_loss": worst_loss,
    "mean_loss": mean_loss,
    "error": mean_error,
    "worst_regret": regret_upper,
}
_OUR_MEASURES = RANKINGS | {"after_start": after_start}


def ranked_by(name: str) -> Measure:
    """Returns the measure that `rank_by` names. A leading minus negates a model's own metric."""
    if name.startswith("-"):
        measure = metric(name.removeprefix("-"))
        return lambda scores: -measure(scores)
    return _OUR_MEASURES.get(name) or metric(name)


def without_outliers(name: str) -> Measure:
    """Returns `ranked_by(name)`, but over the other rows in a run that has set outliers apart."""
    over_all_rows = ranked_by(name)

    def measure(scores: Scores) -> float:
        others = scores.without_outliers or {}
        if name in _OUR_MEASURES and name in others:
            return others[name]
        return over_all_rows(scores)

    return measure


@dataclasses.dataclass(frozen=True)
class Contender:
    """A learner with its settings: runs that differ only in seed.

    Attributes:
        index: That of its first run, among the summary's.
        tuning: Its measure on the data that steps are chosen on, if that is set apart.
        has_outliers: Whether any run on its problem, its own or a rival's, met outliers.
        has_learnt: False if it is passed over, as it did more like a trivial predictor than like
            the best of its rivals. `has_learnt_in_tuning` is the same on the data of `tuning`.
        skips_start: Whether its problem is ranked by the worst window after the start.
        shared_keys: The swept keys in which none of its rivals differs, and which its name omits.
    """

    learner: str
    step_size: float | None
    runs: list[summaries.RunSummary]
    index: int
    tuning: float | None = None
    has_outliers: bool = False
    has_learnt: bool = True
    has_learnt_in_tuning: bool = True
    skips_start: bool = False
    shared_keys: frozenset[str] = frozenset()

    @property
    def is_own(self) -> bool:
        """Whether it is a config file's own learner."""
        return self.runs[0].is_own

    @property
    def family(self) -> str:
        """Its name without the step size."""
        return self._name_with(swept.read_method(self.runs[0]))

    @property
    def method(self) -> str:
        """Its family, without the settings that only say how it is scored."""
        return self._name_with(swept.drop_scoring(swept.read_method(self.runs[0])))

    @property
    def name(self) -> str:
        """Its family and its step size."""
        if self.step_size is None:
            return self.family
        return f"{self.family} at step {self.step_size:.3g}"

    @property
    def status(self) -> summaries.Status:
        """It has diverged if any seed has, and is "ok" only if every seed is."""
        if self.diverged_runs:
            return "diverged"
        if all(run.status == "ok" for run in self.runs):
            return "ok"
        return "pending"

    @property
    def diverged_runs(self) -> list[summaries.RunSummary]:
        """Those of its runs that diverged."""
        return [run for run in self.runs if run.status == "diverged"]

    @property
    def rank_by(self) -> str:
        """The name of what it is ranked by. No regret is certified without the outliers."""
        name = self.runs[0].rank_by
        if self.has_outliers and name == "worst_regret":
            return "worst_loss"
        return name

    @property
    def ranks_without_outliers(self) -> bool:
        """Whether its rank leaves some rows out. A model's own metrics take in every row."""
        return self.has_outliers and self.rank_by in RANKINGS

    @property
    def worst_measure(self) -> Measure:
        """The measure of its worst window as a ranking sees it: without outliers, or the start."""
        return without_outliers("after_start" if self.skips_start else "worst_loss")

    @property
    def ranked(self) -> Measure:
        """The measure that it is ranked by."""
        if self.rank_by == "worst_loss":
            return self.worst_measure
        return without_outliers(self.rank_by)

    def worst_window(self, run: summaries.RunSummary) -> scores_lib.WorstLoss:
        """Returns one of its runs' worst window over all rows, after the start if it skips that."""
        if self.skips_start and run.scored.after_start:
            return run.scored.after_start
        return run.scored.worst_loss

    @property
    def measure(self) -> float:
        """The value that it is ranked by: the less, the better. Infinite if it has none."""
        if self.status != "ok":
            return math.inf
        return _nan_to_infinity(self.mean(self.ranked))

    @property
    def worst_loss(self) -> float:
        """The loss of its worst window, over all rows. Infinite if it has none."""
        if self.status == "ok":
            return self.mean(worst_loss)
        return math.inf

    @property
    def metric_names(self) -> list[str]:
        """The names of its model's own metrics."""
        for run in self.runs:
            if run.scores:
                return list(run.scores.metrics or {})
        return []

    @property
    def expected_regret(self) -> scores_lib.WorstRegret | None:
        """The paper's equation 3, if all its seeds saw one stream together."""
        if self.status != "ok":
            return None
        expected = self.runs[0].scored.expected_regret
        if expected and expected.seeds == len(self.runs):
            return expected.worst
        return None

    def values(self, measure: Measure) -> list[float]:
        """Returns the measure of each run, with NaN for a run that has no scores."""
        return [measure(run.scores) if run.scores else math.nan for run in self.runs]

    def mean(self, measure: Measure) -> float:
        """Averages a measure over the seeds."""
        return statistics.fmean(self.values(measure))

    def error(self, baseline: str | None = None) -> scores_lib.Error:
        """Averages its error over the seeds, or that of the named baseline on its data."""
        if baseline:
            errors = [run.scored.baselines[baseline] for run in self.runs]
        else:
            errors = [run.scored.error for run in self.runs]
        return scores_lib.Error(
            mean=statistics.fmean(error.mean for error in errors),
            worst=statistics.fmean(error.worst for error in errors),
        )

    def fair_error(self, baseline: str | None = None) -> scores_lib.Error:
        """Is `error`, but without any outliers, in which case the worst window's is NaN.

        The baselines then go by the labels as they were clipped, like the learners.
        """
        if not self.compares_without_outliers:
            return self.error(baseline)
        key = f"{baseline}_error" if baseline else "error"

        def measure(scores: Scores) -> float:
            error = scores.baselines[baseline] if baseline else scores.error
            return (scores.without_outliers or {}).get(key, error.mean)

        return scores_lib.Error(self.mean(measure), worst=math.nan)

    @property
    def compares_without_outliers(self) -> bool:
        """Whether it and the baselines have errors that leave out some outliers."""
        return any(
            "running_guess_error" in (run.scored.without_outliers or ()) for run in self.runs
        )

    def _name_with(self, settings: swept.Settings) -> str:
        settings = {key: value for key, value in settings.items() if key not in self.shared_keys}
        if not settings:
            return self.learner
        return f"{self.learner} ({swept.format_settings(settings)})"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The contenders on one problem, best first. With tuning, the chosen steps come before all."""

    name: str
    contenders: list[Contender]

    @property
    def window(self) -> int:
        """The length of the problem's windows."""
        return self.contenders[0].runs[0].window

    @property
    def runs(self) -> list[summaries.RunSummary]:
        """All its contenders' runs."""
        return [run for contender in self.contenders for run in contender.runs]

    @property
    def winner(self) -> Contender | None:
        """The first contender, unless even that one has no result."""
        first = self.contenders[0]
        return first if first.status == "ok" else None

    @property
    def label(self) -> str:
        """Its name with each file's own name in place of its path, for figures and tables."""
        return swept.format_settings(self._show_settings())

    def label_by(self, keys: Sequence[str]) -> str:
        """Returns just the values that the sweep gives these keys, likewise without paths."""
        return ", ".join(str(value) for key, value in self._show_settings().items() if key in keys)

    def _show_settings(self) -> swept.Settings:
        return swept.hide_folders(swept.read_problem(self.contenders[0].runs[0]))

    @property
    def first_of_each(self) -> list[Contender]:
        """The chosen step size of each family, best first, whether or not it has a result."""
        return list(_first_by_family(self.contenders).values())

    @property
    def best_of_each(self) -> list[Contender]:
        """The best step size of each family that has one that did not diverge, best first."""
        return [best for best in self.first_of_each if best.status == "ok"]

    @property
    def passed_over(self) -> list[Contender]:
        """Those that would be ahead of some other contender if they had learnt, best first."""
        learnt = [each.measure for each in self.contenders if each.has_learnt]
        last = max(filter(math.isfinite, learnt), default=-math.inf)
        passed = [each for each in self.contenders if not each.has_learnt and each.measure < last]
        return sorted(passed, key=lambda contender: contender.measure)

    @property
    def families(self) -> list[str]:
        """Every family's name, best first."""
        return list(_first_by_family(self.contenders))

    def settings(self, without: Sequence[str]) -> str:
        """Returns its label without these keys."""
        settings = self._show_settings()
        return swept.format_settings({key: settings[key] for key in settings if key not in without})

    def steps_of(self, family: str) -> list[Contender]:
        """Returns a family's contenders, by rising step size."""
        members = [contender for contender in self.contenders if contender.family == family]
        return sorted(members, key=lambda contender: contender.step_size or 0)


class _ContenderKey(NamedTuple):
    """What the seeds of one contender share."""

    learner: str
    step_size: float | None
    settings: str


def compare_runs(runs: Sequence[summaries.RunSummary]) -> list[Comparison]:
    """Groups the runs by problem, in the sweep's order, and ranks each group."""
    problems: dict[str, dict[int, summaries.RunSummary]] = {}
    for index, run in enumerate(runs):
        name = swept.format_settings(swept.read_problem(run))
        problems.setdefault(name, {})[index] = run
    return [_compare(name, members, len(problems) > 1) for name, members in problems.items()]


def _compare(name: str, runs: Mapping[int, summaries.RunSummary], has_others: bool) -> Comparison:
    """Ranks one problem's runs, after the start if that is some learner's worst window."""
    # A learner must have one name on all problems, even if each has its own domain, say.
    shared = swept.find_shared_keys(list(runs.values())) if has_others else frozenset()
    scored = [run for run in runs.values() if run.scores]
    if scored and all(run.scored.after_start and run.rank_by == "worst_loss" for run in scored):
        later = Comparison(name, _rank(_group_seeds(runs, shared, skips_start=True)))
        learners = [best for best in later.best_of_each if not best.runs[0].logged]
        if any(best.mean(without_outliers("worst_loss")) > best.measure for best in learners):
            return later
    return Comparison(name, _rank(_group_seeds(runs, shared, skips_start=False)))


def _group_seeds(
    runs: Mapping[int, summaries.RunSummary], shared_keys: frozenset[str], skips_start: bool
) -> list[Contender]:
    """Makes the contenders of one problem's runs, which are given by their indices."""
    groups: dict[_ContenderKey, dict[int, summaries.RunSummary]] = {}
    for index, run in runs.items():
        settings = swept.format_settings(swept.read_settings(run), show=repr)
        groups.setdefault(_ContenderKey(run.learner, run.step_size, settings), {})[index] = run
    has_outliers = any(run.scores and run.scores.without_outliers for run in runs.values())
    contenders = [
        _make_contender(seeds, has_outliers, shared_keys, skips_start) for seeds in groups.values()
    ]
    all_runs = [list(seeds.values()) for seeds in groups.values()]
    learnt = learning.find_learnt([contender.runs for contender in contenders])
    # A step is chosen without a look at the data that it is judged on.
    tuning_runs = [[run for run in seeds if run.tunes] or seeds for seeds in all_runs]
    learnt_in_tuning = learning.find_learnt(tuning_runs, for_tuning=True)
    return list(map(_mark_learnt, contenders, learnt, learnt_in_tuning))


def _mark_learnt(contender: Contender, has_learnt: bool, has_learnt_in_tuning: bool) -> Contender:
    """Records whether it has learnt, if it is ranked by a worst window."""
    if contender.rank_by not in ("worst_loss", "worst_regret"):
        return contender
    return dataclasses.replace(
        contender, has_learnt=has_learnt, has_learnt_in_tuning=has_learnt_in_tuning
    )


def _make_contender(
    seeds: Mapping[int, summaries.RunSummary],
    has_outliers: bool,
    shared_keys: frozenset[str],
    skips_start: bool,
) -> Contender:
    """Makes a contender of the seeds that are judged. Any others give its `tuning`."""
    judged = [index for index, run in seeds.items() if not run.tunes] or list(seeds)
    first = seeds[judged[0]]
    contender = Contender(
        learner=first.learner,
        step_size=first.step_size,
        runs=[seeds[index] for index in judged],
        index=judged[0],
        has_outliers=has_outliers,
        skips_start=skips_start,
        shared_keys=shared_keys,
    )
    tuning_runs = [run for index, run in seeds.items() if index not in judged]
    if tuning_runs:
        tuning = dataclasses.replace(contender, runs=tuning_runs).measure
        return dataclasses.replace(contender, tuning=tuning)
    if first.tune_until:
        return dataclasses.replace(contender, tuning=_measure_before_tune_until(contender))
    return contender


def _measure_before_tune_until(contender: Contender) -> float:
    """Returns its measure on the samples before `tune_until`, where no regret is certified."""
    rank_by = contender.rank_by.replace("worst_regret", "worst_loss")
    name = rank_by.removeprefix("-")
    value = contender.mean(lambda scores: (scores.tuning or {}).get(name, math.nan))
    if rank_by.startswith("-"):
        value = -value
    return _nan_to_infinity(value)


def _rank(contenders: list[Contender]) -> list[Contender]:
    """Sorts contenders best first. With tuning, each family's chosen step precedes all others."""

    def judge(contender: Contender) -> tuple[int, float]:
        if not math.isfinite(contender.measure):
            return 2, math.inf
        if not contender.has_learnt:  # Among these, the worst window would favour the idlest.
            return 1, contender.mean(without_outliers("mean_loss"))
        return 0, contender.measure

    def tuning_measure(contender: Contender) -> tuple[int, float]:
        if contender.tuning is None:
            return judge(contender)
        if not math.isfinite(contender.tuning):
            return 2, math.inf
        return int(not contender.has_learnt_in_tuning), contender.tuning

    chosen = _first_by_family(sorted(contenders, key=tuning_measure))

    def sort_key(contender: Contender) -> tuple[bool, tuple[int, float], float]:
        is_unchosen = contender.tuning is not None and chosen[contender.family] is not contender
        tie_break = math.inf
        if contender.status == "ok":
            tie_break = contender.mean(contender.worst_measure)
        return is_unchosen, judge(contender), tie_break

    return sorted(contenders, key=sort_key)


def _first_by_family(contenders: Iterable[Contender]) -> dict[str, Contender]:
    first: dict[str, Contender] = {}
    for contender in contenders:
        first.setdefault(contender.family, contender)
    return first


def _nan_to_infinity(value: float) -> float:
    return math.inf if math.isnan(value) else value


def paired_differences(first: Contender, second: Contender) -> list[float]:
    """Returns the second's ranking measure less the first's, for each seed that both have."""
    measure = first.ranked
    second_by_seed = {seeds_of(run): measure(run.scored) for run in second.runs}
    return [
        second_by_seed[seeds_of(run)] - measure(run.scored)
        for run in first.runs
        if seeds_of(run) in second_by_seed
    ]


def seeds_of(run: summaries.RunSummary) -> Seeds:
    """Returns what pairs a run with its rivals' runs."""
    return run.seed, run.overrides.get("data.seed")
