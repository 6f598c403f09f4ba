"""Which runs can be compared with each other, and how they rank."""

import dataclasses
import json
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rolling_regret.metrics import scores
from rolling_regret.workdir import records

Measure = Callable[[scores.Scores], float]

# Runs that differ in any of these solve different problems.
_PROBLEM_KEYS = (
    "data.",
    "model.loss",
    "model.quantile",
    "model.delta",
    "model.l2",
    "window",
    "burn_in",
)
_SCORING_KEYS = ("stride", "regret.")
# A sweep may tie these to the window, and still be about one problem.
_TIED_KEYS = ("burn_in", "data.limit", "data.period")


def worst_loss(scores: scores.Scores) -> float:
    return scores.worst_loss.value


def regret_lower(scores: scores.Scores) -> float:
    return scores.worst_regret.lower if scores.worst_regret else math.nan


def regret_upper(scores: scores.Scores) -> float:
    return scores.worst_regret.upper if scores.worst_regret else math.nan


def metric(name: str, field: str = "mean") -> Measure:
    """A field of one of a model's own metrics."""
    return lambda scores: getattr((scores.metrics or {}).get(name), field, math.nan)


def ranked_by(name: str) -> Measure:
    """The measure that `rank_by` names."""
    if name.startswith("-"):
        return lambda scores: -metric(name[1:])(scores)
    return RANKINGS.get(name) or metric(name)


RANKINGS: dict[str, Measure] = {
    "worst_loss": worst_loss,
    "mean_loss": lambda scores: scores.mean_loss,
    "error": lambda scores: scores.error.mean,
    "worst_regret": regret_upper,
}


@dataclasses.dataclass(frozen=True)
class Contender:
    """A learner with its settings: runs that differ only in seed. The first is at `index`.

    `tuning` is its measure on the data that steps are chosen on, if that is set apart.
    """

    learner: str
    step_size: float | None
    runs: list[records.RunSummary]
    index: int
    tuning: float | None = None

    @property
    def family(self) -> str:
        """Its name without the step size."""
        return f"{self.learner} ({self._own_settings})" if self._own_settings else self.learner

    @property
    def method(self) -> str:
        """Its family, without the settings that only say how it is scored."""
        own = [x for x in _of_method(self.runs[0]) if not x[0].startswith(_SCORING_KEYS)]
        return f"{self.learner} ({_described(own)})" if own else self.learner

    @property
    def name(self) -> str:
        return self.family + ("" if self.step_size is None else f" at step {self.step_size:.3g}")

    @property
    def status(self) -> records.Status:
        if self.diverged_runs:
            return "diverged"
        return "ok" if all(run.status == "ok" for run in self.runs) else "pending"

    @property
    def diverged_runs(self) -> list[records.RunSummary]:
        return [run for run in self.runs if run.status == "diverged"]

    @property
    def worst_loss(self) -> float:
        return self.mean(worst_loss) if self.status == "ok" else math.inf

    @property
    def measure(self) -> float:
        """What it is ranked by: the less, the better."""
        value = self.mean(ranked_by(self.runs[0].rank_by)) if self.status == "ok" else math.inf
        return math.inf if math.isnan(value) else value

    def values(self, measure: Measure) -> list[float]:
        """The measure of each run, NaN where it has no scores."""
        return [measure(run.scores) if run.scores else math.nan for run in self.runs]

    def mean(self, measure: Measure) -> float:
        return statistics.fmean(self.values(measure))

    @property
    def metric_names(self) -> list[str]:
        return list(next((x.scores.metrics or {} for x in self.runs if x.scores), {}))

    @property
    def expected_regret(self) -> scores.WorstRegret | None:
        """Equation 3, if all its seeds saw one stream together."""
        found = self.runs[0].scored.expected_regret if self.status == "ok" else None
        return found.worst if found and found.seeds == len(self.runs) else None

    def error(self, baseline: str | None = None) -> scores.Error:
        """Its error, or the named baseline's on its data, averaged over the seeds."""
        found = [x.scored.baselines[baseline] if baseline else x.scored.error for x in self.runs]
        return scores.Error(
            statistics.fmean(x.mean for x in found), statistics.fmean(x.worst for x in found)
        )

    @property
    def _own_settings(self) -> str:
        return _described(_of_method(self.runs[0]))


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The contenders on one problem, best first. With tuning, the chosen steps come before all."""

    name: str
    contenders: list[Contender]

    @property
    def window(self) -> int:
        return self.contenders[0].runs[0].window

    def settings(self, without: Sequence[str]) -> str:
        """Its name, without these keys."""
        return _described(x for x in _of_problem(self.contenders[0].runs[0]) if x[0] not in without)

    @property
    def winner(self) -> Contender | None:
        return self.contenders[0] if self.contenders[0].status == "ok" else None

    @property
    def best_of_each(self) -> list[Contender]:
        """The best step size of each family that has one that did not diverge, best first."""
        best: dict[str, Contender] = {}
        for contender in self.contenders:
            best.setdefault(contender.family, contender)
        return [x for x in best.values() if x.status == "ok"]

    @property
    def families(self) -> list[str]:
        """Every family's name, best first."""
        return list(dict.fromkeys(each.family for each in self.contenders))

    def steps_of(self, family: str) -> list[Contender]:
        """A family's contenders, by step size."""
        members = (each for each in self.contenders if each.family == family)
        return sorted(members, key=lambda contender: contender.step_size or 0)


