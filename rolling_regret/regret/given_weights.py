"""Regret against weights that the user chooses, for any model."""

from collections.abc import Callable

import jax
import numpy as np

from rolling_regret import chunks, errors
from rolling_regret.models import base as models
from rolling_regret.models import custom
from rolling_regret.pytrees import PyTree
from rolling_regret.regret import outcome, tracker, tracking, windows, worst


def comparator_regret(
    losses: np.ndarray,
    model: models.Model | custom.LossFunction,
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
            The index is traced, so index a JAX array with it: `lambda t: path[t]`. A module that
            is a pytree, as Equinox's are, counts as weights.
        window: The number of samples in a window.
        burn_in: Windows that start earlier are not candidates for the worst.

    >>> model, data = rr.Linear("squared", 1), (np.ones((3, 1)), np.array([0.0, 1.0, 2.0]))
    >>> truth = lambda t: jnp.full((1, 1), 1.0 * t)
    >>> rr.comparator_regret([1.0, 2.0, 3.0], model, data, truth, window=2).upper.tolist()
    [3.0, 5.0]
    """
    errors.check_count("window", window)
    errors.check_count("burn_in", burn_in, least=0)
    losses, model = tracking.checked_losses(losses), custom.as_model(model)
    windows.check_candidates(losses.shape[-1], window, burn_in)
    parts, seen = [], 0
    for own, chunk in tracker.paired(losses, data, model):
        parts.append(own - model.losses_of(comparator, chunk, seen))
        seen += own.shape[-1]
    capacity = chunks.next_power_of_two(seen)
    loss, regret = (
        np.array(windows.device_window_sums(x.T, window, capacity).T)
        for x in (losses, np.hstack(parts))
    )
    rows = outcome.Windows(0, *np.atleast_2d(loss, regret, regret))
    found = worst.WorstSoFar.empty(len(rows.loss)).including(rows, np.zeros(1), burn_in)
    verdict = found.verdict(rtol=0, single=losses.ndim == 1)
    return outcome.Regret(0, loss, regret, regret, verdict, domain=None, solves=0, message=None)
