"""Defines what the scan, the regret and the command need of a model, and what models share."""

import abc
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rolling_regret import losses
from rolling_regret._core import chunks, errors, hardware, pytrees, serialise
from rolling_regret._core.pytrees import PyTree

if TYPE_CHECKING:
    from rolling_regret.models.linear import Linear

# `losses_of` works on padded blocks of these sizes, so that few shapes are ever compiled.
_MAX_BLOCK_NUMBERS = 2**20
_MAX_BLOCK_ROWS = 1024
_SHORT_BLOCK_ROWS = 64
# A subclass that overrides any of these has a loss of its own.
_METHODS_OF_THE_LOSS = ("__call__", "evaluate", "objective", "score_loss", "_predict", "_scores")


@serialise.stored("params", "state")
class Variables(NamedTuple):
    """A `Stateful` model's weights: those that are trained, and the state that is not."""

    params: PyTree
    state: PyTree


def trainable_part(weights: PyTree) -> PyTree:
    """Returns the part of a model's weights that the optimizer sees."""
    if isinstance(weights, Variables):
        return weights.params
    return weights


@serialise.stored("features", "label", "noise", "weight")
class Sample(NamedTuple):
    """One sample, or a batch of them along the first axis.

    Attributes:
        features: What the model predicts from.
        label: What it should predict.
        noise: The model's random draws for this sample, from `Model.draw`.
        weight: What its loss is multiplied by. None stands for 1.
    """

    features: PyTree
    label: PyTree
    noise: PyTree = None
    weight: PyTree = None


class Evaluation(NamedTuple):
    """What a model computes for one sample.

    Attributes:
        loss: The sample's loss.
        prediction: A class number, or numbers. None if the model makes no predictions.
        gradient: The loss's gradient in the trained weights.
        aux: Any metrics, or the scores of a model from `with_scores`.
        carried: For a `Stateful` model, its next state and what it has for the optimizer.
    """

    loss: jax.Array
    prediction: jax.Array | None
    gradient: PyTree
    aux: PyTree = None
    carried: PyTree = None

    def apply_weight(self, weight: ArrayLike | None) -> "Evaluation":
        """Multiplies the loss and its gradient by a sample's weight, if it has one."""
        weigh = functools.partial(weigh_by, weight)
        return self._replace(
            loss=jax.tree.map(weigh, self.loss), gradient=jax.tree.map(weigh, self.gradient)
        )


def weigh_by(weight: ArrayLike | None, value: jax.Array) -> jax.Array:
    """Multiplies a value by a sample's weight. None is 1, and 0 hides even an infinite value."""
    if weight is None:
        return value
    return jnp.where(weight == 0, 0, jnp.asarray(weight, value.dtype) * value)


class Comparator(NamedTuple):
    """The convex problem that a model is judged against.

    Attributes:
        linear: The model whose best weights the regret is measured against.
        gain: Its weights are `gain * theta`, where theta is what the user's domain constrains.
    """

    linear: "Linear"
    gain: float = 1.0


