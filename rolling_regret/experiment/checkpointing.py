"""Keeps a workdir in step with a plan: finds what was saved, and saves snapshots.

A run's identity is the JSON of the settings that decide its results. A workdir can be resumed by
any plan that has all its runs' identities, in any order and with any more.
"""

import dataclasses
import importlib.metadata
import json
import pathlib
import platform

from rolling_regret._core import codec, errors
from rolling_regret.data.schema import Schema
from rolling_regret.experiment import group as group_lib
from rolling_regret.experiment import plan, runner
from rolling_regret.metrics import every_length
from rolling_regret.workdir import access, curves, files, migrate, regret_curves, summaries

_LIBRARIES = ("rolling_regret", "jax", "jaxlib", "optax", "numpy", "scipy", "pyarrow")
# These parts of an identity also change when another does, such as the window or the loss.
_DERIVED_KEYS = ("stride", plan.READS_CONFIG, "losses()", "models()", "streams()")


class Store:
    """A workdir, as the place where a plan's groups are saved.

    Opening one reads and checks every checkpoint and the curves, and writes nothing.

    Attributes:
        gained_runs: Whether the plan has runs that the workdir lacked.
    """

    def __init__(self, workdir: pathlib.Path, planned: plan.Plan) -> None:
        self._workdir = workdir
        self._saved: dict[int, summaries.CheckpointMetadata] = {}
        for path in sorted((workdir / files.CHECKPOINT).glob("group-*")):
            metadata = migrate.read_checkpoint(path).metadata
            self._saved[metadata.group] = metadata
        if not self._saved:
            files.check_nothing_foreign(workdir)

        identities = [
            migrate.upgrade_identity(identity, planned.identity(), planned.defaults)
            for identity in self._read_identities()
        ]
        # A checkpoint from before the sweep last grew knows fewer runs.
        latest = max(identities, key=len, default=[])
        group_of_run = {run: saved.group for saved in self._saved.values() for run in saved.runs}
        indices = self._match_runs(latest, planned.identity())
        self._plan = plan.continuing(planned, indices, group_of_run)
        self._identity = self._plan.identity()
        for identity in identities:
            if self._match_runs(identity, self._identity) != list(range(len(identity))):
                raise self._make_refusal("its checkpoints are of different sweeps")

        self.gained_runs = 0 < len(latest) < len(planned.runs)
        was_piped = any(saved.batches is not None for saved in self._saved.values())
        if self.gained_runs and was_piped:
            raise self._make_refusal(
                "it has fewer runs, and new ones cannot see what was piped before"
            )
        self._check_curves()
        self._max_mode = access.max_file_mode(_data_paths(planned), workdir)
        self._resumed_at = self._find_resume_position()

    @property
    def groups(self) -> list[plan.Group]:
        """The plan's groups, with the numbers that they have in the workdir."""
        return self._plan.groups

    def job(self, group: plan.Group) -> runner.GroupJob:
        """Makes a group's job, from its checkpoint if it has one.

        A group that has not started gets the schema of one that has, on the same data.
        """
        if group.index in self._saved:
            checkpoint = migrate.read_checkpoint(files.checkpoint_path(self._workdir, group.index))
            schema = self._saved[group.index].schema
            stored = regret_curves.find_stored(self._workdir, checkpoint.metadata)
            return runner.GroupJob(group, checkpoint, schema, regret_curves=stored)
        for saved in self._saved.values():
            if self.groups[saved.group].schema_key == group.schema_key:
                return runner.GroupJob(group, schema=saved.schema)
        return runner.GroupJob(group)

    def save(self, snapshot: group_lib.Snapshot) -> None:
        """Writes a snapshot's files, in an order that is safe to interrupt.

        The checkpoint follows the curves that it relies on. A resumed run rewrites the rest.
        """
        metadata = dataclasses.replace(snapshot.checkpoint.metadata, identity=self._identity)
        path = files.checkpoint_path(self._workdir, metadata.group)
        self._write_config()
        for rows in snapshot.series:
            write = regret_curves.write if rows.table == every_length.TABLE else curves.write
            write(self._workdir, rows, self._max_mode)
        files.write_arrays(
            path, codec.to_json(metadata), snapshot.checkpoint.arrays, self._max_mode
        )
        self._saved[metadata.group] = metadata
        for run, model in snapshot.models.items():
            model.save(files.model_path(self._workdir, run), self._max_mode)
        summary = codec.to_json(self._make_summary())
        files.write_json(self._workdir / files.SUMMARY, summary, self._max_mode)

    def _read_identities(self) -> list[list[codec.Json]]:
        """Returns all the runs' identities by each checkpoint, or else by `config.json`."""
        if not self._saved and (self._workdir / files.SUMMARY).exists():
            return [files.read_json(self._workdir / files.CONFIG).get("runs", [])]
        return [saved.identity for saved in self._saved.values()]

    def _match_runs(self, stored: list[codec.Json], planned: list[codec.Json]) -> list[int]:
        """Returns the index of each stored run among the planned, which may be more."""
        unmatched: dict[str, list[int]] = {}
        for index, run in enumerate(planned):
            unmatched.setdefault(json.dumps(run, sort_keys=True), []).append(index)
        indices = []
        for run in stored:
            candidates = unmatched.get(json.dumps(run, sort_keys=True))
            if not candidates:
                raise self._make_refusal(_explain_mismatch(run, len(stored), planned))
            indices.append(candidates.pop(0))
        return indices

    def _make_refusal(self, difference: str) -> errors.InputError:
        return errors.InputError(
            f"{self._workdir} holds a run with a different config: {difference}. Nothing was "
            "changed. Use the same config to go on, or add --overwrite to start again."
        )

    def _check_curves(self) -> None:
        """Requires every window and period that the checkpoints rely on."""
        windows = {}
        periods = {}
        for saved in self._saved.values():
            for run in self.groups[saved.group].runs:
                window = int(run.config.window)
                windows[run.index] = curves.due_starts(
                    saved.samples, window, int(run.config.burn_in), run.config.stride or 1
                )
                if run.logged is not None:
                    periods[run.index] = curves.due_starts(
                        saved.samples, window, burn_in=0, stride=window
                    )
        if windows:
            curves.check(self._workdir, windows)
            curves.check(self._workdir, periods, files.PERIODS)

    def _find_resume_position(self) -> int | None:
        """Returns the samples of the first unfinished group, or else of the first that is saved."""
        saved_groups = list(self._saved.values())
        candidates = [saved for saved in saved_groups if not saved.complete] or saved_groups
        if candidates:
            return candidates[0].samples
        return None

    def _write_config(self) -> None:
        content: codec.Json = {
            "config": _nest_settings(self._plan.config.settings()),
            "versions": _find_versions(),
        }
        if self._plan.defaults:
            content["defaults"] = self._plan.defaults
        content["runs"] = self._identity
        files.write_json(self._workdir / files.CONFIG, content, self._max_mode)

    def _make_summary(self) -> summaries.Summary:
        saved_groups = [self._saved.get(group.index) for group in self.groups]
        stream_keys = {key for saved in saved_groups if saved for key in saved.data.reads or ()}
        runs = {}
        for group, saved in zip(self.groups, saved_groups, strict=True):
            for run in group.runs:
                outcome = saved.runs[run.index] if saved else summaries.NOT_STARTED
                runs[run.index] = _summarise_run(run, group, outcome, stream_keys)
        return summaries.Summary(
            resumed_at=self._resumed_at,
            complete=all(saved and saved.complete for saved in saved_groups),
            groups=[saved.data if saved else None for saved in saved_groups],
            runs=[runs[index] for index in sorted(runs)],
        )


