"""Ways to judge a learner beside its regret: against trivial predictors, and for divergence."""

from rolling_regret.metrics.baselines import baselines
from rolling_regret.metrics.divergence import diverged_at

__all__ = ["baselines", "diverged_at"]
