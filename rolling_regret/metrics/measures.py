"""Judges a model's predictions by a measure that suits its loss."""

from typing import NamedTuple

import numpy as np

from rolling_regret import losses
from rolling_regret.metrics import scores
from rolling_regret.models import base as models
from rolling_regret.models import linear
from rolling_regret.pipeline.links import link_of, losses_at


class Measure(NamedTuple):
    """The error rate of classes; the coverage of a `quantile`; a `loss`; or the squared error."""

    classifies: bool = False
    quantile: float | None = None
    loss: losses.Loss | None = None

    @property
    def name(self) -> scores.ErrorKind | None:
        """What the errors are, if not the error rate or the squared error."""
        if self.quantile:
            return "coverage"
        return "loss" if self.loss else None


def predicts(model: models.Model) -> bool:
    """Whether a model estimates the label, so that errors and baselines mean something."""
    return bool(model.score_loss and model.score_loss.predicts)


def mean_loss_name(model: models.Model) -> scores.MeanLoss | None:
    """Says what a mean of the model's losses amounts to, if that has a usual name."""
    if isinstance(model, linear.Linear) and model.penalised:
        return None
    if isinstance(model.score_loss, losses.Squared):
        return "half the squared error"
    if isinstance(model.score_loss, losses.Logistic):
        return "log loss"
    return None


def measure_of(model: models.Model) -> Measure:
    """Chooses a model's measure: the squared error for a mean, and otherwise its own loss."""
    loss = model.score_loss
    if model.classifies:
        return Measure(classifies=True)
    if isinstance(loss, losses.Pinball):
        return Measure(quantile=loss.quantile)
    # Behind a link, a baseline's guess is no score, so the loss cannot judge it.
    if isinstance(loss, losses.Squared) or link_of(model) or not predicts(model):
        return Measure()
    return Measure(loss=loss)


def compute_errors(measure: Measure, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Computes `(predictors, n)` errors of `(predictors, n[, outputs])` predictions. NaN stays.

    A loss is what the learners minimise. The other measures are means over the outputs.
    """
    if measure.loss:
        return np.array([losses_at(measure.loss, own, labels) for own in predictions])
    with np.errstate(over="ignore", invalid="ignore"):
        excess = predictions - labels[None]
        errors = np.heaviside(excess, 1) if measure.quantile else np.square(excess)
        if measure.classifies:
            errors = np.minimum(errors, 1)
        if errors.ndim == 3:
            return errors.mean(axis=2)
        return errors