def comparisons(runs: Sequence[records.RunSummary]) -> list[Comparison]:
    """The runs grouped by problem, in the sweep's order."""
    problems: dict[str, dict[tuple[str, float | None, str], list[int]]] = {}
    for index, run in enumerate(runs):
        problem = _described(_of_problem(run))
        key = (run.learner, run.step_size, _described(varied(run), repr))
        problems.setdefault(problem, {}).setdefault(key, []).append(index)
    result = []
    for name, members in problems.items():
        contenders = [
            _contender(learner, step_size, seeds, runs)
            for (learner, step_size, _), seeds in members.items()
        ]
        chosen: dict[str, Contender] = {}
        for each in sorted(contenders, key=lambda x: x.measure if x.tuning is None else x.tuning):
            chosen.setdefault(each.family, each)
        contenders.sort(
            key=lambda x: (
                x.tuning is not None and chosen[x.family] is not x,
                x.measure,
                x.worst_loss,
            )
        )
        result.append(Comparison(name, contenders))
    return result


def _contender(
    learner: str, step_size: float | None, seeds: list[int], runs: Sequence[records.RunSummary]
) -> Contender:
    judged = [index for index in seeds if not runs[index].tunes] or seeds
    whole = Contender(learner, step_size, [runs[index] for index in judged], judged[0])
    if tuners := [runs[index] for index in seeds if index not in judged]:
        return dataclasses.replace(whole, tuning=Contender(learner, step_size, tuners, 0).measure)
    if not whole.runs[0].tune_until:
        return whole
    name = whole.runs[0].rank_by.replace("worst_regret", "worst_loss")
    value = whole.mean(lambda x: (x.tuning or {}).get(name.removeprefix("-"), math.nan))
    value *= -1 if name.startswith("-") else 1
    return dataclasses.replace(whole, tuning=math.inf if math.isnan(value) else value)


def window_series(found: Sequence[Comparison]) -> dict[str, list[Comparison]]:
    """By what they share, the comparisons that pose one problem at several windows, in order."""

    def grouped(members: Sequence[Comparison], *tied: str) -> dict[str, list[Comparison]]:
        groups: dict[str, list[Comparison]] = {}
        for each in sorted(members, key=lambda comparison: comparison.window):
            groups.setdefault(each.settings(without=("window", *tied)), []).append(each)
        return groups

    series: dict[str, list[Comparison]] = {}
    for name, members in grouped(found, *_TIED_KEYS).items():
        distinct = len({each.window for each in members}) == len(members)
        series |= {name: members} if distinct else grouped(members)
    return {
        name: members for name, members in series.items() if members[0].window < members[-1].window
    }


def paired_differences(first: Contender, second: Contender) -> list[float]:
    """The second's measure less the first's, for each seed that both have."""
    measure = ranked_by(first.runs[0].rank_by)
    theirs = {_seeds(run): measure(run.scored) for run in second.runs}
    shared = (run for run in first.runs if _seeds(run) in theirs)
    return [theirs[_seeds(run)] - measure(run.scored) for run in shared]


def varied(run: records.RunSummary) -> list[tuple[str, object]]:
    """The sweep's settings, without the seeds."""
    return sorted(item for item in run.overrides.items() if item[0] not in ("seed", "data.seed"))


def _seeds(run: records.RunSummary) -> tuple[int, object]:
    return run.seed, run.overrides.get("data.seed")


def _of_problem(run: records.RunSummary) -> list[tuple[str, object]]:
    read = run.data_keys or ()
    return [x for x in varied(run) if x[0].startswith(_PROBLEM_KEYS) or x[0] in read]


def _of_method(run: records.RunSummary) -> list[tuple[str, object]]:
    return [x for x in varied(run) if x not in _of_problem(run)]


def _described(settings: Iterable[tuple[str, object]], show: Callable[[object], str] = str) -> str:
    return ", ".join(f"{key} = {show(value)}" for key, value in settings)


if TYPE_CHECKING:
    import pyarrow as pa


def as_table(runs: Sequence[records.RunSummary]) -> "pa.Table":
    import pyarrow as pa

    rows = [
        {"problem": comparison.name, "rank": rank} | _row(contender)
        for comparison in comparisons(runs)
        for rank, contender in enumerate(comparison.contenders, 1)
    ]
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        try:
            columns[name] = pa.array(values, from_pandas=True)
        except (pa.ArrowInvalid, pa.ArrowTypeError):  # A swept key may take values of any types.
            columns[name] = pa.array(list(map(json.dumps, values)))
        if pa.types.is_null(columns[name].type):
            columns[name] = columns[name].cast(pa.float64())
    return pa.table(columns)


def _row(contender: Contender) -> dict[str, Any]:
    first, expected = contender.runs[0], contender.expected_regret
    row: dict[str, Any] = {"learner": contender.learner, "step_size": contender.step_size}
    row |= {"window": first.window} | dict(varied(first))
    row |= {"status": contender.status, "seeds": len(contender.runs)}
    row |= {"diverged": len(contender.diverged_runs)}
    measures: dict[str, Measure] = {
        "worst_loss": worst_loss,
        "mean_loss": lambda scores: scores.mean_loss,
        "worst_regret_lower": regret_lower,
        "worst_regret_upper": regret_upper,
        "error": lambda scores: scores.error.mean if first.predicts else math.nan,
        "auc": lambda scores: math.nan if scores.auc is None else scores.auc,
    }
    for name in contender.metric_names:
        column = f"metric_{name}" if name in {*row, *measures, "problem", "rank"} else name
        measures[column] = metric(name)
        measures |= {f"{column}_{x}": metric(name, x) for x in ("lowest", "highest")}
    for name, measure in measures.items():
        values = contender.values(measure)
        spread = values[1:] and math.isfinite(sum(values))
        row[name] = statistics.fmean(values)
        row[f"{name}_std"] = statistics.stdev(values) if spread else None
    if expected:
        row |= {"expected_regret_lower": expected.lower, "expected_regret_upper": expected.upper}
    return row
