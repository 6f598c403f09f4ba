"""Which runs can be compared with each other, and how they rank."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

Record = dict[str, Any]  # One entry of the summary's runs, with its "index".

# Runs that differ in any of these solve different problems.
_PROBLEM_KEYS = ("data.", "model.loss", "model.l2", "window", "burn_in")


@dataclasses.dataclass(frozen=True)
class Contender:
    """A learner with its settings: runs that differ only in seed."""

    learner: str
    step_size: float | None
    runs: list[Record]

    @property
    def family(self) -> str:
        """Its name without the step size."""
        return f"{self.learner} ({self._own_settings})" if self._own_settings else self.learner

    @property
    def name(self) -> str:
        return self.family + ("" if self.step_size is None else f" at step {self.step_size:.3g}")

    @property
    def status(self) -> str:
        return next((run["status"] for run in self.runs if run["status"] != "ok"), "ok")

    @property
    def worst_loss(self) -> float:
        return self.mean("worst_loss", "value") if self.status == "ok" else math.inf

    def values(self, *path: str) -> list[float]:
        """A field of each run, NaN where it has none."""
        fields: list[Any] = list(self.runs)
        for key in path:
            fields = [(field or {}).get(key) for field in fields]
        return [math.nan if field is None else field for field in fields]

    def mean(self, *path: str) -> float:
        return statistics.fmean(self.values(*path))

    @property
    def _own_settings(self) -> str:
        return _described(item for item in _varied(self.runs[0]) if not _sets_problem(item[0]))


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The contenders on one problem, from the least worst window loss to the most."""

    name: str
    contenders: list[Contender]

    @property
    def winner(self) -> Contender | None:
        return self.contenders[0] if self.contenders[0].status == "ok" else None

    @property
    def best_of_each(self) -> list[Contender]:
        """The best step size of each family that has one that did not diverge, best first."""
        best: dict[str, Contender] = {}
        for contender in self.contenders:
            if contender.status == "ok":
                best.setdefault(contender.family, contender)
        return list(best.values())

    def steps_of(self, family: str) -> list[Contender]:
        """A family's contenders, by step size."""
        members = (each for each in self.contenders if each.family == family)
        return sorted(members, key=lambda contender: contender.step_size or 0)


def comparisons(runs: Sequence[Record]) -> list[Comparison]:
    """The runs grouped by problem, in the sweep's order."""
    problems: dict[str, dict[Any, list[Record]]] = {}
    for index, run in enumerate(runs):
        problem = _described(item for item in _varied(run) if _sets_problem(item[0]))
        key = (run["learner"], run["step_size"], _described(_varied(run), repr))
        problems.setdefault(problem, {}).setdefault(key, []).append(run | {"index": index})
    result = []
    for name, members in problems.items():
        contenders = [Contender(key[0], key[1], seeds) for key, seeds in members.items()]
        result.append(Comparison(name, sorted(contenders, key=lambda each: each.worst_loss)))
    return result


def paired_differences(first: Contender, second: Contender) -> list[float]:
    """The second's worst window loss less the first's, for each seed that both have."""
    theirs = {run["seed"]: run["worst_loss"]["value"] for run in second.runs}
    shared = (run for run in first.runs if run["seed"] in theirs)
    return [theirs[run["seed"]] - run["worst_loss"]["value"] for run in shared]


def _varied(run: Record) -> list[tuple[str, Any]]:
    return sorted(item for item in run["overrides"].items() if item[0] != "seed")


def _sets_problem(key: str) -> bool:
    return key.startswith(_PROBLEM_KEYS)


def _described(settings: Iterable[tuple[str, Any]], show: Any = str) -> str:
    return ", ".join(f"{key} = {show(value)}" for key, value in settings)
