"""Defines the linear model, the one whose regret can be certified directly."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rolling_regret import losses
from rolling_regret._core import chunks, errors, numerics, pytrees, serialise, shapes
from rolling_regret._core.pytrees import PyTree
from rolling_regret.losses import base as loss_base
from rolling_regret.losses import classification
from rolling_regret.models import base

_MAX_UNROLLED_ROWS = 32
_MIN_PADDED_LABELS = 2**14  # All shorter chunks then share one compilation.


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Linear(base.Model):
    """A linear model with a convex loss and a penalty.

    The loss of a sample with the features z is `loss(W z, label) + l2 / 2 * |W|^2`.

    The weights are one array with a row per class (two rows for two classes) or per output. They
    start at zero, or at the nearest point of the optimizer's domain. For an intercept, append a
    constant feature. A sample's weight multiplies its loss, but not the penalty.

    Args:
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
        self._check_outputs()

    def _check_outputs(self) -> None:
        """Requires `num_classes` and `num_outputs` to suit the loss, and each other."""
        loss = self.score_loss
        takes_either = loss.classifies is None
        if loss.classifies or (takes_either and self.classifies):
            errors.check_count(f"num_classes, for the {loss.name} loss,", self.num_classes, 2)
        elif self.classifies:
            raise errors.InputError(f"The {loss.name} loss has no classes: leave out num_classes.")
        if self.num_outputs is not None:
            errors.check_count("num_outputs", self.num_outputs)
            if self.classifies:
                raise errors.InputError("Give num_classes or num_outputs, not both.")

    @property
    def score_loss(self) -> losses.Loss:
        """The loss as a function of the scores."""
        if isinstance(self.loss, str):
            return losses.LOSSES[self.loss]
        if isinstance(self.loss, losses.Loss):
            return self.loss
        return loss_base.Function(self.loss)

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
        """Whether there is a penalty, which is known even under jit."""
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
        def loss(params: jax.Array) -> jax.Array:
            result = self.evaluate(
                params, sample.features, sample.label, sample.noise, sample.weight
            )
            return result.loss

        return loss

    def evaluate(
        self,
        params: jax.Array,
        features: jax.Array,
        label: jax.Array,
        noise: PyTree,
        weight: ArrayLike | None = None,
    ) -> base.Evaluation:
        shapes.check("The weights", params, self.shape)
        features = jnp.asarray(features, params.dtype)
        label = jnp.asarray(label)
        example = (params[0], np.zeros(self._label_shape(label.ndim)))
        shapes.check_alike("One sample", (features, label), example)

        scores = numerics.product(params, features)
        result = self.evaluate_scores(scores, label, weight)
        loss = result.loss
        gradient = jnp.outer(result.gradient, features)
        if self.penalised:
            squared_norm = _squared_norm(params)
            loss += self.l2 / 2 * squared_norm
            # The test never holds. It puts the sum before the step, or XLA would copy the weights.
            gradient += jnp.where(squared_norm < 0, 0, self.l2) * params
        return result._replace(loss=loss, gradient=gradient.astype(params.dtype))

    def evaluate_scores(
        self, scores: jax.Array, label: jax.Array, weight: ArrayLike | None
    ) -> base.Evaluation:
        """Evaluates one sample from its scores: with no penalty, and the gradient in the scores."""
        loss = self.score_loss
        value = loss.value(scores, label)
        shapes.check("The loss of one sample, a scalar,", value, ())
        if self.classifies:
            prediction = classification.lowest_argmax(scores)
        elif self.num_outputs:
            prediction = loss.predict(scores)
        else:
            prediction = loss.predict(scores)[0]
        return base.Evaluation(value, prediction, loss.gradient(scores, label)).apply_weight(weight)

    def checked(self, chunk: object) -> chunks.Chunk:
        features, labels, weights = chunks.validate(chunk)
        self.check_shapes(features, labels)
        features = _as_floats(features)
        if labels.dtype.kind in "OUS":
            raise errors.InputError(
                "labels must be numbers. np.unique(labels, return_inverse=True) numbers classes."
            )
        if self.classifies:
            labels = _as_class_numbers(labels, self.shape[0])
        else:
            labels = labels.astype(np.float64, copy=False)
        self.score_loss.check_labels(labels)
        return chunks.of(features, labels, weights)

    def check_shapes(self, features: jax.Array, labels: jax.Array) -> None:
        label_shape = self._label_shape(np.ndim(labels) - 1)
        shapes.check("features", features, (None, self.num_features))
        shapes.check("labels", labels, (jnp.shape(features)[0], *label_shape))

    def _label_shape(self, rank: int) -> tuple[int, ...]:
        """Returns the shape that one sample's label must have, given the rank that it has."""
        if not self.num_outputs:
            return ()
        # A single output, or a user's loss, may also take one number per sample.
        may_be_scalar = self.num_outputs == 1 or self.score_loss.classifies is None
        if may_be_scalar and rank == 0:
            return ()
        return (int(self.num_outputs),)

    @property
    def loss_name(self) -> str:
        name = self.score_loss.describe()
        if self.l2:
            name += f" with l2 = {self.l2:g}"
        return name

    def comparator(self) -> base.Comparator:
        self._check_loss_is_that_of(Linear)
        return base.Comparator(self._copy_as(Linear))

    def separable_loss(self) -> losses.Loss | None:
        if self.penalised:
            return None
        return self.score_loss

    def with_scores(self) -> "Linear":
        return self._copy_as(_ScoringLinear)

    def _copy_as(self, kind: type["Linear"]) -> "Linear":
        return kind(self.loss, self.num_features, self.num_classes, self.l2, self.num_outputs)

    def export(self, params: jax.Array) -> tuple[serialise.Arrays, None]:
        return {"w": np.asarray(params)}, None

    def losses_of(self, params: PyTree, chunk: chunks.Chunk, first: int = 0) -> np.ndarray:
        if base.is_path(params) or np.shape(params) != self.shape or np.asarray(params).any():
            return super().losses_of(params, chunk, first)
        # Zero weights, which most runs start from, need no pass over the features.
        samples = chunks.parts(self.checked(chunk))
        count = len(samples.labels)
        length = max(chunks.next_power_of_two(count), _MIN_PADDED_LABELS)
        labels = chunks.pad_rows(samples.labels, length)
        with jax.enable_x64(True):
            values = np.asarray(jax.jit(Linear.losses_at_zero)(self, labels))[:count]
        if samples.weights is None:
            return values
        return values * samples.weights

    def losses_at_zero(self, labels: jax.Array) -> jax.Array:
        """Computes each sample's loss at zero weights, `(n,)`."""
        num_scores, _ = self.shape
        return self.score_loss.value(jnp.zeros((num_scores, len(labels))), labels.T)

    def tree_flatten(self) -> tuple[list[float], tuple]:
        """Splits the model for JAX. A zero penalty is no leaf, so compiled code leaves it out."""
        leaves = [self.l2] if self.penalised else []
        return leaves, (self.loss, self.num_features, self.num_classes, self.num_outputs)

    @classmethod
    def tree_unflatten(cls, static: tuple, leaves: list[float]) -> "Linear":
        """Rebuilds the model from what `tree_flatten` gave."""
        loss, num_features, num_classes, num_outputs = static
        model = cls(loss, num_features, num_classes, 0.0, num_outputs)
        if leaves:  # Set without a check, as JAX also passes placeholders.
            object.__setattr__(model, "l2", leaves[0])
        return model


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class _ScoringLinear(Linear):
    """A linear model that also gives each sample's scores, as its `aux`."""

    def evaluate_scores(
        self, scores: jax.Array, label: jax.Array, weight: ArrayLike | None
    ) -> base.Evaluation:
        return super().evaluate_scores(scores, label, weight)._replace(aux=scores)


def _squared_norm(weights: jax.Array) -> jax.Array:
    """Sums the squares row by row, since on a CPU XLA vectorises that, but not a reduction."""
    if len(weights) > _MAX_UNROLLED_ROWS:
        return jnp.vdot(weights, weights, precision=numerics.precision())
    return jnp.sum(sum(row * row for row in weights))


def _as_floats(features: chunks.Rows) -> chunks.Rows:
    """Converts features to float32 if that holds them exactly, and otherwise to float64."""
    if features.dtype in (np.float32, np.float64):
        return features
    if features.dtype.itemsize <= 2:
        return features.astype(np.float32)
    return features.astype(np.float64)


def _as_class_numbers(labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Converts labels to int32, and requires each to be the number of a class."""
    is_valid = (labels >= 0) & (labels < num_classes) & (labels == np.floor(labels))
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise errors.InputError(
            f"labels must be class numbers from 0 to {num_classes - 1}, but row {row} of the "
            f"chunk has {labels[row]}."
        )
    return labels.astype(np.int32, copy=False)