class Model(abc.ABC):
    """A loss of one sample. Models are pytrees, so that their numbers are traced under jit.

    Attributes:
        is_random: Its initial weights or its steps depend on the seed.
        takes_float64: It can be evaluated in float64, whatever JAX's setting is.
        shows_samples: Its optimizer gets each `sample` itself.
    """

    is_random: ClassVar[bool] = True
    takes_float64: ClassVar[bool] = True
    shows_samples: ClassVar[bool] = False

    @abc.abstractmethod
    def init(self, key: jax.Array) -> PyTree:
        """Makes the initial weights."""

    @abc.abstractmethod
    def __call__(self, params: PyTree, features: jax.Array, label: jax.Array) -> jax.Array:
        """Computes the loss of one sample."""

    @abc.abstractmethod
    def evaluate(
        self,
        params: PyTree,
        features: jax.Array,
        label: jax.Array,
        noise: PyTree,
        weight: ArrayLike | None = None,
    ) -> Evaluation:
        """Scores one sample and differentiates its loss. The arguments are as in a `Sample`."""

    @abc.abstractmethod
    def checked(self, chunk: object) -> chunks.Chunk:
        """Converts a chunk to host arrays, or says why this model cannot take it."""

    @abc.abstractmethod
    def check_shapes(self, features: PyTree, labels: PyTree) -> None:
        """Makes those checks of a chunk that need no values, and so also work under jit."""

    @property
    @abc.abstractmethod
    def loss_name(self) -> str:
        """The loss in words, for a report."""

    @property
    def score_loss(self) -> losses.Loss | None:
        """The loss as a function of the scores, if the model has scores and so predicts."""
        return None

    @property
    def classifies(self) -> bool:
        """Whether it predicts class numbers."""
        return False

    @property
    def has_probabilities(self) -> bool:
        """Whether the softmax of its scores gives the probabilities of the classes."""
        return isinstance(self.score_loss, losses.Logistic)

    @property
    def mixes_samples(self) -> bool:
        """Whether a sample's loss in `evaluate_batch` may depend on the batch's other samples."""
        return False

    def evaluate_batch(self, params: PyTree, batch: Sample) -> Evaluation:
        """Evaluates each sample along the first axis, and averages their gradients."""

        def evaluate(sample: Sample) -> Evaluation:
            return self.evaluate(params, sample.features, sample.label, sample.noise, sample.weight)

        result = jax.vmap(evaluate)(batch)
        return result._replace(gradient=jax.tree.map(lambda x: x.mean(axis=0), result.gradient))

    def draw(self, key: jax.Array) -> PyTree:
        """Makes one sample's random draws, ahead of the scan. Most models have None."""
        del key

    def objective(self, sample: Sample) -> Callable[..., jax.Array]:
        """Returns one sample's weighted loss as a function of the model's weights."""
        return lambda params: weigh_by(sample.weight, self(params, sample.features, sample.label))

    def batch_objective(self, batch: Sample) -> Callable[..., jax.Array]:
        """Returns the mean of `objective` over a batch."""

        def mean_loss(params: PyTree) -> jax.Array:
            return jax.vmap(lambda sample: self.objective(sample)(params))(batch).mean()

        return mean_loss

    def weights_of(self, given: PyTree) -> PyTree:
        """Converts a user's initial weights to the model's own form."""
        return given

    def comparator(self) -> Comparator | None:
        """Returns the convex problem that certified regret is measured against, if there is one."""
        return None

    def _check_loss_is_that_of(self, owner: type) -> None:
        """Refuses a subclass with another loss, which would get a certificate for its parent's."""
        overrides = [
            name
            for name in _METHODS_OF_THE_LOSS
            if getattr(type(self), name, None) is not getattr(owner, name, None)
        ]
        if overrides:
            raise errors.InputError(
                f"{type(self).__name__} has its own {overrides[0]}, so the optima of "
                f"{owner.__name__} say nothing about it. Use comparator_regret with weights of "
                "your choice."
            )

    def separable_loss(self) -> losses.Loss | None:
        """Returns the loss of the scores, if the gradient is just its slope times the features.

        A weight's gradient is then zero wherever its feature is, so its updates can be lazy.
        """
        return None

    def with_scores(self) -> "Model":
        """Returns the same model, but one that also gives each sample's scores as its `aux`."""
        raise errors.InputError(f"A {type(self).__name__} has no scores. Return them as a metric.")

    def export(self, params: PyTree) -> tuple[serialise.Arrays, float | None]:
        """Returns the weights as they are stored, and the `rho` of a probabilistic ReLU or None."""
        return serialise.to_arrays(params), None

    def notes(self) -> list[str]:
        """Lists what a reader of the results must know about this model."""
        return []

    def losses_of(self, params: PyTree, chunk: chunks.Chunk, first: int = 0) -> np.ndarray:
        """Computes the loss of given weights on each sample of a chunk, in float64 if possible.

        Args:
            params: Fixed weights, or a function from a sample's index in the stream to weights.
            chunk: The samples.
            first: The index in the stream of the chunk's first sample.
        """
        samples = chunks.parts(self.checked(chunk))
        if is_path(params):
            params = jax.tree_util.Partial(params)
        else:
            jax.tree.map(check_weight, params)
        count = pytrees.length(samples)
        length = _choose_block_length(samples.features, count)
        results = [np.zeros(0)]
        for begin in range(0, count, length):
            rows = pytrees.take(samples, slice(begin, begin + length))
            block = jax.tree.map(lambda x: chunks.pad_rows(chunks.dense(x), length), rows)
            indices = first + begin + np.arange(length)
            with jax.enable_x64(jax.enable_x64.value or self.takes_float64):
                values = _block_losses(self, params, indices, block)
            results.append(np.asarray(values)[: count - begin])
        return np.concatenate(results)


