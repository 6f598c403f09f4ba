"""Keeps a workdir in step with a plan: finds what was saved, and saves snapshots."""

import importlib.metadata
import pathlib
import platform
from typing import Any

from rolling_regret import errors
from rolling_regret.launch import group, plan
from rolling_regret.results import curves, files

_LIBRARIES = ("rolling_regret", "jax", "jaxlib", "optax", "numpy", "scipy", "pyarrow")
_PENDING = {"samples": 0, "status": "pending"}
_NO_SCORES = {"mean_loss": None, "worst_loss": None, "worst_regret": None}


class Store:
    """Opening one reads and checks every checkpoint, and writes nothing."""

    def __init__(self, workdir: pathlib.Path, planned: plan.Plan) -> None:
        self._workdir, self._plan, self._identity = workdir, planned, planned.identity()
        self._abouts: dict[int, dict[str, Any]] = {}
        for path in sorted((workdir / files.CHECKPOINT).glob("group-*")):
            about, _ = files.read_arrays(path)
            self._check_same_config(about["identity"])
            self._abouts[about["group"]] = about
        if not self._abouts:
            files.check_nothing_foreign(workdir)
        if not self._abouts and (workdir / files.SUMMARY).exists():
            self._check_same_config(files.read_json(workdir / files.CONFIG).get("runs", []))
        unfinished = [about for about in self._abouts.values() if not about["complete"]]
        resumed = unfinished or list(self._abouts.values())
        self._resumed_at = resumed[0]["samples"] if resumed else None

    def checkpoint(self, index: int) -> group.Checkpoint | None:
        if index not in self._abouts:
            return None
        return group.Checkpoint(*files.read_arrays(files.checkpoint_path(self._workdir, index)))

    def save(self, snapshot: group.Snapshot) -> None:
        """The checkpoint follows the curves that it relies on. A resumed run rewrites the rest."""
        workdir, (about, arrays) = self._workdir, snapshot.checkpoint
        config = {"config": _nested(self._plan.settings), "versions": _versions()}
        files.write_json(workdir / files.CONFIG, config | {"runs": self._identity})
        for rows in snapshot.curves:
            curves.write(workdir, rows)
        about = about | {"identity": self._identity, "group": snapshot.group}
        files.write_arrays(files.checkpoint_path(workdir, snapshot.group), about, arrays)
        self._abouts[snapshot.group] = about
        for run, model in snapshot.models.items():
            model.save(files.model_path(workdir, run))
        files.write_json(workdir / files.SUMMARY, self._summary())

    def _summary(self) -> dict[str, Any]:
        runs, abouts = {}, [self._abouts.get(each.index, {}) for each in self._plan.groups]
        for each, about in zip(self._plan.groups, abouts, strict=True):
            for run in each.runs:
                scores = about.get("runs", {}).get(str(run.index), _PENDING)
                runs[run.index] = run.heading() | {"group": each.index} | _NO_SCORES | scores
        return {
            "resumed_at": self._resumed_at,
            "complete": all(about.get("complete") for about in abouts),
            "groups": [about.get("data") for about in abouts],
            "runs": [runs[index] for index in sorted(runs)],
        }

    def _check_same_config(self, stored: list[dict[str, Any]]) -> None:
        if stored == self._identity:
            return
        difference = f"it has {len(stored)} runs, and this config's learners, step_sizes and sweep "
        difference += f"make {len(self._identity)}"
        pairs = (
            zip(stored, self._identity, strict=True) if len(stored) == len(self._identity) else ()
        )
        for old, new in pairs:
            # A changed window also changes the stride that follows from it.
            if changed := sorted(
                (k for k in old | new if old.get(k) != new.get(k)), key="stride".__eq__
            ):
                was, now = (settings.get(changed[0], "the default") for settings in (old, new))
                difference = f"{changed[0]} was {was}, and is now {now}"
                difference = "learners() has changed" if changed[0] == "learners()" else difference
                break
        raise errors.InputError(
            f"{self._workdir} holds a run with a different config: {difference}. Nothing was "
            "changed. Use another --workdir, or the same config to go on."
        )


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (result.setdefault(section, {}) if section else result)[name] = value
    return result


def _versions() -> dict[str, str | None]:
    def version(name: str) -> str | None:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            return None

    return {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
