"""What the scan, the regret and the command need of a model, and what the models share."""

import abc
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import losses
from rolling_regret._core import chunks, errors, hardware, pytrees, serialise, shapes
from rolling_regret._core.pytrees import PyTree

if TYPE_CHECKING:
    from rolling_regret.models.linear import Linear

_BLOCK_NUMBERS, _MOST_BLOCK_ROWS, _FEW_ROWS = 2**20, 1024, 64


class Variables(NamedTuple):
    """A `Stateful` model's weights."""

    params: PyTree
    state: PyTree


def trained(weights: PyTree) -> PyTree:
    """The part that the optimizer sees."""
    return weights.params if isinstance(weights, Variables) else weights


class Evaluation(NamedTuple):
    """One sample's loss, its prediction if the model makes one, the gradient, and any metrics.

    `carried` is a `Stateful` model's next state, and what it has for the optimizer.
    """

    loss: jax.Array
    prediction: jax.Array | None
    gradient: PyTree
    aux: PyTree = None
    carried: PyTree = None

    def weighted(self, weight: Any) -> "Evaluation":
        """With the loss and its gradient multiplied by a sample's weight, if it has one."""
        loss, gradient = (
            jax.tree.map(lambda x: times(weight, x), x) for x in (self.loss, self.gradient)
        )
        return self._replace(loss=loss, gradient=gradient)


class Sample(NamedTuple):
    """One sample, with the model's random draws for it, and its weight if it has one."""

    features: PyTree
    label: PyTree
    noise: PyTree = None
    weight: Any = None


def times(weight: Any, value: jax.Array) -> jax.Array:
    """A weight of None is 1. A weight of 0 hides even an infinite value."""
    if weight is None:
        return value
    return jnp.where(weight == 0, 0, jnp.asarray(weight, value.dtype) * value)


class Comparator(NamedTuple):
    """The convex problem that a model is judged against: `linear`, with weights `gain * theta`.

    Here theta is what the user's domain constrains.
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
        """The initial weights."""

    @abc.abstractmethod
    def __call__(self, params: PyTree, features: jax.Array, label: jax.Array) -> jax.Array:
        """The loss of one sample."""

    @abc.abstractmethod
    def evaluate(
        self, params: PyTree, features: jax.Array, label: jax.Array, noise: Any, weight: Any = None
    ) -> Evaluation:
        """Scores one sample and differentiates its loss, given `draw`'s noise."""

    @abc.abstractmethod
    def checked(self, chunk: Any) -> chunks.Chunk:
        """The chunk on the host, or an error that says why this model cannot take it."""

    @abc.abstractmethod
    def check_shapes(self, features: PyTree, labels: PyTree) -> None:
        """The part of `checked` that needs no values, and so also works under jit."""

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

    def evaluate_batch(self, params: PyTree, batch: Sample) -> Evaluation:
        """`evaluate` for each sample along the first axis, but with their mean gradient."""
        found = jax.vmap(lambda sample: self.evaluate(params, *sample))(batch)
        return found._replace(gradient=jax.tree.map(lambda x: x.mean(axis=0), found.gradient))

    def draw(self, key: jax.Array) -> Any:
        """One sample's random draws, made ahead of the scan. None for most models."""
        del key

    def objective(self, sample: Sample) -> Callable[..., jax.Array]:
        """One sample's loss as a function of the weights, under `draw`'s noise."""
        return lambda params: times(sample.weight, self(params, sample.features, sample.label))

    def batch_objective(self, batch: Sample) -> Callable[..., jax.Array]:
        """The mean of that over a batch."""
        return lambda params: jax.vmap(lambda sample: self.objective(sample)(params))(batch).mean()

    def weights_of(self, given: PyTree) -> PyTree:
        """A user's initial weights, in the model's own form."""
        return given

    def comparator(self) -> Comparator | None:
        """What certified regret is measured against. None if there is no such convex problem."""
        return None

    def _check_loss_is_that_of(self, owner: type) -> None:
        """A subclass with another loss would otherwise get a certificate for its parent's."""
        methods = ("__call__", "evaluate", "objective", "score_loss", "_predict", "_scores")
        for name in methods:
            if getattr(type(self), name, None) is not getattr(owner, name, None):
                raise errors.InputError(
                    f"{type(self).__name__} has its own {name}, so the optima of {owner.__name__} "
                    "say nothing about it. Use comparator_regret with weights of your choice."
                )

    def separable_loss(self) -> losses.Loss | None:
        """The loss of the scores, if the gradient is just its slope times the features.

        A weight's gradient is then zero wherever its feature is, so steps can be put off.
        """
        return None

    def with_scores(self) -> "Model":
        """The same model, which also gives each sample's scores as its `aux`."""
        raise errors.InputError(f"A {type(self).__name__} has no scores. Return them as a metric.")

    def export(self, params: PyTree) -> tuple[dict[str, np.ndarray], float | None]:
        """The weights as they are stored, and the `rho` of a probabilistic ReLU."""
        return serialise.to_arrays(params), None

    def notes(self) -> list[str]:
        """What a reader of the results must know about this model."""
        return []

    def losses_of(self, params: PyTree, chunk: chunks.Chunk, first: int = 0) -> np.ndarray:
        """The loss of fixed weights on each sample of a chunk, `(n,)`, in float64 if possible.

        `params` may be a function of the sample's index, of which `first` is the first.
        """
        chunk = chunks.parts(self.checked(chunk))
        params = params if not is_path(params) else jax.tree_util.Partial(params)
        jax.tree.map(check_weight, None if is_path(params) else params)
        row_size = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(chunk[0]))
        length = min(max(_BLOCK_NUMBERS // max(row_size, 1), 1), _MOST_BLOCK_ROWS)
        parts, count = [np.zeros(0)], pytrees.length(chunk)
        length = min(length, _FEW_ROWS) if count < _MOST_BLOCK_ROWS // 2 else length
        for begin in range(0, count, length):
            rows = pytrees.take(chunk, slice(begin, begin + length))
            block = jax.tree.map(lambda x: chunks.padded(chunks.dense(x), length), rows)
            with jax.enable_x64(jax.enable_x64.value or self.takes_float64):
                values = _block_losses(self, params, first + begin + np.arange(length), *block)
            parts.append(np.asarray(values)[: count - begin])
        return np.concatenate(parts)


def is_path(params: Any) -> bool:
    """Whether it is a function that gives weights, and not a module that can be called."""
    is_plain = jax.tree_util.all_leaves([params]) or isinstance(params, jax.tree_util.Partial)
    return callable(params) and is_plain


def check_weight(leaf: Any) -> None:
    if callable(leaf) or isinstance(leaf, str):
        raise errors.InputError(
            f"Weights must be numbers, but one of them is {leaf!r:.60}. Split a module first, with "
            "equinox.partition(module, equinox.is_array) or nnx.split."
        )


@hardware.certifying_jit()
@functools.partial(jax.vmap, in_axes=(None, None, 0, 0, 0, 0))
def _block_losses(
    model: Model, params: PyTree, index: jax.Array, features: PyTree, label: PyTree, weight: Any
) -> jax.Array:
    params = params(index) if is_path(params) else params
    if model.takes_float64:
        params = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float64), params)
    noise = model.draw(jax.random.fold_in(jax.random.key(0), index))
    return model.objective(Sample(features, label, noise, weight))(params)


