"""Convex losses of a linear model's scores, for `Linear`. Each is one class."""

from rolling_regret.losses.base import Loss
from rolling_regret.losses.hinge import Hinge
from rolling_regret.losses.huber import Huber
from rolling_regret.losses.log_wealth import LogWealth
from rolling_regret.losses.logistic import Logistic
from rolling_regret.losses.pinball import Pinball
from rolling_regret.losses.poisson import Poisson
from rolling_regret.losses.product import Product
from rolling_regret.losses.squared import Squared

__all__ = ["Huber", "LogWealth", "Pinball", "Poisson"]

LOSSES: dict[str, Loss] = {
    loss.name: loss
    for loss in (
        Hinge(),
        Logistic(),
        Squared(),
        Product(),
        Pinball(),
        Huber(),
        Poisson(),
        LogWealth(),
    )
}
