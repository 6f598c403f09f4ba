"""The linear model."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import chunks, errors, losses, pytrees, shapes
from rolling_regret.models import base, tables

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
    is_random = False

    def __post_init__(self) -> None:
        errors.check_choice("loss", self.loss, losses.LOSSES)
        errors.check_count("num_features", self.num_features)
        errors.check_number("l2", self.l2)
        if not pytrees.is_traced(self.l2):  # So that a zero of any type is no penalty.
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
        shapes.check("The weights", params, self.shape)
        features, label = jnp.asarray(features, params.dtype), jnp.asarray(label)
        shapes.check_alike("One sample", (features, label), (params[0], 0))
        scores = jnp.matmul(params, features, precision="highest")
        loss = self.score_loss.value(scores, label)
        gradient = jnp.outer(self.score_loss.gradient(scores, label), features)
        if self.penalised:
            loss += self.l2 / 2 * _squared_norm(params)
            gradient += self.l2 * params
        return base.Evaluation(loss, self.score_loss.predict(scores), gradient.astype(params.dtype))

    def checked(self, chunk: Any) -> chunks.Chunk:
        classes = self.num_classes if self.score_loss.classifies else None
        return tables.checked(chunk, self.num_features, classes)

    def check_shapes(self, features: jax.Array, labels: jax.Array) -> None:
        tables.check_shapes(features, labels, self.num_features)

    @property
    def loss_name(self) -> str:
        return self.loss + (f" with l2 = {self.l2:g}" if self.l2 else "")

    def comparator(self) -> base.Comparator:
        self._check_loss_is_that_of(Linear)
        fields = dataclasses.fields(Linear)
        return base.Comparator(Linear(*(getattr(self, field.name) for field in fields)))

    def separable_loss(self) -> losses.Loss | None:
        return None if self.penalised else self.score_loss

    def export(self, params: jax.Array) -> tuple[dict[str, np.ndarray], None]:
        return {"w": np.asarray(params)}, None

    def losses_of(self, params: Any, chunk: chunks.Chunk, first: int = 0) -> np.ndarray:
        if callable(params) or np.shape(params) != self.shape or np.any(params):
            return super().losses_of(params, chunk, first)
        # Zero weights, which most runs start from, need no pass over the features.
        labels = self.checked(chunk)[1]
        padded = chunks.padded(labels, max(chunks.next_power_of_two(len(labels)), 2**14))
        with jax.enable_x64(True):
            return np.asarray(jax.jit(Linear.losses_at_zero)(self, padded))[: len(labels)]

    def losses_at_zero(self, labels: jax.Array) -> jax.Array:
        """Each sample's loss at zero weights, `(n,)`."""
        return self.score_loss.value(jnp.zeros((self.shape[0], len(labels))), labels)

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
