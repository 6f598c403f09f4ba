"""The linear model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import losses
from rolling_regret._core import chunks, errors, numerics, pytrees, shapes
from rolling_regret.losses import base as loss_base
from rolling_regret.losses import classification
from rolling_regret.models import base

_MOST_UNROLLED_ROWS = 32


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Linear(base.Model):
    """Scores `W z`, a convex loss of them, and the penalty `l2 / 2 * |W|^2` on every sample.

    The weights are one array with a row per class (two rows for two classes) or per output. They
    start at zero, or at the nearest point of the optimizer's domain. For an intercept, append a
    constant feature. A sample's weight multiplies its loss, but not the penalty.

    Attributes:
        loss: "hinge" or "logistic" for labels from 0 to `num_classes - 1`; "squared" for numbers;
            "linear", the label times the score; one of `rr.losses`, or its name; or any smooth
            convex `Loss` or function `loss(scores, label)`, where `scores` has the shape `(rows,)`.
        num_features: The length of `z`.
        num_classes: The number of classes, if the labels are classes.
        l2: The penalty's strength.
        num_outputs: The number of scores, for labels of the shape `(n, num_outputs)`.

    >>> model = rr.Linear("hinge", num_features=2, num_classes=3)
    >>> weights = jnp.array([[1.0, 0.0], [0.0, 1.0], [0.0, 0.0]])
    >>> float(model(weights, jnp.array([2.0, 1.5]), 0))
    0.5
    """

    loss: str | losses.Loss | Callable[[jax.Array, jax.Array], jax.Array]
    num_features: int
    num_classes: int | None = None
    l2: float = 0.0
    num_outputs: int | None = None
    is_random = False

    def __post_init__(self) -> None:
        if isinstance(self.loss, type):
            raise errors.InputError(f"loss must be an instance: write {self.loss.__name__}().")
        if not callable(self.loss):
            errors.check_choice("loss", self.loss, losses.LOSSES)
        errors.check_count("num_features", self.num_features)
        errors.check_number("l2", self.l2)
        if not pytrees.is_traced(self.l2):  # So that a zero of any type is no penalty.
            object.__setattr__(self, "l2", float(self.l2))
        name, classifies = self.score_loss.name, self.score_loss.classifies
        if classifies or (classifies is None and self.classifies):
            errors.check_count(f"num_classes, for the {name} loss,", self.num_classes, 2)
        elif self.classifies:
            raise errors.InputError(f"The {name} loss has no classes: leave out num_classes.")
        if self.num_outputs is not None:
            errors.check_count("num_outputs", self.num_outputs)
            if self.classifies:
                raise errors.InputError("Give num_classes or num_outputs, not both.")

    @property
    def score_loss(self) -> losses.Loss:
        """The loss as a function of the scores."""
        if isinstance(self.loss, str):
            return losses.LOSSES[self.loss]
        return self.loss if isinstance(self.loss, losses.Loss) else loss_base.Function(self.loss)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the weights."""
        return self.num_outputs or self.num_classes or 1, self.num_features

    @property
    def classifies(self) -> bool:
        """Whether the labels are class numbers."""
        return self.num_classes not in (None, 1)

    @property
    def penalised(self) -> bool:
        """Whether there is a penalty; known even under jit."""
        return not isinstance(self.l2, float) or self.l2 != 0

    def init(self, key: jax.Array | None = None) -> jax.Array:
        return jnp.zeros(self.shape) + self.score_loss.initial_total / self.num_features

    def __call__(self, params: jax.Array, features: jax.Array, label: jax.Array) -> jax.Array:
        shapes.check("The weights", params, self.shape)
        params = jnp.asarray(params)
        scores = numerics.product(params, jnp.asarray(features, params.dtype))
        penalty = self.l2 / 2 * _squared_norm(params) if self.penalised else 0
        return self.score_loss.value(scores, jnp.asarray(label)) + penalty

    def objective(self, sample: base.Sample) -> Callable[..., jax.Array]:
        return lambda params: self.evaluate(params, *sample).loss

    def evaluate(
        self,
        params: jax.Array,
        features: jax.Array,
        label: jax.Array,
        noise: Any,
        weight: Any = None,
    ) -> base.Evaluation:
        shapes.check("The weights", params, self.shape)
        features, label = jnp.asarray(features, params.dtype), jnp.asarray(label)
        shapes.check_alike(
            "One sample", (features, label), (params[0], self._like_label(label.ndim))
        )
        scores = numerics.product(params, features)
        loss, prediction, slope, aux, _ = self.evaluate_scores(scores, label, weight)
        gradient = jnp.outer(slope, features)
        if self.penalised:
            size = _squared_norm(params)
            loss += self.l2 / 2 * size
            # The test never holds. It puts the sum before the step, or XLA would copy the weights.
            gradient += jnp.where(size < 0, 0, self.l2) * params
        return base.Evaluation(loss, prediction, gradient.astype(params.dtype), aux)

    def evaluate_scores(self, scores: jax.Array, label: jax.Array, weight: Any) -> base.Evaluation:
        """`evaluate` without the penalty, and with the gradient in the scores."""
        loss = self.score_loss
        value = loss.value(scores, label)
        shapes.check("The loss of one sample, a scalar,", value, ())
        prediction = (
            classification.lowest_argmax(scores) if self.classifies else loss.predict(scores)
        )
        prediction = prediction if self.classifies or self.num_outputs else prediction[0]
        return base.Evaluation(value, prediction, loss.gradient(scores, label)).weighted(weight)

    def checked(self, chunk: Any) -> chunks.Chunk:
        chunk = base.checked_table(
            chunk, self.check_shapes, self.num_classes if self.classifies else None
        )
        self.score_loss.check_labels(chunk[1])
        return chunk

    def check_shapes(self, features: jax.Array, labels: jax.Array) -> None:
        label = self._like_label(np.ndim(labels) - 1).shape
        base.check_table_shapes(features, labels, self.num_features, label)

    def _like_label(self, rank: int) -> np.ndarray:
        """A single output, or a user's loss, may also take one number per sample."""
        either = self.num_outputs == 1 or self.score_loss.classifies is None
        return np.zeros(self.num_outputs if self.num_outputs and (rank or not either) else ())

    @property
    def loss_name(self) -> str:
        return self.score_loss.describe() + (f" with l2 = {self.l2:g}" if self.l2 else "")

    def comparator(self) -> base.Comparator:
        self._check_loss_is_that_of(Linear)
        fields = dataclasses.fields(Linear)
        return base.Comparator(Linear(*(getattr(self, field.name) for field in fields)))

    def separable_loss(self) -> losses.Loss | None:
        return None if self.penalised else self.score_loss

    def with_scores(self) -> "Linear":
        return _Scoring(*(getattr(self, field.name) for field in dataclasses.fields(Linear)))

    def export(self, params: jax.Array) -> tuple[dict[str, np.ndarray], None]:
        return {"w": np.asarray(params)}, None

    def losses_of(self, params: Any, chunk: chunks.Chunk, first: int = 0) -> np.ndarray:
        if base.is_path(params) or np.shape(params) != self.shape or np.asarray(params).any():
            return super().losses_of(params, chunk, first)
        # Zero weights, which most runs start from, need no pass over the features.
        _, labels, weights = chunks.parts(self.checked(chunk))
        padded = chunks.padded(labels, max(chunks.next_power_of_two(len(labels)), 2**14))
        with jax.enable_x64(True):
            values = np.asarray(jax.jit(Linear.losses_at_zero)(self, padded))[: len(labels)]
        return values if weights is None else values * weights

    def losses_at_zero(self, labels: jax.Array) -> jax.Array:
        """Each sample's loss at zero weights, `(n,)`."""
        return self.score_loss.value(jnp.zeros((self.shape[0], len(labels))), labels.T)

    def tree_flatten(self) -> tuple[list[float], tuple[Any, ...]]:
        # A zero penalty is left out of the compiled code, not multiplied by.
        static = (self.loss, self.num_features, self.num_classes, 0.0, self.num_outputs)
        return [self.l2] if self.penalised else [], static

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: list[float]) -> "Linear":
        model = cls(*static)
        object.__setattr__(model, "l2", leaves[0] if leaves else 0.0)
        return model


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class _Scoring(Linear):
    def evaluate_scores(self, scores: jax.Array, label: jax.Array, weight: Any) -> base.Evaluation:
        return super().evaluate_scores(scores, label, weight)._replace(aux=scores)


def _squared_norm(weights: jax.Array) -> jax.Array:
    """Row by row, since XLA vectorises a sum of arrays on a CPU, but not a reduction."""
    if len(weights) > _MOST_UNROLLED_ROWS:
        return jnp.vdot(weights, weights, precision=numerics.precision())
    return jnp.sum(sum(row * row for row in weights))
