"""Convex sets, for a learner's weights and for the comparator. Each is one class."""

from rolling_regret.domains.base import (
    Constrained,
    Domain,
    NormBall,
    best_response,
    check_domain,
    holds_zero,
)
from rolling_regret.domains.sets import Ball, Box, L1Ball, Simplex

__all__ = [
    "DOMAINS",
    "Ball",
    "Box",
    "Constrained",
    "Domain",
    "L1Ball",
    "NormBall",
    "Simplex",
    "best_response",
    "check_domain",
    "holds_zero",
]

DOMAINS: dict[str, type[Domain]] = {"box": Box, "ball": Ball, "simplex": Simplex, "l1_ball": L1Ball}
