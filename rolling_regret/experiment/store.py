"""Keeps a workdir in step with a plan: finds what was saved, and saves snapshots."""

import dataclasses
import importlib.metadata
import json
import pathlib
import platform

from rolling_regret._core import codec, errors
from rolling_regret.data.schema import Schema
from rolling_regret.experiment import group, plan, runner
from rolling_regret.workdir import access, curves, files, migrate, records

_LIBRARIES = ("rolling_regret", "jax", "jaxlib", "optax", "numpy", "scipy", "pyarrow")
_FOLLOWING = ("stride", plan.READS_CONFIG, "losses()", "models()", "streams()")


class Store:
    """Opening one reads and checks every checkpoint and the curves, and writes nothing.

    Attributes:
        gained_runs: The plan has runs that the workdir lacked.
    """

    def __init__(self, workdir: pathlib.Path, planned: plan.Plan) -> None:
        self._workdir, paths = workdir, sorted((workdir / files.CHECKPOINT).glob("group-*"))
        self._saved = {x.group: x for x in (migrate.checkpoint(path).metadata for path in paths)}
        stored = [metadata.identity for metadata in self._saved.values()]
        if not self._saved:
            files.check_nothing_foreign(workdir)
        if not self._saved and (workdir / files.SUMMARY).exists():
            stored = [files.read_json(workdir / files.CONFIG).get("runs", [])]
        stored = [migrate.identity(each, planned.identity(), planned.defaults) for each in stored]
        longest = max(stored, key=len, default=[])
        places = self._places(longest, planned.identity())
        started = {
            run: metadata.group for metadata in self._saved.values() for run in metadata.runs
        }
        self._plan = plan.continuing(planned, places, started)
        self._identity = self._plan.identity()
        if any(self._places(x, self._identity) != list(range(len(x))) for x in stored):
            raise self._refusal("its checkpoints are of different sweeps")
        self.gained_runs = 0 < len(longest) < len(planned.runs)
        if self.gained_runs and any(
            metadata.batches is not None for metadata in self._saved.values()
        ):
            raise self._refusal("it has fewer runs, and new ones cannot see what was piped before")
        self._check_curves()
        data = (run.config.data for run in planned.runs)
        given = {path for each in data for path in (each.path, each.labels) if path}
        self._mode = access.widest_mode(given, workdir)
        unfinished = [metadata for metadata in self._saved.values() if not metadata.complete]
        resumed = unfinished or list(self._saved.values())
        self._resumed_at = resumed[0].samples if resumed else None

    @property
    def groups(self) -> list[plan.Group]:
        return self._plan.groups

    def job(self, each: plan.Group) -> runner.Job:
        """A group that has not started gets the columns of one that has, on the same data."""
        if own := self._saved.get(each.index):
            saved = migrate.checkpoint(files.checkpoint_path(self._workdir, each.index))
            return runner.Job(each, saved, own.schema)
        alike = (
            x for x in self._saved.values() if self.groups[x.group].schema_key == each.schema_key
        )
        return runner.Job(each, schema=next((x.schema for x in alike), None))

    def save(self, snapshot: group.Snapshot) -> None:
        """The checkpoint follows the curves that it relies on. A resumed run rewrites the rest."""
        workdir, (metadata, arrays) = self._workdir, snapshot.checkpoint
        mode = self._mode
        config = {"config": _nested(self._plan.config.settings()), "versions": _versions()}
        config |= {"defaults": self._plan.defaults} if self._plan.defaults else {}
        files.write_json(workdir / files.CONFIG, config | {"runs": self._identity}, mode)
        path = files.checkpoint_path(workdir, metadata.group)
        if not snapshot.since and metadata.group in self._saved:  # It has started again.
            path.unlink()
            self._resumed_at = self._resumed_at and None
        for rows in snapshot.series:
            curves.write(workdir, rows, mode)
        metadata = dataclasses.replace(metadata, identity=self._identity)
        files.write_arrays(path, codec.to_json(metadata), arrays, mode)
        self._saved[metadata.group] = metadata
        for run, model in snapshot.models.items():
            model.save(files.model_path(workdir, run), mode)
        files.write_json(workdir / files.SUMMARY, codec.to_json(self._summary()), mode)

    def _summary(self) -> records.Summary:
        runs, saved_groups = {}, [self._saved.get(each.index) for each in self._plan.groups]
        read = {key for metadata in saved_groups if metadata for key in metadata.data.reads or ()}
        for each, metadata in zip(self._plan.groups, saved_groups, strict=True):
            for run in each.runs:
                outcome = metadata.runs[run.index] if metadata else records.NOT_STARTED
                runs[run.index] = _run_summary(run, each.index, outcome, read)
        return records.Summary(
            resumed_at=self._resumed_at,
            complete=all(metadata and metadata.complete for metadata in saved_groups),
            groups=[metadata.data if metadata else None for metadata in saved_groups],
            runs=[runs[index] for index in sorted(runs)],
        )

    def _check_curves(self) -> None:
        due, periods = {}, {}
        for metadata in self._saved.values():
            for run in self._plan.groups[metadata.group].runs:
                window, burn_in = int(run.config.window), int(run.config.burn_in)
                due[run.index] = curves.due_starts(
                    metadata.samples, window, burn_in, run.config.stride or 1
                )
                if run.logged is not None:
                    periods[run.index] = curves.due_starts(metadata.samples, window, 0, window)
        if due:
            curves.check(self._workdir, due)
            curves.check(self._workdir, periods, files.PERIODS)

    def _places(self, stored: list[codec.Json], identity: list[codec.Json]) -> list[int]:
        """Where the plan has each stored run. It may have more."""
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
            "changed. Use the same config to go on, or add --overwrite to start again."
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


def saved_schema(workdir: pathlib.Path, each: plan.Group) -> Schema | None:
    """That in the checkpoint of this group's number, if it has the same times and logs."""
    if not (path := files.checkpoint_path(workdir, each.index)).exists():
        return None
    metadata, data = migrate.checkpoint(path).metadata, each.config.data
    stored = metadata.identity[min(metadata.runs)]
    given = {"data.time": data.time, "data.logged": data.logged, "data.series": data.series}
    return metadata.schema if all(tuple(stored.get(x, ())) == given[x] for x in given) else None


def _run_summary(
    run: plan.Run, group: int, outcome: records.Outcome, read: set[str]
) -> records.RunSummary:
    return records.RunSummary(
        learner=run.learner,
        step_size=run.step_size,
        window=int(run.config.window),
        burn_in=int(run.config.burn_in),
        seed=run.config.seed,
        overrides=run.overrides,
        group=group,
        data_keys=sorted(read & set(run.overrides)) or None,
        rank_by=run.config.rank_by,
        tune_until=run.config.tune_until,
        tunes=run.config.seed in run.config.tune_seeds,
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
