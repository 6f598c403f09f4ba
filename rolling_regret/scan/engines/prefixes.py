"""The engine for batches of a model that mixes its samples, as BatchNorm does.

Such a model's losses on a whole batch would depend on later rows, and on where a chunk cuts the
batch. So each sample is scored as the next one of the batch that is being filled: after the samples
that wait there, with the last batch's samples in the remaining slots. A recurrent network does not
see those, and BatchNorm gets a whole batch of statistics. A run's state holds all these samples, so
the rule is the same in any chunks, and with late labels.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret._core import chunks, loops, pytrees
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan import step
from rolling_regret.scan.engines import batched, dense


@dataclasses.dataclass(frozen=True)
class Prefixes(batched.Batched):
    """Takes a step for each sample, which scores it, and learns the batch if it completes one."""

    def schedule(self, learn: np.ndarray) -> batched.Schedule:
        return schedule_prefixes(learn, self.size)

    def scan(
        self,
        recipe: optimizers.Recipe,
        model: models.Model,
        carry: PyTree,
        block: dense.Block,
        loop: dense.Loop,
    ) -> tuple[PyTree, step.Outputs]:
        samples = dense.draw_samples(model, carry.key, block)
        rows = np.arange(pytrees.length(samples))
        start = step.TrainState(carry.params, carry.opt_state)
        end, outputs = _scan(recipe.build(), model, start, samples, rows, block.action)
        return carry._replace(params=end.params, opt_state=end.opt_state), outputs


def schedule_prefixes(learn: np.ndarray, size: int) -> batched.Schedule:
    """Schedules a step for each row. The first `size` rows are the last batch, and get no score.

    With a size of 3, a last batch XYZ, and rows A, b, C, D of which the capitals are learnt, the
    steps are: score AYZ, score AbZ, score ACZ, and score and learn ACD.
    """
    learnt_rows = np.concatenate([np.arange(size) % len(learn), np.flatnonzero(learn)])
    learnt_before = (np.cumsum(learn) - learn)[:, None]
    num_waiting = learnt_before % size
    slots = np.arange(size)[None]
    in_last_batch = learnt_before - num_waiting + slots
    rows = learnt_rows[in_last_batch + size * (slots < num_waiting)]
    rows = np.where(slots == num_waiting, np.arange(len(learn))[:, None], rows)
    actions = dense.to_actions(learn & (num_waiting[:, 0] == size - 1))
    actions[:size] = dense.PAD
    return batched.Schedule(rows.ravel(), actions, is_reported=(slots == num_waiting).ravel())


def scan_samples(
    optimizer: optax.GradientTransformationExtraArgs,
    model: models.Model,
    train_state: step.TrainState,
    samples: models.Sample,
    learn: np.ndarray,
    recent: chunks.Chunk,
) -> tuple[step.TrainState, step.Outputs]:
    """Scores each sample, and learns whole batches, as long as `recent`, of those flagged."""
    size = pytrees.length(recent)
    features, labels, weights = recent
    unused_noise = pytrees.take(samples.noise, np.zeros(size, int))
    last_batch = models.Sample(features, labels, unused_noise, weights)
    samples = jax.tree.map(lambda *parts: jnp.concatenate(parts), last_batch, samples)
    rows, actions, is_reported = schedule_prefixes(np.append(np.zeros(size, bool), learn), size)
    train_state, outputs = _scan(optimizer, model, train_state, samples, rows, actions)
    return train_state, pytrees.take(outputs, np.flatnonzero(is_reported)[size:])


def _scan(
    optimizer: optax.GradientTransformationExtraArgs,
    model: models.Model,
    train_state: step.TrainState,
    samples: models.Sample,
    rows: np.ndarray,
    actions: dense.Array,
) -> tuple[step.TrainState, step.Outputs]:
    """Takes a step for each action, on its share of the `rows`. There is an output per slot."""

    def score(params: PyTree, batch: models.Sample) -> step.Outputs:
        return step.to_outputs(model.evaluate_batch(params, batch))

    def zero_outputs(params: PyTree, batch: models.Sample) -> step.Outputs:
        return jax.tree.map(jnp.zeros_like, score(params, batch))

    def learn(before: step.TrainState, batch: models.Sample) -> step.TrainState:
        evaluation = model.evaluate_batch(before.params, batch)
        return step.learn_batch(optimizer, model, before, batch, evaluation)

    def take_step(
        before: step.TrainState, task: tuple[dense.Array, dense.Array]
    ) -> tuple[step.TrainState, step.Outputs]:
        action, indices = task
        batch = jax.tree.map(lambda leaf: leaf[indices], samples)
        outputs = loops.choose(action == dense.PAD, zero_outputs, score, before.params, batch)
        after = loops.choose(action == dense.LEARN, learn, lambda same, _: same, before, batch)
        return after, outputs

    samples = jax.tree.map(jnp.asarray, samples)
    # The loop is not made one kernel, as XLA can crash in compiling it so.
    train_state, outputs = jax.lax.scan(
        take_step, train_state, (actions, rows.reshape(len(actions), -1))
    )
    return train_state, pytrees.merge_groups(outputs)
