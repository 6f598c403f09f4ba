"""A model of the user's own."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors, pytrees, shapes
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base

LossFunction: TypeAlias = Callable[[PyTree, PyTree, PyTree], Any]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False)
class Custom(base.Differentiated):
    """Any weights and any loss of one sample, which JAX differentiates.

    Args:
        init: `init(key)` gives the initial weights, as any pytree.
        loss: `loss(params, features, label, key)` gives a scalar, or `(scalar, metrics)`. Features
            and labels may be pytrees, in which `run` takes a list for an array of rows. The key is
            new for each sample. The metrics, such as a dict of numbers, come back as `aux`.

    >>> def loss(weight, features, label, key):
    ...     error = weight * features["x"] - label
    ...     return error**2 / 2, {"size": jnp.abs(error)}
    >>> model = rr.Custom(lambda key: 0.0, loss)
    >>> rr.run(rr.ogd(0.5), model, ({"x": np.ones(3)}, np.full(3, 4.0))).aux["size"].tolist()
    [4.0, 2.0, 1.0]
    """

    _init: Callable[[jax.Array], PyTree]
    loss: Callable[..., Any]
    takes_float64 = False
    loss_name = "custom"

    def __init__(self, init: Callable[[jax.Array], PyTree], loss: Callable[..., Any]) -> None:
        if not (callable(init) and callable(loss)):
            raise errors.InputError(
                "Custom needs two functions: init(key), and loss(params, features, label, key)."
            )
        check_arguments("A Custom loss", loss, "params", "features", "label", "key")
        vars(self).update(_init=init, loss=loss)

    def init(self, key: jax.Array) -> PyTree:
        return self._init(key)

    def __call__(self, params: PyTree, features: PyTree, label: PyTree) -> jax.Array:
        return self._with_metrics(params, features, label, jax.random.key(0))[0]

    def draw(self, key: jax.Array) -> jax.Array:
        return key

    def objective(self, sample: base.Sample) -> Callable[..., jax.Array]:
        return lambda params: base.times(sample.weight, self._with_metrics(params, *sample[:3])[0])

    def _traced(
        self, varied: PyTree, params: PyTree, sample: base.Sample
    ) -> tuple[jax.Array, base.Evaluation]:
        loss, metrics = self._with_metrics(varied, *sample[:3])
        return loss, base.Evaluation(loss, None, None, jax.tree.map(jnp.asarray, metrics))

    def checked(self, chunk: Any) -> chunks.Chunk:
        features, labels, weights = chunks.parts(chunk)
        # A plain function has always taken a tuple for an array of rows, as it does a list.
        arrays = (list, tuple) if isinstance(self.loss, _WithoutKey) else (list,)
        features, labels = (
            jax.tree.map(_on_host, part, is_leaf=lambda node: type(node) in arrays)
            for part in (features, labels)
        )
        self.check_shapes(features, labels)
        count = jax.tree.leaves((features, labels))[0].shape[0]
        return chunks.of(features, labels, chunks.checked_weights(weights, count))

    def check_shapes(self, features: PyTree, labels: PyTree) -> None:
        shapes.check_samples("The data", (features, labels))

    def _with_metrics(self, *arguments: PyTree) -> tuple[jax.Array, PyTree]:
        result = self.loss(*arguments)
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        shapes.check("The loss of one sample, a scalar,", loss, ())
        return loss, metrics


def check_arguments(what: str, function: Callable[..., Any], *names: str) -> None:
    """Requires a function that takes these."""
    try:
        inspect.signature(function).bind(*names)
    except TypeError as error:
        raise errors.InputError(f"{what} must take ({', '.join(names)}): {error}.") from None
    except ValueError:  # Not every callable has a signature.
        pass


def as_model(model: base.Model | LossFunction) -> base.Model:
    """The model itself, or a function `loss(params, features, label)` as a model."""
    if not callable(model):
        raise errors.InputError(
            "model must be a Linear, a Network, a Custom or a function loss(params, features, "
            f"label), not {model!r}."
        )
    if not isinstance(model, base.Model):
        return Custom(_no_weights, _WithoutKey(model))
    # A user's subclass is no pytree, and its own `__call__` is the loss.
    return Custom(model.init, _WithoutKey(model)) if jax.tree_util.all_leaves([model]) else model


@dataclasses.dataclass(frozen=True)
class _WithoutKey:
    """Equal for equal functions, as a closure is not, so that they share a compilation."""

    loss: LossFunction

    def __call__(self, params: PyTree, features: PyTree, label: PyTree, key: jax.Array) -> Any:
        return self.loss(params, features, label)


def _no_weights(key: jax.Array) -> PyTree:
    raise errors.InputError("A loss function has no initial weights: pass params=.")


def _on_host(leaf: Any) -> chunks.Rows:
    if pytrees.is_key(leaf):
        raise errors.InputError("Samples cannot hold random keys. A Custom loss is given one.")
    leaf = leaf if sparse.issparse(leaf) else chunks.as_array(leaf)
    return chunks.checked((leaf, np.zeros(leaf.shape[:1])))[0]
