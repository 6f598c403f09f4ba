"""Finds the comparisons that pose one problem at several windows."""

from collections.abc import Sequence

from rolling_regret.workdir.ranking import Comparison

# A sweep may tie these to the window, and still be about one problem.
_TIED_KEYS = ("burn_in", "data.limit", "data.period")


def find_series(problems: Sequence[Comparison]) -> dict[str, list[Comparison]]:
    """Finds the comparisons that pose one problem at several windows.

    Each series is in order of window, under the name of the settings that it shares.
    """
    series: dict[str, list[Comparison]] = {}
    for name, members in _group_problems(problems, ignoring=("window", *_TIED_KEYS)).items():
        windows = {member.window for member in members}
        if len(windows) == len(members):
            series[name] = members
        else:  # A window comes twice, so the other keys are not tied to it after all.
            series.update(_group_problems(members, ignoring=("window",)))
    return {
        name: members for name, members in series.items() if members[0].window < members[-1].window
    }


def _group_problems(
    problems: Sequence[Comparison], ignoring: Sequence[str]
) -> dict[str, list[Comparison]]:
    groups: dict[str, list[Comparison]] = {}
    for problem in sorted(problems, key=lambda problem: problem.window):
        groups.setdefault(problem.settings(without=ignoring), []).append(problem)
    return groups
