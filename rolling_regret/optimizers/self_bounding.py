"""Gives Ader, Sword++ and SAOL their bounds from the samples so far, where none is known."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from rolling_regret import domains
from rolling_regret._core import numerics, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base

_MIN_SMOOTHNESS = 1e-6  # Of the gradient bound over the radius. A linear loss has none.


@serialise.stored("inner", "gradient_bound", "smoothness")
class SelfBoundingState(NamedTuple):
    """The learner's own state, and the largest gradient norm and curvature so far."""

    inner: PyTree
    gradient_bound: jax.Array
    smoothness: jax.Array


def self_bounding(
    factory: jax.tree_util.Partial,
    domain: domains.Domain,
    horizon: int,
    given: dict[str, float | None],
) -> optax.GradientTransformationExtraArgs:
    """Runs `factory(domain, horizon, **given)`, with the largest value so far for each None.

    The learner's guarantee assumes fixed bounds, and so does not strictly cover this.

    Args:
        factory: `ader`, `sword` or `saol`.
        domain: The set of weights.
        horizon: The number of samples that it is tuned for.
        given: Its `gradient_bound`, and perhaps its `smoothness`, which only a linear model shows.
    """

    def build(state: SelfBoundingState) -> optax.GradientTransformationExtraArgs:
        gradient_bound = numerics.above_zero(state.gradient_bound)
        smoothness = jnp.maximum(state.smoothness, _MIN_SMOOTHNESS * gradient_bound / domain.radius)
        seen = {"gradient_bound": gradient_bound, "smoothness": smoothness}
        bounds = {name: seen[name] if value is None else value for name, value in given.items()}
        return factory(domain, horizon, **bounds)

    def init(params: PyTree) -> SelfBoundingState:
        state = SelfBoundingState(None, jnp.zeros(()), jnp.zeros(()))
        return state._replace(inner=build(state).init(params))

    def update(
        updates: PyTree, state: SelfBoundingState, params: PyTree | None = None, **extras: PyTree
    ) -> tuple[PyTree, SelfBoundingState]:
        norm = numerics.norm(updates).astype(state.gradient_bound.dtype)
        state = state._replace(gradient_bound=jnp.maximum(state.gradient_bound, norm))
        if "linear" in extras and "smoothness" in given and params is not None:
            curvature = _bound_curvature(extras["linear"], params).astype(norm.dtype)
            state = state._replace(smoothness=jnp.maximum(state.smoothness, curvature))
        steps, inner = build(state).update(updates, state.inner, params, **extras)
        return steps, state._replace(inner=inner)

    recipe = base.Recipe(self_bounding, (factory, domain, horizon, given))
    return base.make_rule(init, update, recipe)


def _bound_curvature(sample: base.LinearSample, weights: jax.Array) -> jax.Array:
    """Bounds the largest eigenvalue of one sample's Hessian at the weights."""
    in_scores = jnp.trace(sample.curvature(numerics.product(weights, sample.features)))
    return in_scores * jnp.sum(sample.features**2) + sample.l2
