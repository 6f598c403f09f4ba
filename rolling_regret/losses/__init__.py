"""Convex losses of a linear model's scores. Each is one class."""

from rolling_regret.losses.base import ClosedForm, Loss
from rolling_regret.losses.hinge import Hinge
from rolling_regret.losses.logistic import Logistic
from rolling_regret.losses.product import Product
from rolling_regret.losses.squared import Squared

__all__ = ["LOSSES", "ClosedForm", "Hinge", "Logistic", "Loss", "Product", "Squared"]

LOSSES: dict[str, Loss] = {
    "hinge": Hinge(),
    "logistic": Logistic(),
    "squared": Squared(),
    "linear": Product(),
}
