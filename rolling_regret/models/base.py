"""What the scan needs of a model, and the adapter for a user's own loss function."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import chunks, errors
from rolling_regret.domains import PyTree

LossFunction: TypeAlias = Callable[[PyTree, jax.Array, jax.Array], jax.Array]


class Evaluation(NamedTuple):
    """One sample's loss, the prediction if the model makes one, and the gradient to learn from."""

    loss: jax.Array
    prediction: jax.Array | None
    gradient: PyTree


class Model(abc.ABC):
    """A loss of one sample. Models are pytrees, so that their numbers are traced under jit."""

    @abc.abstractmethod
    def init(self, key: jax.Array) -> PyTree:
        """The initial weights."""

    @abc.abstractmethod
    def __call__(self, params: PyTree, features: jax.Array, label: jax.Array) -> jax.Array:
        """The loss of one sample."""

    @abc.abstractmethod
    def evaluate(
        self, params: PyTree, features: jax.Array, label: jax.Array, noise: Any
    ) -> Evaluation:
        """Scores one sample and differentiates its loss, given `draw`'s noise."""

    def draw(self, key: jax.Array) -> Any:
        """One sample's random draws, made ahead of the scan. None for most models."""
        del key

    def checked(self, chunk: Any) -> chunks.Chunk:
        """The chunk as host arrays, or an error that says why this model cannot take it."""
        return chunks.checked(chunk)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class UserLoss(Model):
    """A function `loss(params, features, label)`, differentiated by JAX."""

    function: LossFunction

    def init(self, key: jax.Array) -> PyTree:
        raise errors.InputError("A loss function has no initial weights: pass params=.")

    def __call__(self, params: PyTree, features: jax.Array, label: jax.Array) -> jax.Array:
        loss = self.function(params, features, label)
        if jnp.shape(loss):
            raise errors.InputError(
                f"The loss function gets one sample and must return a scalar, not {loss.shape}."
            )
        return loss

    def evaluate(
        self, params: PyTree, features: jax.Array, label: jax.Array, noise: Any
    ) -> Evaluation:
        loss, gradient = jax.value_and_grad(self)(params, features, label)
        return Evaluation(loss, None, gradient)


def as_model(model: Model | LossFunction) -> Model:
    """The model itself, or a loss function as a model."""
    if not callable(model):
        raise errors.InputError(
            f"model must be a Linear, a Network or a function loss(params, features, label), "
            f"not {model!r}."
        )
    return model if isinstance(model, Model) else UserLoss(model)


def checked_table(chunk: Any, num_features: int, num_classes: int | None) -> chunks.Chunk:
    """A chunk of float rows of the right width, with class numbers or float labels."""
    features, labels = chunks.checked(chunk)
    if features.shape[1:] != (num_features,) or labels.ndim != 1:
        raise errors.InputError(
            f"The model takes features of shape (n, {num_features}) and labels of shape (n,), "
            f"not {features.shape} and {labels.shape}."
        )
    if features.dtype not in (np.float32, np.float64):
        features = features.astype(np.float32 if features.dtype.itemsize <= 2 else np.float64)
    if labels.dtype.kind in "OUS":
        raise errors.InputError(
            "labels must be numbers. np.unique(labels, return_inverse=True) numbers classes."
        )
    if num_classes is None:
        return features, labels.astype(np.float64, copy=False)
    wrong = ~((labels >= 0) & (labels < num_classes) & (labels == np.floor(labels)))
    if wrong.any():
        row = int(wrong.argmax())
        raise errors.InputError(
            f"labels must be class numbers from 0 to {num_classes - 1}, but row {row} of the "
            f"chunk has {labels[row]}."
        )
    return features, labels.astype(np.int32, copy=False)
