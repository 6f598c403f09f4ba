"""The engine that takes one step for each batch of samples."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret._core import chunks, loops, pytrees
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan import step
from rolling_regret.scan.engines import dense


class Schedule(NamedTuple):
    """Which rows each step takes, and what it does with them. A step has a batch's worth of slots.

    Attributes:
        rows: The index of the row in each slot, `(steps * size,)`.
        actions: `LEARN` or `SCORE` for each step, `(steps,)`.
        is_reported: Whether a slot's outputs are its row's. One slot is for each row, in order.
    """

    rows: np.ndarray
    actions: np.ndarray
    is_reported: np.ndarray


@dataclasses.dataclass(frozen=True)
class Batched(dense.Dense):
    """Takes a step on the mean loss of every `size` samples that are learnt.

    A chunk must begin with a batch. The samples after its last whole batch are only scored.
    """

    size: int

    def schedule(self, learn: np.ndarray) -> Schedule:
        """Assigns rows to steps, given which of them are to be learnt."""
        if learn.all():
            return _schedule_in_order(len(learn), self.size)
        return schedule_scoring_first(learn, self.size)

    def blocks(
        self, chunk: chunks.Chunk, learn: np.ndarray, position: int
    ) -> Iterator[tuple[dense.Block, dense.Index]]:
        schedule = self.schedule(learn)
        # If each row has just one slot, a slice finds a block's rows without a copy.
        is_one_to_one = len(schedule.rows) == len(learn)

        num_steps = max(dense.block_length(chunk) // self.size, 1)
        num_slots = num_steps * self.size
        whole = dense.to_block(chunk, learn, position)
        for first_step in range(0, len(schedule.actions), num_steps):
            slots = slice(first_step * self.size, first_step * self.size + num_slots)
            rows = pytrees.take(whole, slots if is_one_to_one else schedule.rows[slots])
            block = jax.tree.map(lambda leaf: chunks.pad_rows(leaf, num_slots), rows)
            actions = schedule.actions[first_step : first_step + num_steps]
            block = block._replace(action=chunks.pad_rows(actions, num_steps))
            yield block, np.flatnonzero(schedule.is_reported[slots])

    def scan(
        self,
        recipe: optimizers.Recipe,
        model: models.Model,
        carry: PyTree,
        block: dense.Block,
        loop: dense.Loop,
    ) -> tuple[PyTree, step.Outputs]:
        optimizer = recipe.build()
        batches = pytrees.split_into_groups(dense.draw_samples(model, carry.key, block), self.size)
        start = step.TrainState(carry.params, carry.opt_state)
        end, outputs = scan_batches(optimizer, model, start, block.action, batches, loop)
        return carry._replace(params=end.params, opt_state=end.opt_state), outputs


def scan_batches(
    optimizer: optax.GradientTransformationExtraArgs,
    model: models.Model,
    train_state: step.TrainState,
    actions: dense.Array,
    batches: models.Sample,
    loop: dense.Loop,
) -> tuple[step.TrainState, step.Outputs]:
    """Scores each batch, and learns those whose action is `LEARN`. There is an output per slot."""

    def zero_evaluation(params: PyTree, batch: models.Sample) -> models.Evaluation:
        return jax.tree.map(jnp.zeros_like, model.evaluate_batch(params, batch))

    def take_step(
        train_state: step.TrainState, row: tuple[jax.Array, models.Sample]
    ) -> tuple[step.TrainState, step.Outputs]:
        # One computation scores whole and unfinished batches, so both are rounded alike. The two
        # branches are not nested, as XLA would then copy the state at each step.
        action, batch = row
        if loop.branches:
            evaluation = jax.lax.cond(
                action == dense.PAD,
                zero_evaluation,
                model.evaluate_batch,
                train_state.params,
                batch,
            )
        else:
            evaluation = model.evaluate_batch(train_state.params, batch)
        train_state = loops.choose(
            action == dense.LEARN,
            lambda before: step.learn_batch(optimizer, model, before, batch, evaluation),
            lambda before: before,
            train_state,
        )
        return train_state, step.to_outputs(evaluation)

    train_state, outputs = loop.scan(take_step, train_state, (actions, batches))
    return train_state, pytrees.merge_groups(outputs)


def _schedule_in_order(count: int, size: int) -> Schedule:
    """Schedules rows that are all to be learnt. An unfinished last batch is only scored."""
    num_whole, num_left_over = divmod(count, size)
    actions = np.full(math.ceil(count / size), dense.SCORE, np.int32)
    actions[:num_whole] = dense.LEARN
    slots = np.arange(len(actions) * size)
    rows = slots.copy()
    if num_left_over:
        # An unfinished batch is filled with its own rows, which are valid for any model.
        rows[-size:] = num_whole * size + np.arange(size) % num_left_over
    return Schedule(rows, actions, is_reported=slots < count)


def schedule_scoring_first(learn: np.ndarray, size: int) -> Schedule:
    """Schedules rows of which only some are learnt, as when labels come late.

    The weights change only when a batch of learnt rows is full, which cuts the rows into phases
    that meet the same weights. A phase takes as many steps as it needs to score all its rows, a
    batch's worth at a time, and then one step to learn its batch. With a size of 2, and rows
    a, B, c, D, e of which B and D are learnt, the steps are: score aB, score cD, learn BD, score e.
    Unused slots hold row 0, and are not reported.
    """
    learnt_before = np.cumsum(learn) - learn
    phase = learnt_before // size

    # For each phase:
    num_rows = np.bincount(phase)
    first_row = np.cumsum(num_rows) - num_rows
    num_scoring_steps = -(-num_rows // size)
    learning_step = np.cumsum(num_scoring_steps + 1) - 1
    first_step = learning_step - num_scoring_steps

    # For each row:
    indices = np.arange(len(learn))
    scoring_slot = first_step[phase] * size + indices - first_row[phase]
    learning_slot = learning_step[phase] * size + learnt_before % size

    actions = np.full(learning_step[-1] + 1, dense.SCORE, np.int32)
    num_whole_batches = learn.sum() // size
    actions[learning_step[:num_whole_batches]] = dense.LEARN
    rows = np.zeros(len(actions) * size, np.int64)
    rows[scoring_slot] = indices
    rows[learning_slot[learn]] = indices[learn]
    is_reported = np.zeros(len(rows), bool)
    is_reported[scoring_slot] = True
    return Schedule(rows, actions, is_reported)