class Differentiated(Model):
    """A subclass says what to differentiate."""

    @abc.abstractmethod
    def _traced(
        self, varied: PyTree, params: PyTree, sample: Sample
    ) -> tuple[jax.Array, Evaluation]:
        """The number to differentiate in `varied`, at `params`; and all but the gradient."""

    def evaluate(
        self, params: PyTree, features: PyTree, label: PyTree, noise: Any, weight: Any = None
    ) -> Evaluation:
        sample = Sample(features, label, noise)
        gradient, found = jax.grad(self._traced, has_aux=True)(params, params, sample)
        return found._replace(gradient=gradient).weighted(weight)

    def evaluate_batch(self, params: PyTree, batch: Sample) -> Evaluation:
        def mean(varied: PyTree) -> tuple[jax.Array, Evaluation]:
            values, found = jax.vmap(self._traced, (None, None, 0))(varied, params, batch)
            return times(batch.weight, values).mean(), found.weighted(batch.weight)

        gradient, found = jax.grad(mean, has_aux=True)(params)
        return found._replace(gradient=gradient)


def check_table_shapes(
    features: Any, labels: Any, num_features: int, label: tuple[int, ...] = ()
) -> None:
    """Requires `(n, num_features)` and `(n, *label)`."""
    shapes.check("features", features, (None, num_features))
    shapes.check("labels", labels, (jnp.shape(features)[0], *label))


def checked_table(
    chunk: Any, check: Callable[[Any, Any], None], num_classes: int | None
) -> chunks.Chunk:
    """A chunk of float rows whose shapes pass the `check`, with class numbers or float labels."""
    features, labels, *weights = chunks.checked(chunk)
    check(features, labels)
    if features.dtype not in (np.float32, np.float64):
        features = features.astype(np.float32 if features.dtype.itemsize <= 2 else np.float64)
    if labels.dtype.kind in "OUS":
        raise errors.InputError(
            "labels must be numbers. np.unique(labels, return_inverse=True) numbers classes."
        )
    if num_classes is None:
        return features, labels.astype(np.float64, copy=False), *weights
    wrong = ~((labels >= 0) & (labels < num_classes) & (labels == np.floor(labels)))
    if wrong.any():
        row = int(wrong.argmax())
        raise errors.InputError(
            f"labels must be class numbers from 0 to {num_classes - 1}, but row {row} of the "
            f"chunk has {labels[row]}."
        )
    return features, labels.astype(np.int32, copy=False), *weights


def exported_scores(weights: dict[str, np.ndarray], rho: float | None, features: Any) -> np.ndarray:
    """The scores of scaled rows, from a model's `export`."""
    if "w" in weights:
        return features @ weights["w"].T
    if "shares" in weights:
        from rolling_regret.models import ensemble  # It is a model, so it imports this.

        return ensemble.exported_scores(weights, chunks.dense(features))
    hidden = features @ weights["w2"].T + weights.get("b2", 0)
    passed = hidden * rho if rho else np.maximum(hidden, 0)
    return passed @ np.atleast_2d(weights["w1"]).T + weights.get("b1", 0)


def probabilities(scores: np.ndarray, loss: str) -> np.ndarray:
    """Along the last axis, if the loss of that name makes the scores their logarithms."""
    if (name := loss.split()[0]) != "logistic":
        raise errors.InputError(
            f"The {name} loss gives scores, but no probabilities. For those, learn classes with "
            "the logistic loss (model.loss=logistic)."
        )
    odds = np.exp(scores - scores.max(axis=-1, keepdims=True), dtype=np.float64)
    return odds / odds.sum(axis=-1, keepdims=True)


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
