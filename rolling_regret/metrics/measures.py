"""How a model's predictions are judged, in a way that suits its loss."""

from typing import Literal, NamedTuple

import jax
import numpy as np

from rolling_regret import losses
from rolling_regret._core import chunks
from rolling_regret.metrics import scores
from rolling_regret.models import base as models
from rolling_regret.models import linear

# What makes a prediction of a score, if it is not one itself.
Link = Literal["exp", "unknown", "no scores"]
_LEAST_PADDING = 2**14


class Measure(NamedTuple):
    """The error rate of classes; the coverage of a `quantile`; a `loss`; or the squared error."""

    classifies: bool = False
    quantile: float | None = None
    loss: losses.Loss | None = None

    @property
    def name(self) -> scores.ErrorKind | None:
        return "coverage" if self.quantile else "loss" if self.loss else None


def predicts(model: models.Model) -> bool:
    """Whether it estimates the label, so that errors and baselines mean something."""
    return bool(model.score_loss and model.score_loss.predicts)


def link_of(model: models.Model) -> Link | None:
    """What a stored predictor must apply to the scores."""
    if model.score_loss is None:
        return "no scores"
    predict = type(model.score_loss).predict
    if predict is losses.Loss.predict:
        return None
    return "exp" if predict is losses.Poisson.predict else "unknown"


def mean_loss_name(model: models.Model) -> scores.MeanLoss | None:
    """What a mean of the model's losses amounts to, if that has a usual name."""
    if isinstance(model, linear.Linear) and model.penalised:
        return None
    if isinstance(model.score_loss, losses.Squared):
        return "half the squared error"
    return "log loss" if isinstance(model.score_loss, losses.Logistic) else None


def of(model: models.Model) -> Measure:
    """The squared error suits a prediction of the mean. Any other is judged by its own loss."""
    loss = model.score_loss
    if model.classifies:
        return Measure(classifies=True)
    if isinstance(loss, losses.Pinball):
        return Measure(quantile=loss.quantile)
    # Behind a link, a baseline's guess is no score, so the loss cannot judge it.
    if isinstance(loss, losses.Squared) or link_of(model) or not predicts(model):
        return Measure()
    return Measure(loss=loss)


def errors(measure: Measure, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`(predictors, n)`, from `(predictors, n[, outputs])` predictions. NaN stays.

    A loss is what the learners minimise. The other measures are means over the outputs.
    """
    if measure.loss:
        return np.array([losses_at(measure.loss, own, labels) for own in predictions])
    with np.errstate(over="ignore", invalid="ignore"):
        excess = predictions - labels[None]
        each = np.heaviside(excess, 1) if measure.quantile else np.square(excess)
        each = np.minimum(each, 1) if measure.classifies else each
        return each.mean(axis=2) if each.ndim == 3 else each


def losses_at(loss: losses.Loss, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`(n,)` in float64, from `(n[, rows])` scores."""
    length = max(chunks.next_power_of_two(len(labels)), _LEAST_PADDING)
    scores = chunks.padded(scores if scores.ndim > 1 else scores[:, None], length)
    with jax.enable_x64(True):
        values = _values(
            jax.tree_util.Partial(loss.value), scores.T, chunks.padded(labels, length).T
        )
    return np.asarray(values)[: len(labels)]


@jax.jit
def _values(value: jax.tree_util.Partial, scores: jax.Array, labels: jax.Array) -> jax.Array:
    return value(scores, labels)
