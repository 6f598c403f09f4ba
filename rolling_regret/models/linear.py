"""The linear model."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from rolling_regret import chunks, errors
from rolling_regret.models import base, losses

_MOST_UNROLLED_ROWS = 32


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Linear(base.Model):
    """Scores `W z`, a convex loss of them, and the penalty `l2 / 2 * |W|^2` on every sample.

    The weights are one array with a row per class (two rows for two classes), or a single row for
    a number. They start at zero. For an intercept, append a constant feature.

    Attributes:
        loss: "hinge" or "logistic" for labels from 0 to `num_classes - 1`; "squared" for numbers;
            or "linear", the label times the score.
        num_features: The length of `z`.
        num_classes: The number of classes, for "hinge" and "logistic".
        l2: The penalty's strength.

    >>> model = rr.Linear("hinge", num_features=2, num_classes=3)
    >>> weights = jnp.array([[1.0, 0.0], [0.0, 1.0], [0.0, 0.0]])
    >>> float(model(weights, jnp.array([2.0, 1.5]), 0))
    0.5
    """

    loss: str
    num_features: int
    num_classes: int | None = None
    l2: float = 0.0

    def __post_init__(self) -> None:
        errors.check_choice("loss", self.loss, losses.LOSSES)
        errors.check_count("num_features", self.num_features)
        errors.check_number("l2", self.l2)
        if not isinstance(self.l2, jax.core.Tracer):  # So that a zero of any type is no penalty.
            object.__setattr__(self, "l2", float(self.l2))
        if self.score_loss.classifies:
            errors.check_count(f"num_classes, for the {self.loss} loss,", self.num_classes, 2)
        elif self.num_classes not in (None, 1):
            raise errors.InputError(f"The {self.loss} loss has no classes: leave out num_classes.")

    @property
    def score_loss(self) -> losses.Loss:
        """The loss as a function of the scores."""
        return losses.LOSSES[self.loss]

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the weights."""
        return self.num_classes or 1, self.num_features

    @property
    def penalised(self) -> bool:
        """Whether there is a penalty; known even under jit."""
        return not isinstance(self.l2, float) or self.l2 != 0

    def init(self, key: jax.Array | None = None) -> jax.Array:
        return jnp.zeros(self.shape)

    def __call__(self, params: jax.Array, features: jax.Array, label: jax.Array) -> jax.Array:
        return self.evaluate(params, features, label, None).loss

    def evaluate(
        self, params: jax.Array, features: jax.Array, label: jax.Array, noise: Any
    ) -> base.Evaluation:
        if jnp.shape(params) != self.shape:
            raise errors.InputError(
                f"The weights must have the shape {self.shape}, not {jnp.shape(params)}."
            )
        features, label = jnp.asarray(features, params.dtype), jnp.asarray(label)
        scores = jnp.matmul(params, features, precision="highest")
        loss = self.score_loss.value(scores, label)
        gradient = jnp.outer(self.score_loss.gradient(scores, label), features)
        if self.penalised:
            loss += self.l2 / 2 * _squared_norm(params)
            gradient += self.l2 * params
        return base.Evaluation(loss, self.score_loss.predict(scores), gradient.astype(params.dtype))

    def checked(self, chunk: Any) -> chunks.Chunk:
        classes = self.num_classes if self.score_loss.classifies else None
        return base.checked_table(chunk, self.num_features, classes)

    def tree_flatten(self) -> tuple[list[float], tuple[Any, ...]]:
        # A zero penalty is left out of the compiled code, not multiplied by.
        return [self.l2] if self.penalised else [], (self.loss, self.num_features, self.num_classes)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: list[float]) -> "Linear":
        model = cls(*static)
        object.__setattr__(model, "l2", leaves[0] if leaves else 0.0)
        return model


def _squared_norm(weights: jax.Array) -> jax.Array:
    """Row by row, since XLA vectorises a sum of arrays on a CPU, but not a reduction."""
    if len(weights) > _MOST_UNROLLED_ROWS:
        return jnp.vdot(weights, weights, precision="highest")
    return jnp.sum(sum(row * row for row in weights))