def _choose_block_length(features: PyTree, count: int) -> int:
    """Chooses how many of `count` samples `losses_of` takes at once."""
    row_size = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(features))
    rows_that_fit = max(_MAX_BLOCK_NUMBERS // max(row_size, 1), 1)
    if count < _MAX_BLOCK_ROWS // 2:
        return min(rows_that_fit, _SHORT_BLOCK_ROWS)
    return min(rows_that_fit, _MAX_BLOCK_ROWS)


@hardware.certifying_jit()
@functools.partial(jax.vmap, in_axes=(None, None, 0, 0))
def _block_losses(
    model: Model, params: PyTree, index: jax.Array, row: chunks.ChunkParts
) -> jax.Array:
    """Computes each sample's loss. It is written for one, and mapped over a block."""
    if is_path(params):
        params = params(index)
    if model.takes_float64:
        params = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float64), params)
    noise = model.draw(jax.random.fold_in(jax.random.key(0), index))
    return model.objective(Sample(row.features, row.labels, noise, row.weights))(params)


def is_path(params: object) -> bool:
    """Tells a function that gives weights from weights, even from a module that can be called."""
    is_module = not pytrees.is_leaf(params) and not isinstance(params, jax.tree_util.Partial)
    return callable(params) and not is_module


def check_weight(leaf: object) -> None:
    """Refuses a leaf of the weights that is a function or text, as in an unsplit module."""
    if callable(leaf) or isinstance(leaf, str):
        raise errors.InputError(
            f"Weights must be numbers, but one of them is {leaf!r:.60}. Split a module first, with "
            "equinox.partition(module, equinox.is_array) or nnx.split."
        )


class Differentiated(Model):
    """A model whose gradient JAX finds, by differentiating the subclass's `_surrogate`."""

    @abc.abstractmethod
    def _surrogate(
        self, varied: PyTree, params: PyTree, sample: Sample
    ) -> tuple[jax.Array, Evaluation]:
        """Computes a number whose gradient in `varied`, at `varied = params`, is the model's.

        Returns:
            That number, and the sample's unweighted evaluation with None for its gradient.
        """

    def evaluate(
        self,
        params: PyTree,
        features: PyTree,
        label: PyTree,
        noise: PyTree,
        weight: ArrayLike | None = None,
    ) -> Evaluation:
        sample = Sample(features, label, noise)
        gradient, result = jax.grad(self._surrogate, has_aux=True)(params, params, sample)
        return result._replace(gradient=gradient).apply_weight(weight)

    def evaluate_batch(self, params: PyTree, batch: Sample) -> Evaluation:
        def mean_surrogate(varied: PyTree) -> tuple[jax.Array, Evaluation]:
            values, result = jax.vmap(self._surrogate, (None, None, 0))(varied, params, batch)
            return weigh_by(batch.weight, values).mean(), result.apply_weight(batch.weight)

        gradient, result = jax.grad(mean_surrogate, has_aux=True)(params)
        return result._replace(gradient=gradient)


def exported_scores(
    weights: serialise.Arrays, rho: float | None, features: chunks.Rows
) -> np.ndarray:
    """Computes the scores of scaled rows in NumPy, from what a model's `export` gave.

    The arrays' names tell a linear model from an ensemble and a network.
    """
    if "w" in weights:
        return features @ weights["w"].T
    if "shares" in weights:
        from rolling_regret.models import ensemble  # It is a model, so it imports this module.

        return ensemble.exported_scores(weights, chunks.dense(features))
    hidden = features @ weights["w2"].T + weights.get("b2", 0)
    activations = hidden * rho if rho else np.maximum(hidden, 0)
    return activations @ np.atleast_2d(weights["w1"]).T + weights.get("b1", 0)


def class_probabilities(scores: np.ndarray, has_probabilities: bool) -> np.ndarray:
    """Computes the softmax of scores along their last axis, in float64.

    Args:
        scores: `(classes,)` or `(n, classes)`.
        has_probabilities: `Model.has_probabilities` of the model that gave the scores.

    Raises:
        InputError: If the model's loss does not make its scores logarithms of probabilities.
    """
    if not has_probabilities:
        raise errors.InputError(
            "This loss gives scores, but no probabilities. For those, learn classes with the "
            "logistic loss (model.loss=logistic)."
        )
    odds = np.exp(scores - scores.max(axis=-1, keepdims=True), dtype=np.float64)
    return odds / odds.sum(axis=-1, keepdims=True)
