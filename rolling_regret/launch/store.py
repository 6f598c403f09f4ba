"""Keeps a workdir in step with a plan: finds what was saved, and saves snapshots."""

import dataclasses
import importlib.metadata
import json
import pathlib
import platform

from rolling_regret._core import errors
from rolling_regret.launch import group, plan
from rolling_regret.results import codec, curves, files, records

_LIBRARIES = ("rolling_regret", "jax", "jaxlib", "optax", "numpy", "scipy", "pyarrow")
_FOLLOWING = ("stride", plan.READS_CONFIG, "losses()", "models()", "streams()")


class Store:
    """Opening one reads and checks every checkpoint and the curves, and writes nothing.

    Attributes:
        gained_runs: The plan has runs that the workdir lacked.
    """

    def __init__(self, workdir: pathlib.Path, planned: plan.Plan) -> None:
        self._workdir, paths = workdir, sorted((workdir / files.CHECKPOINT).glob("group-*"))
        self._abouts = {x.group: x for x in (_read_checkpoint(path).about for path in paths)}
        stored = [about.identity or [] for about in self._abouts.values()]
        if not self._abouts:
            files.check_nothing_foreign(workdir)
        if not self._abouts and (workdir / files.SUMMARY).exists():
            stored = [files.read_json(workdir / files.CONFIG).get("runs", [])]
        longest = max(stored, key=len, default=[])
        places = self._places(longest, planned.identity())
        started = {run: about.group for about in self._abouts.values() for run in about.runs}
        self._plan = plan.continuing(planned, places, started)
        self._identity = self._plan.identity()
        if any(self._places(x, self._identity) != list(range(len(x))) for x in stored):
            raise self._refusal("its checkpoints are of different sweeps")
        self.gained_runs = 0 < len(longest) < len(planned.runs)
        if self.gained_runs and any(about.pipe for about in self._abouts.values()):
            raise self._refusal("it has fewer runs, and new ones cannot see what was piped before")
        self._check_curves()
        unfinished = [about for about in self._abouts.values() if not about.complete]
        resumed = unfinished or list(self._abouts.values())
        self._resumed_at = resumed[0].samples if resumed else None

    def groups(self) -> list[plan.Group]:
        """The plan's groups. Those yet to start read their data as the others did."""
        readings = [about.reading for about in self._abouts.values()]
        return [
            dataclasses.replace(each, reading=min(readings, default=each.reading))
            for each in self._plan.groups
        ]

    def has_started(self, index: int) -> bool:
        return index in self._abouts

    def checkpoint(self, index: int) -> group.Checkpoint | None:
        if not self.has_started(index):
            return None
        return _read_checkpoint(files.checkpoint_path(self._workdir, index))

    def save(self, snapshot: group.Snapshot) -> None:
        """The checkpoint follows the curves that it relies on. A resumed run rewrites the rest."""
        workdir, (about, arrays) = self._workdir, snapshot.checkpoint
        config = {"config": _nested(self._plan.settings), "versions": _versions()}
        files.write_json(workdir / files.CONFIG, config | {"runs": self._identity})
        for rows in snapshot.curves:
            curves.write(workdir, rows)
        about = dataclasses.replace(about, identity=self._identity)
        files.write_arrays(
            files.checkpoint_path(workdir, about.group), codec.to_json(about), arrays
        )
        self._abouts[about.group] = about
        for run, model in snapshot.models.items():
            model.save(files.model_path(workdir, run))
        files.write_json(workdir / files.SUMMARY, codec.to_json(self._summary()))

    def _summary(self) -> records.Summary:
        runs, abouts = {}, [self._abouts.get(each.index) for each in self._plan.groups]
        read = {key for about in abouts if about for key in about.data.reads or ()}
        for each, about in zip(self._plan.groups, abouts, strict=True):
            for run in each.runs:
                outcome = about.runs[run.index] if about else records.NOT_STARTED
                runs[run.index] = _run_summary(run, each.index, outcome, read)
        return records.Summary(
            resumed_at=self._resumed_at,
            complete=all(about and about.complete for about in abouts),
            groups=[about.data if about else None for about in abouts],
            runs=[runs[index] for index in sorted(runs)],
        )

    def _check_curves(self) -> None:
        due, periods = {}, {}
        for about in self._abouts.values():
            for run in self._plan.groups[about.group].runs:
                spacing = (run.settings[key] for key in ("window", "burn_in", "stride"))
                due[run.index] = curves.due_starts(about.samples, *spacing)
                if run.logged is not None:
                    window = run.settings["window"]
                    periods[run.index] = curves.due_starts(about.samples, window, 0, window)
        if due:
            curves.check(self._workdir, due)
            curves.check(self._workdir, periods, files.PERIODS)

    def _places(self, stored: list[codec.Json], identity: list[codec.Json]) -> list[int]:
        """Where the plan has each stored run. It may have more."""
        if not any(plan.IMPORTS in run for run in stored):
            identity = [{k: v for k, v in run.items() if k != plan.IMPORTS} for run in identity]
        free: dict[str, list[int]] = {}
        for place, run in enumerate(identity):
            free.setdefault(json.dumps(run, sort_keys=True), []).append(place)
        places = []
        for run in stored:
            if not (found := free.get(json.dumps(run, sort_keys=True))):
                raise self._refusal(_difference(run, len(stored), identity))
            places.append(found.pop(0))
        return places

    def _refusal(self, difference: str) -> errors.InputError:
        return errors.InputError(
            f"{self._workdir} holds a run with a different config: {difference}. Nothing was "
            "changed. Use another --workdir, or the same config to go on."
        )


