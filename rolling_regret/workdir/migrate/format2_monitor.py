"""Upgrades the stored state of the monitoring of logged models from format 2."""

from rolling_regret._core import serialise
from rolling_regret._core.serialise import Arrays
from rolling_regret.metrics import base
from rolling_regret.monitoring import watching


def upgrade(states: Arrays, scope: base.Scope) -> Arrays:
    """Returns the states of a scope's metrics, such as "audit/0/0/position", in today's layout."""
    fresh = [watching.WatchState() for run in scope.runs if run.logged]
    states = serialise.to_arrays(fresh, "monitor") | states
    return {
        f"monitor/{name}" if name.startswith(("audit/", "monitor/")) else name: values
        for name, values in states.items()
    }
