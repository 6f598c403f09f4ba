"""The regret of a model that is right: what a window's optimum gains by fitting its noise."""

from rolling_regret import losses
from rolling_regret.models import linear


def regret(model: linear.Linear, window: int, least_loss: float) -> float | None:
    """Its usual size in a window whose optimum is `least_loss`, or None if there is no rule.

    The rules count every weight as free, so a penalty, a domain or redundant features make it less.
    They need a window that is well longer than the weights are many.
    """
    (rows, width), loss = model.shape, model.score_loss
    if model.penalised or width >= window:
        return None
    if isinstance(loss, losses.Squared):  # The optimum keeps 1 - width / window of the noise.
        return max(least_loss, 0) * width / (window - width)
    return width * (rows - 1) / 2 if isinstance(loss, losses.Logistic) else None  # Wilks's theorem.
