"""Upgrades the stored state of the monitoring of logged models from format 2."""

from rolling_regret._core.serialise import Arrays
from rolling_regret.metrics import base


def upgrade(states: Arrays, scope: base.Scope) -> Arrays:
    """Returns the states of a scope's metrics, such as "audit/0/0/position", in today's layout."""
    return states
