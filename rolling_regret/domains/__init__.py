"""Convex sets, for a learner's weights and for the comparator. Each is one class."""

from rolling_regret.domains.ball import Ball
from rolling_regret.domains.base import Domain, best_response, check_domain
from rolling_regret.domains.box import Box

__all__ = ["DOMAINS", "Ball", "Box", "Domain", "best_response", "check_domain"]

DOMAINS: dict[str, type[Domain]] = {"box": Box, "ball": Ball}
