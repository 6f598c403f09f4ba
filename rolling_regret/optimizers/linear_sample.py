"""Describes a linear model's sample to the optimizers that use more than its gradient."""

import jax

from rolling_regret.models import base as models
from rolling_regret.models import linear
from rolling_regret.optimizers import base


def linear_sample(model: models.Model, sample: models.Sample) -> base.LinearSample | None:
    """Returns what an optimizer may ask about the sample, or None if the model is not linear.

    Under jit, what the optimizer does not ask for costs nothing.
    """
    if not isinstance(model, linear.Linear):
        return None
    loss = model.score_loss

    def loss_and_slope(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
        result = model.evaluate_scores(scores, sample.label, sample.weight)
        return result.loss, result.gradient

    def curvature(scores: jax.Array) -> jax.Array:
        return models.weigh_by(sample.weight, loss.curvature(scores, sample.label))

    def loss_and_gradient(params: jax.Array) -> tuple[jax.Array, jax.Array]:
        result = model.evaluate(params, sample.features, sample.label, sample.noise, sample.weight)
        return result.loss, result.gradient

    bounded_slope = False
    if loss.slope_growth is not None:
        _, growth_per_score, _ = loss.slope_growth
        bounded_slope = growth_per_score == 0

    return base.LinearSample(
        features=sample.features,
        l2=model.l2,
        loss_and_slope=loss_and_slope,
        curvature=curvature,
        loss_and_gradient=loss_and_gradient,
        nonnegative=loss.nonnegative,
        bounded_slope=bounded_slope,
    )
