"""A deployed model's logged predictions, as the scores and losses of a linear model's loss."""

import numpy as np
from numpy.typing import ArrayLike

from rolling_regret import losses
from rolling_regret._core import errors
from rolling_regret.models import base as models
from rolling_regret.models import linear
from rolling_regret.pipeline import links

_MIN_PREDICTION = 1e-7  # A logged 0 is often a rounded one, and would make a loss infinite.
_SUM_TOLERANCE = 0.02  # Rounded probabilities do not quite sum to 1.


def check_model(model: models.Model) -> linear.Linear:
    """Returns the model if its loss can judge a logged prediction, or raises an `InputError`."""
    if not isinstance(model, linear.Linear):
        raise errors.InputError(f"An audit needs a Linear model, to name the loss, not {model!r}.")
    loss = model.score_loss
    if model.classifies and not isinstance(loss, losses.Logistic):
        raise errors.InputError(
            f"Logged probabilities are judged by the logistic loss, and not the {loss.name} loss."
        )
    if not loss.predicts or links.link_of(model) == "unknown":
        raise errors.InputError(f"The {loss.name} loss cannot judge a logged prediction.")
    if model.penalised:
        raise errors.InputError("A logged model has no weights to penalise. Set l2 to 0.")
    return model


def scores_of(model: linear.Linear, predictions: ArrayLike, first: int = 0) -> np.ndarray:
    """Checks logged predictions, and converts them to `(n, classes or outputs)` scores.

    Args:
        model: Names the loss.
        predictions: Numbers, or probabilities.
        first: The number of the first one's sample, for messages.
    """
    try:
        given = np.asarray(predictions, np.float64)
    except (TypeError, ValueError) as error:
        raise errors.InputError(f"Logged predictions must be numbers: {error}.") from None
    values = _as_matrix(model, given)

    def require(valid: np.ndarray, rule: str) -> None:
        """Raises an `InputError` that shows the first sample to break the rule."""
        if not valid.all():
            row = int(valid.all(axis=1).argmin())
            shown = given[row].tolist()
            raise errors.InputError(f"Sample {first + row:,} (from 0) has logged {shown}. {rule}.")

    require(np.isfinite(values), "Each sample needs a prediction: leave out the rows without one")
    if model.classifies:
        require((values >= 0) & (values <= 1), "Probabilities are from 0 to 1")
        totals = values.sum(axis=1, keepdims=True)
        require(np.abs(totals - 1) <= _SUM_TOLERANCE, "The classes' probabilities must sum to 1")
        scores = np.log(np.maximum(values / totals, _MIN_PREDICTION))
        return scores - scores.mean(axis=1, keepdims=True)
    if links.link_of(model) == "exp":
        require(values >= 0, "A predicted count is at least 0")
        return np.log(np.maximum(values, _MIN_PREDICTION))
    return values


def predictions_of(model: linear.Linear, scores: np.ndarray) -> np.ndarray:
    """Returns the class or number that each row of scores stands for, in the labels' shape."""
    if model.classifies:
        return scores.argmax(axis=1)
    values = scores
    if links.link_of(model) == "exp":
        values = np.exp(scores)
    if model.num_outputs:
        return values
    return values[:, 0]


def losses_of(
    model: linear.Linear, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Returns each sample's weighted loss, `(n,)` in float64."""
    values = links.losses_at(model.score_loss, scores, labels)
    if weights is None:
        return values
    return np.where(weights > 0, values, 0) * weights


def _as_matrix(model: linear.Linear, predictions: np.ndarray) -> np.ndarray:
    """Gives the predictions a column for each class or output."""
    width = model.shape[0]
    values = predictions
    if values.ndim == 1:
        values = values[:, None]
    if model.classifies and width == 2 and values.shape[1:] == (1,):
        values = np.hstack([1 - values, values])
    if values.shape[1:] != (width,):
        what = "a number for each output"
        if model.classifies:
            what = "a probability for each class"
        raise errors.InputError(
            f"Each prediction needs {what}, (n, {width}), not {predictions.shape}."
        )
    return values
