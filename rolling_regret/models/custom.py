"""Makes a model of a user's own weights and loss."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from rolling_regret._core import chunks, errors, pytrees, shapes
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base

LossFunction: TypeAlias = Callable[[PyTree, PyTree, PyTree], PyTree]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False)
class Custom(base.Differentiated):
    """A model with any weights and any loss of one sample, which JAX differentiates.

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
    loss: Callable[..., PyTree]
    takes_float64 = False
    loss_name = "custom"

    def __init__(self, init: Callable[[jax.Array], PyTree], loss: Callable[..., PyTree]) -> None:
        if not (callable(init) and callable(loss)):
            raise errors.InputError(
                "Custom needs two functions: init(key), and loss(params, features, label, key)."
            )
        check_arguments("A Custom loss", loss, "params", "features", "label", "key")
        vars(self).update(_init=init, loss=loss)

    def init(self, key: jax.Array) -> PyTree:
        return self._init(key)

    def __call__(self, params: PyTree, features: PyTree, label: PyTree) -> jax.Array:
        loss, _ = self._loss_and_metrics(params, base.Sample(features, label, jax.random.key(0)))
        return loss

    def draw(self, key: jax.Array) -> jax.Array:
        """Returns the key itself, for the user's loss to draw from."""
        return key

    def objective(self, sample: base.Sample) -> Callable[..., jax.Array]:
        def weighted_loss(params: PyTree) -> jax.Array:
            loss, _ = self._loss_and_metrics(params, sample)
            return base.weigh_by(sample.weight, loss)

        return weighted_loss

    def _surrogate(
        self, varied: PyTree, params: PyTree, sample: base.Sample
    ) -> tuple[jax.Array, base.Evaluation]:
        loss, metrics = self._loss_and_metrics(varied, sample)
        aux = jax.tree.map(jnp.asarray, metrics)
        return loss, base.Evaluation(loss, prediction=None, gradient=None, aux=aux)

    def checked(self, chunk: object) -> chunks.Chunk:
        features, labels, weights = chunks.parts(chunk)
        # A plain function takes a tuple for an array of rows, as it does a list.
        array_types = (list, tuple) if isinstance(self.loss, _WithoutKey) else (list,)
        features = _to_host(features, array_types)
        labels = _to_host(labels, array_types)
        self.check_shapes(features, labels)
        count = pytrees.length((features, labels))
        return chunks.of(features, labels, chunks.validate_weights(weights, count))

    def check_shapes(self, features: PyTree, labels: PyTree) -> None:
        shapes.check_samples("The data", (features, labels))

    def _loss_and_metrics(self, params: PyTree, sample: base.Sample) -> tuple[jax.Array, PyTree]:
        """Calls the user's loss. The metrics are None if it gives none."""
        loss = self.loss(params, sample.features, sample.label, sample.noise)
        metrics = None
        if isinstance(loss, tuple) and len(loss) == 2:
            loss, metrics = loss
        shapes.check("The loss of one sample, a scalar,", loss, ())
        return loss, metrics


def check_arguments(what: str, function: Callable[..., object], *names: str) -> None:
    """Requires a function that takes one positional argument for each of the names."""
    try:
        inspect.signature(function).bind(*names)
    except TypeError as error:
        raise errors.InputError(f"{what} must take ({', '.join(names)}): {error}.") from None
    except ValueError:  # Not every callable has a signature.
        pass


def as_model(model: base.Model | LossFunction) -> base.Model:
    """Wraps a function `loss(params, features, label)` as a model. A model stays as it is."""
    if not callable(model):
        raise errors.InputError(
            "model must be a Linear, a Network, a Custom or a function loss(params, features, "
            f"label), not {model!r}."
        )
    if not isinstance(model, base.Model):
        return Custom(_ask_for_weights, _WithoutKey(model))
    if pytrees.is_leaf(model):  # A user's subclass is no pytree, and its `__call__` is the loss.
        return Custom(model.init, _WithoutKey(model))
    return model


@dataclasses.dataclass(frozen=True)
class _WithoutKey:
    """Adapts a loss that takes no key.

    Unlike closures, two of these are equal if their functions are, and so share a compilation.
    """

    loss: LossFunction

    def __call__(self, params: PyTree, features: PyTree, label: PyTree, key: jax.Array) -> PyTree:
        return self.loss(params, features, label)


def _ask_for_weights(key: jax.Array) -> PyTree:
    raise errors.InputError("A loss function has no initial weights: pass params=.")


def _to_host(samples: PyTree, array_types: tuple[type, ...]) -> PyTree:
    """Converts each leaf to host rows of numbers. Each of `array_types` is one array."""

    def convert(leaf: object) -> chunks.Rows:
        if pytrees.is_key(leaf):
            raise errors.InputError("Samples cannot hold random keys. A Custom loss is given one.")
        return chunks.as_rows(leaf)

    return jax.tree.map(convert, samples, is_leaf=lambda node: type(node) in array_types)
