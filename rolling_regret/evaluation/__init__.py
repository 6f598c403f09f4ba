"""Ways to judge a learner beside its regret: against trivial predictors, and for divergence."""

from rolling_regret.evaluation.baseline import baselines
from rolling_regret.evaluation.divergence import diverged_at

__all__ = ["baselines", "diverged_at"]
