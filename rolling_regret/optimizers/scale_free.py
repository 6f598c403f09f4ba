"""OGD and ConvgAdam with a step size in the data's own units."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from rolling_regret import domains, numerics
from rolling_regret.optimizers import base, convg_adam, ogd, protocol
from rolling_regret.pytrees import PyTree

_MEMORY = 10_000  # In samples.
# Where nothing else stops an overshoot, no rung is above this times the samples so far. A mixture
# would otherwise pay for its wildest experts before it has had time to judge them.
_RISE = 0.25


class ScaleFreeState(NamedTuple):
    """`scales` are slow averages whose ratio is the unit of the step size."""

    count: jax.Array  # type: ignore[assignment]
    scales: jax.Array
    inner: PyTree


def scale_free(name: base.Static, rung: Any, domain: domains.Domain | None) -> base.Rule:
    """The named rule, with a step that changes a typical loss by about `rung` times that loss.

    The loss is taken at zero weights, so that the unit depends on the data and not on the learner.
    A loss that can be negative has no such size: there a step is `rung` tenths of the radius.
    """
    plain = name.value == "ogd"

    def rule(step: Any) -> Any:
        # Without momentum, a weight rests while its feature does, however the step size moves.
        return ogd.ogd(step, domain) if plain else convg_adam.convg_adam(step, 0.0, domain=domain)

    def init(params: PyTree) -> ScaleFreeState:
        return ScaleFreeState(base.new_counter(), jnp.zeros(2), rule(0.0).init(params))

    def measures(gradient: PyTree, value_fn: Any, linear: protocol.LinearSample | None) -> Any:
        if linear and not linear.nonnegative:
            size = numerics.norm(gradient) if plain else 1.0
            return (domain.radius if domain else 1) / 10, size
        at = linear.loss_and_gradient if linear else jax.value_and_grad(value_fn)
        loss, gradient = at(optax.tree.zeros_like(gradient))
        return jnp.abs(loss), optax.tree.norm(
            gradient, **({"squared": True} if plain else {"ord": 1})
        )

    def update(
        updates: PyTree,
        state: ScaleFreeState,
        params: PyTree | None = None,
        *,
        value: jax.Array,
        value_fn: Callable[[PyTree], jax.Array],
        linear: protocol.LinearSample | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree, ScaleFreeState]:
        del extra_args
        count = jnp.asarray(optax.safe_increment(state.count))
        seen = jnp.array(measures(updates, value_fn, linear), state.scales.dtype)
        scales = state.scales + (seen - state.scales) / jnp.minimum(count, _MEMORY).astype(
            seen.dtype
        )
        reached = jnp.minimum(rung, _RISE * count) if linear and linear.bounded_slope else rung
        step = reached * scales[0] / numerics.above_zero(scales[1])
        if plain and linear:
            step = step / jnp.maximum(step * linear.l2, 1)
        steps, inner = rule(step).update(updates, state.inner, params)
        if not linear or (linear.nonnegative and not linear.bounded_slope):
            # On a parabola, a longer step would overshoot its bottom, and then run away.
            descent = numerics.above_zero(-optax.tree.vdot(updates, steps))
            steps = optax.tree.scale(jnp.minimum(2 * jnp.abs(value) / descent, 1), steps)
        return steps, ScaleFreeState(count, scales, inner)

    def skip(params: PyTree, state: ScaleFreeState, idle: jax.Array) -> tuple[PyTree, PyTree]:
        return params, state._replace(inner=rule(0.0).skip(params, state.inner, idle)[1])

    recipe = base.Recipe(scale_free, (name, rung, domain))
    return base.rule(init, update, recipe, skip=None if domain else skip, separable=False)
