"""Turns a model's scores into predictions, and its predictions back into losses, on the host."""

from typing import Literal, TypeAlias

import jax
import numpy as np

from rolling_regret import losses
from rolling_regret._core import chunks, errors
from rolling_regret.models import base as models

# What makes a prediction of a score, if the score is not one itself. A model file stores it.
Link: TypeAlias = Literal["exp", "unknown", "no scores"]

_MIN_PADDING = 2**14  # So that few lengths are compiled.


def link_of(model: models.Model) -> Link | None:
    """Says what turns this model's scores into predictions."""
    if model.score_loss is None:
        return "no scores"
    predict = type(model.score_loss).predict
    if predict is losses.Loss.predict:
        return None
    if predict is losses.Poisson.predict:
        return "exp"
    return "unknown"


def predict_numbers(scores: np.ndarray, link: Link | None) -> np.ndarray:
    """Turns `(..., outputs)` scores into predictions, without the last axis for one output."""
    if link == "unknown":
        raise errors.InputError(
            "This run's loss has a predict method of its own, and code is never stored. Apply "
            "that method to the run's scores."
        )
    if scores.shape[-1] == 1:
        scores = scores[..., 0]
    if link == "exp":
        return np.exp(scores)
    return scores


def prediction_losses(
    model: models.Model, predictions: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Computes the loss of each predicted number, without any penalty or weight."""
    assert model.score_loss is not None
    scores = predictions.astype(np.float64)
    if link_of(model) == "exp":
        with np.errstate(divide="ignore"):
            scores = np.log(scores)
    return losses_at(model.score_loss, scores, labels)


def losses_at(loss: losses.Loss, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Computes `(n,)` losses in float64, from scores of the shape `(n,)` or `(n, outputs)`."""
    length = max(chunks.next_power_of_two(len(labels)), _MIN_PADDING)
    scores = chunks.pad_rows(scores if scores.ndim > 1 else scores[:, None], length)
    with jax.enable_x64(True):
        value = jax.tree_util.Partial(loss.value)
        values = _evaluate(value, scores.T, chunks.pad_rows(labels, length).T)
    return np.asarray(values)[: len(labels)]


@jax.jit
def _evaluate(value: jax.tree_util.Partial, scores: jax.Array, labels: jax.Array) -> jax.Array:
    return value(scores, labels)