def _difference(old: codec.Json, count: int, identity: list[codec.Json]) -> str:
    """Why none of the plan's runs is this one, of the `count` that are stored."""
    if count > len(identity):
        return (
            f"it has {count} runs, and this config's learners, step_sizes and sweep make "
            f"{len(identity)}"
        )

    def changes(new: codec.Json) -> list[str]:
        # A changed window or loss also changes what follows from it.
        return sorted(
            (k for k in old | new if old.get(k) != new.get(k)), key=_FOLLOWING.__contains__
        )

    nearest = min(identity, key=lambda new: len(changes(new)))
    key = next(iter(changes(nearest)), "the number of runs")
    if key.endswith("()") or key == plan.IMPORTS:
        hook = "learners()" if key in (plan.IMPORTS, plan.READS_CONFIG) else key
        return f"{hook} has changed, or what it imports"
    return f"{key} was {old.get(key, 'the default')}, and is now {nearest.get(key, 'the default')}"


def saved_about(workdir: pathlib.Path, index: int) -> records.About | None:
    """What a group's checkpoint says, if it has one."""
    path = files.checkpoint_path(workdir, index)
    return _read_checkpoint(path).about if path.exists() else None


def _read_checkpoint(path: pathlib.Path) -> group.Checkpoint:
    about, arrays = files.read_arrays(path)
    return group.Checkpoint(files.parsed(records.About, about, path), arrays)


def _run_summary(
    run: plan.Run, group: int, outcome: records.Outcome, read: set[str]
) -> records.RunSummary:
    return records.RunSummary(
        learner=run.learner,
        step_size=run.step_size,
        window=run.settings["window"],
        burn_in=run.settings["burn_in"],
        seed=run.settings["seed"],
        overrides=run.overrides,
        group=group,
        data_keys=sorted(read & set(run.overrides)) or None,
        **vars(outcome),
    )


def _nested(settings: codec.Json) -> codec.Json:
    result: codec.Json = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        (result.setdefault(section, {}) if name else result)[name or section] = value
    return result


def _versions() -> dict[str, str | None]:
    def version(name: str) -> str | None:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            return None

    return {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
