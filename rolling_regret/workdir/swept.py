"""Sorts the settings that a sweep gives a run into those of its problem and of its method."""

import pathlib
from collections.abc import Callable, Sequence

from rolling_regret.workdir import summaries

Settings = dict[str, object]

# Runs that differ in any key that begins so solve different problems.
_PROBLEM_KEYS = (
    "data.",
    "model.loss",
    "model.quantile",
    "model.delta",
    "model.l2",
    "window",
    "burn_in",
)
# These only say how a run is scored.
_SCORING_KEYS = ("stride", "regret.")
_PATH_KEYS = ("data.path", "data.labels")
_SEED_KEYS = ("seed", "data.seed")


def read_settings(run: summaries.RunSummary) -> Settings:
    """Returns what the sweep sets for a run, without the seeds, in the order of the keys."""
    return {key: run.overrides[key] for key in sorted(run.overrides) if key not in _SEED_KEYS}


def read_problem(run: summaries.RunSummary) -> Settings:
    """Returns the swept settings that say which problem a run solves."""
    return {key: value for key, value in read_settings(run).items() if _sets_problem(key, run)}


def read_method(run: summaries.RunSummary) -> Settings:
    """Returns the swept settings that say how a run solves its problem."""
    return {key: value for key, value in read_settings(run).items() if not _sets_problem(key, run)}


def find_shared_keys(runs: Sequence[summaries.RunSummary]) -> frozenset[str]:
    """Finds the keys of the method that have one value in all these runs."""
    first, *others = map(read_method, runs)
    return frozenset(key for key in first if all(x.get(key, ...) == first[key] for x in others))


def drop_scoring(settings: Settings) -> Settings:
    """Leaves out the settings that only say how a run is scored."""
    return {key: value for key, value in settings.items() if not key.startswith(_SCORING_KEYS)}


def hide_folders(settings: Settings) -> Settings:
    """Puts each file's own name in place of its path."""
    return {
        key: pathlib.PurePath(str(value)).name if key in _PATH_KEYS else value
        for key, value in settings.items()
    }


def format_settings(settings: Settings, show: Callable[[object], str] = str) -> str:
    """Writes settings as a list of `key = value`."""
    return ", ".join(f"{key} = {show(value)}" for key, value in settings.items())


def _sets_problem(key: str, run: summaries.RunSummary) -> bool:
    return key.startswith(_PROBLEM_KEYS) or key in (run.data_keys or ())
