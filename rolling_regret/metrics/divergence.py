"""Tells when a learner has run away.

A run is out of bounds while its total loss is not finite, or is over a million times what its
initial weights would have lost on the same samples. The first labels may happen to be tiny, so a
run that comes back within bounds is forgiven. It has diverged if it is out of bounds now, and it
did so at the first sample of that unbroken stretch.
"""

from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from rolling_regret._core import chunks, pytrees, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.data.batch import Batch
from rolling_regret.models import base as models
from rolling_regret.models import custom
from rolling_regret.regret import streaming, tracker

NEVER = -1
_RUNAWAY_FACTOR = 1e6
_EVERY = 61  # A prime, so that it does not fall into step with a periodic stream.


@serialise.stored("totals", "diverged_at")
class DivergenceState(NamedTuple):
    """What is carried from one chunk to the next.

    Attributes:
        totals: `(2, runs)`: each run's total loss, and that of its initial weights.
        diverged_at: `(runs,)`: the sample since which a run is out of bounds, or `NEVER`.
    """

    totals: np.ndarray
    diverged_at: np.ndarray


def diverged_at(
    losses: ArrayLike,
    model: models.Model | custom.LossFunction,
    data: chunks.Data,
    params: PyTree | None = None,
) -> int | list[int | None] | None:
    """Finds the sample at which a run diverged, by the rule that the command uses, if it did.

    From that sample to the last, the run's total loss is not finite, or is over a million times
    the total of its initial weights.

    Args:
        losses: A learner's loss on each sample: `(n,)`, or `(runs, n)` for a list of answers.
        model: A model, or a function `loss(params, features, label)`.
        data: `(features, labels)`, or an iterable of such chunks.
        params: The initial weights. By default, those that the model draws from seed 0.

    >>> model, data = rr.Linear("squared", num_features=1), (np.ones((30, 1)), np.ones(30))
    >>> losses = [rr.run(rr.ogd(step), model, data).losses for step in (0.5, 11.0)]
    >>> rr.evaluation.diverged_at(losses, model, data)
    [None, 4]
    """
    model = custom.as_model(model)
    losses = streaming.check_losses(losses)
    if params is None:
        params = model.init(jax.random.key(0))
    state = init(len(np.atleast_2d(losses)))
    first = 0
    for own, chunk in tracker.pair_with_losses(np.atleast_2d(losses), data, model):
        initial = initial_losses(model, params, Batch.from_chunk(chunk), first)
        state, _ = update(state, own, np.broadcast_to(initial, own.shape), first)
        first += own.shape[1]
    found = [None if sample == NEVER else sample for sample in state.diverged_at.tolist()]
    return found if losses.ndim == 2 else found[0]


def init(runs: int) -> DivergenceState:
    """Returns the state before any sample."""
    return DivergenceState(np.zeros((2, runs)), np.full(runs, NEVER))


def initial_losses(model: models.Model, params: PyTree, batch: Batch, first: int) -> np.ndarray:
    """Computes the `(n,)` losses of the initial weights on the rows from `first`.

    A network would spend a third more time on them, so for one a few rows stand for all.
    """
    if model.comparator():
        return model.losses_of(params, batch.chunk, first)
    losses = np.zeros(pytrees.length(batch))
    few = slice(-first % _EVERY, None, _EVERY)
    losses[few] = _EVERY * model.losses_of(params, batch.take(few).chunk, -(-first // _EVERY))
    return losses


def update(
    state: DivergenceState, losses: np.ndarray, initial_losses: np.ndarray, first: int
) -> tuple[DivergenceState, np.ndarray]:
    """Takes the runs' `(runs, n)` losses from sample `first` on, and their initial weights'.

    Returns:
        The new state, and `(runs, n)` flags that say where a run's total is no longer finite.
    """
    total_before, initial_total_before = state.totals
    total = _running_totals(total_before, losses)
    initial_total = _running_totals(initial_total_before, initial_losses)
    overflowed = ~np.isfinite(total)
    if not losses.shape[1]:
        return state, overflowed
    with np.errstate(over="ignore"):
        runaway = (total > _RUNAWAY_FACTOR * initial_total) & (initial_total > 0)
    within_bounds = ~(runaway | overflowed)

    samples = first + np.arange(losses.shape[1])
    out_before = np.where(state.diverged_at == NEVER, first, state.diverged_at)
    last_within = np.where(within_bounds, samples, NEVER).max(axis=1)
    out_since = np.where(within_bounds.any(axis=1), last_within + 1, out_before)
    totals = np.stack([total[:, -1], initial_total[:, -1]])
    return DivergenceState(totals, np.where(within_bounds[:, -1], NEVER, out_since)), overflowed


def _running_totals(before: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Adds in the stream's order, so that the totals do not depend on where chunks end."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.cumsum(np.column_stack([before, losses]), axis=1)[:, 1:]
