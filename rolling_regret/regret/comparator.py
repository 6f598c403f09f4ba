"""Regret against weights that the user chooses, for any model."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import chunks, errors
from rolling_regret.domains import PyTree
from rolling_regret.models import base as models
from rolling_regret.regret import leaders, outcome, tracker, windows

_BLOCK_NUMBERS = 2**20


def comparator_regret(
    losses: np.ndarray,
    model: models.Model | models.LossFunction,
    data: chunks.Data,
    comparator: PyTree | Callable[[jax.Array], PyTree],
    window: int = 1000,
    *,
    burn_in: int = 0,
) -> outcome.Regret:
    """Every window's loss, less that of the comparator. The lower and upper bounds are equal.

    A model's loss is evaluated in float64, and a loss function in the precision that `run` uses.

    Args:
        losses: A learner's loss on each sample: `(n,)`, or `(runs, n)`.
        model: A model, or a function `loss(params, features, label)`.
        data: `(features, labels)`, or an iterable of such chunks.
        comparator: Fixed weights, or a function from the sample's index to that moment's weights.
            The index is traced, so index a JAX array with it: `lambda t: path[t]`.
        window: The number of samples in a window.
        burn_in: Windows that start earlier are not candidates for the worst.

    >>> model, data = rr.Linear("squared", 1), (np.ones((3, 1)), np.array([0.0, 1.0, 2.0]))
    >>> truth = lambda t: jnp.full((1, 1), 1.0 * t)
    >>> rr.comparator_regret([1.0, 2.0, 3.0], model, data, truth, window=2).upper.tolist()
    [3.0, 5.0]
    """
    errors.check_count("window", window)
    errors.check_count("burn_in", burn_in, least=0)
    losses, model = tracker.checked_losses(losses), models.as_model(model)
    leaders.check_candidates(losses.shape[-1], window, burn_in)
    parts, seen = [], 0
    for own, chunk in tracker.paired(losses, data):
        parts.append(own - sample_losses(model, comparator, chunk, seen))
        seen += own.shape[-1]
    loss, regret = (windows.window_sums(x.T, window).T for x in (losses, np.hstack(parts)))
    rows = outcome.Windows(0, *np.atleast_2d(loss, regret, regret))
    ahead = leaders.Leaders.empty(len(rows.loss)).joined(rows, np.zeros(loss.shape[-1]), burn_in)
    worst = ahead.worst(rtol=0, single=losses.ndim == 1)
    return outcome.Regret(0, loss, regret, regret, worst, domain=None, solves=0, message=None)


def sample_losses(
    model: models.Model, comparator: PyTree, chunk: chunks.Chunk, first: int = 0
) -> np.ndarray:
    """The comparator's loss on each sample of a chunk that begins at sample `first`."""
    features, labels = model.checked(chunk)
    if callable(comparator):
        comparator = jax.tree_util.Partial(comparator)
    length = int(np.clip(_BLOCK_NUMBERS // np.prod(features.shape[1:]), 1, 1024))
    parts = [np.zeros(0)]
    for begin in range(0, len(labels), length):
        rows = slice(begin, begin + length)
        block = (chunks.padded(x, length) for x in (chunks.dense(features[rows]), labels[rows]))
        with jax.enable_x64(jax.enable_x64.value or not isinstance(model, models.UserLoss)):
            values = _block_losses(model, comparator, first + begin + np.arange(length), *block)
        parts.append(np.asarray(values)[: len(labels[rows])])
    return np.concatenate(parts)


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, None, 0, 0, 0))
def _block_losses(
    model: models.Model, comparator: PyTree, index: jax.Array, features: jax.Array, label: jax.Array
) -> jax.Array:
    params = comparator(index) if callable(comparator) else comparator
    if not isinstance(model, models.UserLoss):
        params = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float64), params)
    return model(params, features, label)
