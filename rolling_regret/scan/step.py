"""One step of online learning: score a sample or a batch, then learn from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.optimizers import base as optimizers
from rolling_regret.optimizers.linear_sample import linear_sample


class TrainState(NamedTuple):
    """The part of a run's state that a step changes."""

    params: PyTree
    opt_state: PyTree


class Outputs(NamedTuple):
    """What is known of each sample, from before it was learnt.

    Attributes:
        losses: Its loss, `(n,)`.
        predictions: Its predicted class or number, `(n,)`. None for a model of one's own.
        aux: The metrics of a `Custom` loss, each with a first axis of n. Otherwise None.
    """

    losses: Any
    predictions: Any
    aux: PyTree = None


def to_outputs(evaluation: models.Evaluation) -> Outputs:
    """Keeps the part of an evaluation that is reported."""
    return Outputs(losses=evaluation.loss, predictions=evaluation.prediction, aux=evaluation.aux)


def score(model: models.Model, params: PyTree, sample: models.Sample) -> Outputs:
    """Scores one sample without learning it. Under jit, the gradient is never computed."""
    return to_outputs(model.evaluate(params, *sample))


def learn(
    optimizer: optax.GradientTransformationExtraArgs,
    model: models.Model,
    train_state: tuple[PyTree, PyTree],
    sample: models.Sample,
) -> tuple[TrainState, Outputs]:
    """Scores one sample, and then takes a step on its loss.

    Returns:
        The weights and the optimizer's state after the step, and the outputs from before it.
    """
    before = TrainState(*train_state)
    evaluation = model.evaluate(before.params, *sample)
    after = _apply_gradient(
        optimizer,
        before,
        evaluation,
        model.objective(sample),
        linear=linear_sample(model, sample),
        sample=sample if model.shows_samples else None,
    )
    return after, to_outputs(evaluation)


def learn_batch(
    optimizer: optax.GradientTransformationExtraArgs,
    model: models.Model,
    train_state: TrainState,
    batch: models.Sample,
    evaluation: models.Evaluation,
) -> TrainState:
    """Takes one step on a batch's mean loss, given the result of `model.evaluate_batch`."""
    return _apply_gradient(optimizer, train_state, evaluation, model.batch_objective(batch))


def _apply_gradient(
    optimizer: optax.GradientTransformationExtraArgs,
    train_state: TrainState,
    evaluation: models.Evaluation,
    objective: Callable[[PyTree], jax.Array],
    linear: optimizers.LinearSample | None = None,
    sample: models.Sample | None = None,
) -> TrainState:
    """Calls the optimizer with the evaluation's gradient, and adds its updates to the weights.

    The weights of a `Stateful` model also hold the model's own state, such as batch statistics.
    The optimizer never sees that, and it is replaced by the one that the evaluation carries.
    """
    is_stateful = bool(evaluation.carried)
    next_model_state, aux = evaluation.carried or (None, None)

    def value_fn(params: PyTree) -> jax.Array:
        if is_stateful:
            params = models.Variables(params, train_state.params.state)
        return objective(params)

    params = models.trainable_part(train_state.params)
    # A `Stateful` model may report another loss than the one that it learns from.
    value = value_fn(params) if is_stateful else evaluation.loss.mean()
    extras = optimizers.make_extras(
        value, evaluation.gradient, value_fn, linear=linear, aux=aux, sample=sample
    )
    updates, opt_state = optimizers.call_update(
        optimizer, evaluation.gradient, train_state.opt_state, params, extras
    )
    params = optax.apply_updates(params, updates)
    if is_stateful:
        params = models.Variables(params, next_model_state)
    return TrainState(params, opt_state)


def draw_noise(model: models.Model, key: jax.Array, low: jax.Array, high: jax.Array) -> PyTree:
    """Draws the model's noise for some positions in the stream.

    A sample's noise depends only on the key and its position, so it does not matter where chunks
    end.

    Args:
        model: The model, which says what is drawn.
        key: The data of the run's random key.
        low: The low 32 bits of each position, `(n,)`.
        high: The high 32 bits of each position, `(n,)`.
    """

    def draw_one(low: jax.Array, high: jax.Array) -> PyTree:
        high_key = jax.random.fold_in(jax.random.wrap_key_data(key), high)
        return model.draw(jax.random.fold_in(high_key, low))

    return jax.vmap(draw_one)(low, high)
