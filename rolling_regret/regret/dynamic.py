"""Regret against a path of weights, for all windows at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from rolling_regret._core import chunks, errors, pytrees, shapes
from rolling_regret._core.pytrees import PyTree
from rolling_regret.data.batch import Batch
from rolling_regret.models import base as models
from rolling_regret.models import custom
from rolling_regret.regret import windows


class DynamicRegret(NamedTuple):
    """Per window: the loss beyond the path's, and the Euclidean length of the path within it."""

    regret: jax.Array
    path_length: jax.Array


def dynamic_regret(
    losses: ArrayLike,
    model: models.Model | custom.LossFunction,
    data: chunks.Chunk,
    path: PyTree,
    window: int | None = None,
) -> DynamicRegret:
    """Computes every window's loss, less that of weights that may change at each sample.

    It can be traced.

    Args:
        losses: A learner's loss on each sample: `(n,)`, or `(runs, n)`.
        model: A model, or a function `loss(params, features, label)`.
        data: `(features, labels)` as dense arrays, perhaps with weights.
        path: The weights for each sample, along a first axis of n. See `Stream.truth`.
        window: The number of samples in a window. By default, all of them.

    Returns:
        `regret` and `path_length`, with a last axis of `n - window + 1`.

    >>> labels = np.array([0.0, 1.0, 3.0])
    >>> data, path = (np.ones((3, 1)), labels), labels.reshape(3, 1, 1)
    >>> found = rr.dynamic_regret([1.0, 2.0, 3.0], rr.Linear("squared", 1), data, path, window=2)
    >>> found.regret.tolist(), found.path_length.tolist()
    ([3.0, 5.0], [1.0, 2.0])
    """
    model = custom.as_model(model)
    losses = jnp.asarray(losses)
    batch, path = jax.tree.map(jnp.asarray, (Batch.from_chunk(data), path))
    model.check_shapes(batch.features, batch.labels)
    count = pytrees.length(batch)
    shapes.check("losses", losses, (*losses.shape[:-1], count))
    if any(leaf.shape[:1] != (count,) for leaf in jax.tree.leaves(path)):
        raise errors.InputError(
            f"The path needs weights for each of the {count:,} samples, on its first axis."
        )
    if window is None:
        window = count

    def loss(params: PyTree, row: Batch) -> jax.Array:
        """Returns one sample's loss at the path's weights."""
        noise = model.draw(jax.random.key(0))
        return model.objective(models.Sample(row.features, row.labels, noise, row.weights))(params)

    path_losses = jnp.broadcast_to(jax.vmap(loss)(path, batch), losses.shape)
    regret = windows.window_sums(losses - path_losses, window, -1)
    moves = jax.tree.map(lambda x: jnp.diff(1.0 * x, axis=0), path)
    distances = jax.vmap(optax.tree.norm)(moves)
    if window == 1:
        return DynamicRegret(regret, jnp.zeros(count))
    return DynamicRegret(regret, windows.window_sums(distances, window - 1))
