"""One step of online learning: score a sample, then learn from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.models import linear
from rolling_regret.optimizers import base as optimizers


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


def score(model: models.Model, params: PyTree, sample: models.Sample) -> Outputs:
    """The sample's outputs. Under jit, the gradient is never computed."""
    return outputs_of(model.evaluate(params, *sample))


def learn(
    optimizer: optax.GradientTransformationExtraArgs,
    model: models.Model,
    learner: tuple[PyTree, PyTree],
    sample: models.Sample,
) -> tuple[tuple[PyTree, PyTree], Outputs]:
    """`(params, opt_state)` after the sample, and the sample's outputs from before."""
    found, whole = model.evaluate(learner[0], *sample), sample if model.shows_samples else None
    extras = {"linear": linear_sample(model, sample), "sample": whole}
    return _updated(optimizer, learner, found, model.objective(sample), **extras), outputs_of(found)


def apply_batch(
    optimizer: optax.GradientTransformationExtraArgs,
    model: models.Model,
    learner: tuple[PyTree, PyTree],
    batch: models.Sample,
    found: models.Evaluation,
) -> tuple[PyTree, PyTree]:
    """`(params, opt_state)` after one step on the mean loss, given `model.evaluate_batch`."""
    return _updated(optimizer, learner, found, model.batch_objective(batch))


def _updated(
    optimizer: optax.GradientTransformationExtraArgs,
    learner: tuple[PyTree, PyTree],
    found: models.Evaluation,
    objective: Callable[..., jax.Array],
    **more: Any,
) -> tuple[PyTree, PyTree]:
    (weights, opt_state), (state, aux) = learner, found.carried or (None, None)

    def whole(params: PyTree, state: PyTree) -> PyTree:
        return models.Variables(params, state) if found.carried else params

    def of_params(params: PyTree) -> jax.Array:
        return objective(whole(params, weights.state if found.carried else None))

    params = models.trained(weights)
    extras = optimizers.extras_of(found.loss.mean(), found.gradient, of_params, aux=aux, **more)
    updates, opt_state = optimizers.call_update(
        optimizer, found.gradient, opt_state, params, extras
    )
    return whole(optax.apply_updates(params, updates), state), opt_state


def linear_sample(model: models.Model, sample: models.Sample) -> optimizers.LinearSample | None:
    """What an optimizer may ask of a linear model. Under jit, what it does not ask is free."""
    if not isinstance(model, linear.Linear):
        return None
    loss, growth = model.score_loss, model.score_loss.slope_growth
    return optimizers.LinearSample(
        sample.features,
        model.l2,
        lambda scores: model.evaluate_scores(scores, sample.label, sample.weight)[:3:2],
        lambda scores: models.times(sample.weight, loss.curvature(scores, sample.label)),
        lambda params: model.evaluate(params, *sample)[:3:2],
        loss.nonnegative,
        growth is not None and growth[1] == 0,
    )


def draws(model: models.Model, key: jax.Array, low: jax.Array, high: jax.Array) -> PyTree:
    """The model's noise at these positions in the stream, given as their two 32-bit halves.

    A sample's noise depends on nothing else, so it does not matter where chunks end.
    """

    def draw(low: jax.Array, high: jax.Array) -> PyTree:
        era = jax.random.fold_in(jax.random.wrap_key_data(key), high)
        return model.draw(jax.random.fold_in(era, low))

    return jax.vmap(draw)(low, high)


def outputs_of(found: models.Evaluation) -> Outputs:
    return Outputs(found.loss, found.prediction, found.aux)
