"""The scan that takes one step for each batch of samples."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret._core import chunks, pytrees
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan import step
from rolling_regret.scan.engines import dense


@dataclasses.dataclass(frozen=True)
class Batched(dense.Dense):
    """Its chunks begin with a batch. The samples after their last whole one are only scored."""

    size: int

    def blocks(
        self, chunk: chunks.Chunk, learn: np.ndarray, position: int
    ) -> Iterator[tuple[dense.Block, Any]]:
        steps = max(dense.block_length(chunk) // self.size, 1)
        whole = dense.Block(*chunks.parts(chunk), None, dense.positions(learn, position))
        rows, action, reported = _in_order(len(learn), self.size)
        if not learn.all():
            rows, action, reported = _scored_first(learn, self.size)
        for first in range(0, len(action), steps):
            part = slice(first * self.size, (first + steps) * self.size)
            block = jax.tree.map(
                lambda leaf: chunks.padded(leaf, steps * self.size),
                pytrees.take(whole, part if rows is None else rows[part]),
            )
            actions = chunks.padded(action[first : first + steps], steps)
            yield block._replace(action=actions), np.flatnonzero(reported[part])

    def scan(
        self,
        recipe: optimizers.Recipe,
        model: models.Model,
        carry: PyTree,
        block: dense.Block,
        loop: dense.Loop,
    ) -> tuple[PyTree, step.Outputs]:
        optimizer = recipe.build()

        def blank(params: PyTree, batch: models.Sample) -> models.Evaluation:
            return jax.tree.map(jnp.zeros_like, model.evaluate_batch(params, batch))

        def act(learner: PyTree, row: tuple[jax.Array, models.Sample]) -> PyTree:
            # One computation scores whole and unfinished batches, so both are rounded alike. The
            # two branches are not nested, as XLA would then copy the state at each step.
            action, batch = row
            is_padding = loop.branches and action == dense.PAD
            found = jax.lax.cond(is_padding, blank, model.evaluate_batch, learner[0], batch)
            learner = jax.lax.cond(
                action == dense.LEARN,
                lambda learner: step.apply_batch(optimizer, model, learner, batch, found),
                lambda learner: learner,
                learner,
            )
            return learner, step.outputs_of(found)

        noise = step.draws(model, carry.key, block.position[:, 0], block.position[:, 1])
        samples = models.Sample(block.features, block.labels, noise, block.weights)
        rows = block.action, pytrees.grouped(samples, self.size)
        (params, opt_state), outputs = loop.scan(act, (carry.params, carry.opt_state), rows)
        return carry._replace(params=params, opt_state=opt_state), pytrees.ungrouped(outputs)


# The row in each place of each step, or None for their own order; each step's action; and the
# places whose outputs are the rows'.
_Schedule = tuple[np.ndarray | None, np.ndarray, np.ndarray]


def _in_order(count: int, size: int) -> _Schedule:
    action = np.full(math.ceil(count / size), dense.SCORE, np.int32)
    action[: count // size] = dense.LEARN
    if not (rest := count % size):
        return None, action, np.ones(count, bool)
    # A model may take a batch's statistics, so an unfinished one is filled up with its own rows.
    places = np.arange(len(action) * size)
    return (
        np.where(places < count, places, count - rest + (places - count) % rest),
        action,
        places < count,
    )


def _scored_first(learn: np.ndarray, size: int) -> _Schedule:
    """The schedule for rows of which only some are learnt, as when labels come late.

    The weights change only when a batch of learnt rows is full, which cuts the rows into phases
    that meet the same weights. A phase takes as many steps as it needs to score all its rows, a
    batch's worth at a time, and then one step to learn its batch. With a size of 2, and rows
    a, B, c, D, e of which B and D are learnt, the steps are: score aB, score cD, learn BD, score e.
    Unused places hold row 0, and are not reported.
    """
    learnt_before = np.cumsum(learn) - learn
    phase = learnt_before // size
    rows_in_phase = np.bincount(phase)
    scoring_steps = -(-rows_in_phase // size)
    learning_step = np.cumsum(scoring_steps + 1) - 1
    action = np.full(learning_step[-1] + 1, dense.SCORE, np.int32)
    action[learning_step[: learn.sum() // size]] = dense.LEARN

    place_in_phase = np.arange(len(learn)) - (np.cumsum(rows_in_phase) - rows_in_phase)[phase]
    scored_at = (learning_step - scoring_steps)[phase] * size + place_in_phase
    learnt_at = learning_step[phase] * size + learnt_before % size
    rows, reported = np.zeros(len(action) * size, np.int64), np.zeros(len(action) * size, bool)
    rows[scored_at], reported[scored_at] = np.arange(len(learn)), True
    rows[learnt_at[learn]] = np.flatnonzero(learn)
    return rows, action, reported