def read_saved_schema(workdir: pathlib.Path, group: plan.Group) -> Schema | None:
    """Returns the schema stored under this group's number, if its times, logs and series agree."""
    path = files.checkpoint_path(workdir, group.index)
    if not path.exists():
        return None
    metadata = migrate.read_checkpoint(path).metadata
    identity = metadata.identity[min(metadata.runs)]
    data = group.config.data
    columns = {"data.time": data.time, "data.logged": data.logged, "data.series": data.series}
    if all(tuple(identity.get(key, ())) == names for key, names in columns.items()):
        return metadata.schema
    return None


def _data_paths(planned: plan.Plan) -> set[str]:
    configs = [run.config.data for run in planned.runs]
    return {path for data in configs for path in (data.path, data.labels) if path}


def _explain_mismatch(stored: codec.Json, num_stored: int, planned: list[codec.Json]) -> str:
    """Says why none of the planned runs is this stored one."""
    if num_stored > len(planned):
        return (
            f"it has {num_stored} runs, and this config's learners, step_sizes and sweep make "
            f"{len(planned)}"
        )

    def find_changes(run: codec.Json) -> list[str]:
        """Lists the keys that differ, with causes before their effects."""
        keys = [key for key in stored | run if stored.get(key) != run.get(key)]
        return sorted(keys, key=lambda key: key in _DERIVED_KEYS)

    nearest = min(planned, key=lambda run: len(find_changes(run)))
    key = next(iter(find_changes(nearest)), "the number of runs")
    if key.endswith("()") or key == plan.IMPORTS:
        hook = "learners()" if key in (plan.IMPORTS, plan.READS_CONFIG) else key
        return f"{hook} has changed, or what it imports"
    old = stored.get(key, "the default")
    new = nearest.get(key, "the default")
    return f"{key} was {old}, and is now {new}"


def _summarise_run(
    run: plan.PlannedRun, group: plan.Group, outcome: summaries.Outcome, stream_keys: set[str]
) -> summaries.RunSummary:
    """Joins a run's settings and outcome. `stream_keys` are what a config file's stream read."""
    return summaries.RunSummary(
        learner=run.learner,
        step_size=run.step_size,
        window=int(run.config.window),
        burn_in=int(run.config.burn_in),
        seed=run.config.seed,
        overrides=run.overrides,
        group=group.index,
        is_own=run.learner in group.file.learners(),
        data_keys=sorted(stream_keys & set(run.overrides)) or None,
        rank_by=run.config.rank_by,
        tune_until=run.config.tune_until,
        tunes=run.config.seed in run.config.tune_seeds,
        **vars(outcome),
    )


def _nest_settings(settings: codec.Json) -> codec.Json:
    """Turns dotted keys into a dict for each section."""
    nested: codec.Json = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        if name:
            nested.setdefault(section, {})[name] = value
        else:
            nested[section] = value
    return nested


def _find_versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = None
    return versions
