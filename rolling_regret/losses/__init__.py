"""Convex losses of a linear model's scores, for `Linear`. Each is one class."""

from rolling_regret.losses.base import Loss
from rolling_regret.losses.classification import Hinge, Logistic
from rolling_regret.losses.regression import Huber, LogWealth, Pinball, Poisson, Product, Squared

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
