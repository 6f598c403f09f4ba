"""A deployed model's logged predictions, as the scores of a loss."""

import numpy as np
from numpy.typing import ArrayLike

from rolling_regret import losses
from rolling_regret._core import errors
from rolling_regret.evaluation import measures
from rolling_regret.models import base as models
from rolling_regret.models import linear

_LEAST = 1e-7  # A logged 0 is often a rounded one, and would make a loss infinite.
_SUM_TOLERANCE = 0.02


def check_model(model: models.Model) -> linear.Linear:
    """The model, if its loss can judge a logged prediction."""
    if not isinstance(model, linear.Linear):
        raise errors.InputError(f"An audit needs a Linear model, to name the loss, not {model!r}.")
    loss = model.score_loss
    if model.classifies and not isinstance(loss, losses.Logistic):
        raise errors.InputError(
            f"Logged probabilities are judged by the logistic loss, and not the {loss.name} loss."
        )
    if not loss.predicts or measures.link_of(model) == "unknown":
        raise errors.InputError(f"The {loss.name} loss cannot judge a logged prediction.")
    if model.penalised:
        raise errors.InputError("A logged model has no weights to penalise. Set l2 to 0.")
    return model


def scores_of(model: linear.Linear, predictions: ArrayLike, first: int = 0) -> np.ndarray:
    """`(n, rows)` scores, from the predictions of the samples from `first` on."""
    try:
        values = np.asarray(predictions, np.float64)
    except (TypeError, ValueError) as error:
        raise errors.InputError(f"Logged predictions must be numbers: {error}.") from None
    rows, shape = model.shape[0], values.shape
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim == 2 and model.classifies and (rows, values.shape[1]) == (2, 1):
        values = np.hstack([1 - values, values])
    if values.shape[1:] != (rows,):
        what = "a probability for each class" if model.classifies else "a number for each output"
        raise errors.InputError(f"Each prediction needs {what}, (n, {rows}), not {shape}.")

    def require(valid: np.ndarray, rule: str) -> None:
        if not valid.all():
            row = int(valid.reshape(len(values), -1).all(axis=1).argmin())
            shown = np.asarray(predictions, np.float64)[row].tolist()
            raise errors.InputError(f"Sample {first + row:,} (from 0) has logged {shown}. {rule}.")

    require(np.isfinite(values), "Each sample needs a prediction: leave out the rows without one")
    if model.classifies:
        require((values >= 0) & (values <= 1), "Probabilities are from 0 to 1")
        totals = values.sum(axis=1, keepdims=True)
        require(np.abs(totals - 1) <= _SUM_TOLERANCE, "The classes' probabilities must sum to 1")
        scores = np.log(np.maximum(values / totals, _LEAST))
        return scores - scores.mean(axis=1, keepdims=True)
    if measures.link_of(model) == "exp":
        require(values >= 0, "A predicted count is at least 0")
        return np.log(np.maximum(values, _LEAST))
    return values


def predictions_of(model: linear.Linear, scores: np.ndarray) -> np.ndarray:
    """The class or number that each row of scores stands for, in the labels' shape."""
    if model.classifies:
        return scores.argmax(axis=1)
    values = np.exp(scores) if measures.link_of(model) == "exp" else scores
    return values if model.num_outputs else values[:, 0]


def losses_of(
    model: linear.Linear, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """`(n,)`, in float64."""
    values = measures.losses_at(model.score_loss, scores, labels)
    return values if weights is None else np.where(weights > 0, values, 0) * weights
