"""OGD and ConvgAdam with step sizes in the data's own units: `auto`'s first-order experts."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from rolling_regret import domains
from rolling_regret._core import numerics, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base, convg_adam, ogd

_MEMORY = 10_000  # In samples, of the averages that set the unit.
# Where nothing else stops an overshoot, no relative step is above this times the samples so far. A
# mixture would otherwise pay for its boldest experts before it has had time to judge them.
_WARMUP_RATE = 0.25


class InnerRule(enum.IntEnum):
    """The rule whose step size is set."""

    OGD = 0
    CONVG_ADAM = 1


@serialise.stored("count", "scales", "inner")
class ScaleFreeState(NamedTuple):
    """State of `scale_free`.

    Attributes:
        count: Updates so far.
        scales: Slow averages of the loss and of the gradient's size. Their ratio is the unit of
            the step size.
        inner: The state of OGD or ConvgAdam.
    """

    count: jax.Array  # type: ignore[assignment]
    scales: jax.Array
    inner: PyTree


def scale_free(
    inner_rule: base.Static,
    relative_step: base.Scalar,
    domain: domains.Domain | None,
    fixed_step: base.Scalar = 0.0,
) -> base.Rule:
    """Runs a rule with a step that changes a typical loss by about `relative_step` times itself.

    The loss is taken at zero weights, so that the unit depends on the data and not on the learner.
    A loss that can be negative has no such size: there a step is `relative_step` tenths of the
    domain's radius.

    Args:
        inner_rule: Holds an `InnerRule`.
        relative_step: The step size, in the units above.
        domain: A set to keep the weights in.
        fixed_step: If above 0, an ordinary step size that takes the place of all that.
    """
    is_ogd = inner_rule.value == InnerRule.OGD

    def make_inner(step_size: base.Scalar) -> optax.GradientTransformationExtraArgs:
        if is_ogd:
            return ogd.ogd(step_size, domain)
        # Without momentum, a weight rests while its feature does, however the step size moves.
        return convg_adam.convg_adam(step_size, b1=0.0, domain=domain)

    def init(params: PyTree) -> ScaleFreeState:
        return ScaleFreeState(
            count=base.new_counter(), scales=jnp.zeros(2), inner=make_inner(0.0).init(params)
        )

    def measure_scales(
        gradient: PyTree, value_fn: base.ValueFn, linear: base.LinearSample | None
    ) -> tuple[base.Scalar, base.Scalar]:
        """Returns what a step should change, and how much a step of size 1 would change it."""
        if linear and not linear.nonnegative:
            radius = domain.radius if domain else 1
            if is_ogd:
                return radius / 10, numerics.norm(gradient)
            return radius / 10, 1.0
        loss_and_gradient = linear.loss_and_gradient if linear else jax.value_and_grad(value_fn)
        loss, gradient_at_zero = loss_and_gradient(optax.tree.zeros_like(gradient))
        if is_ogd:
            return jnp.abs(loss), optax.tree.norm(gradient_at_zero, squared=True)
        return jnp.abs(loss), optax.tree.norm(gradient_at_zero, ord=1)

    def choose_step_size(
        scales: jax.Array, count: jax.Array, linear: base.LinearSample | None
    ) -> jax.Array:
        allowed = relative_step
        if linear and linear.bounded_slope:
            allowed = jnp.minimum(relative_step, _WARMUP_RATE * count)
        loss_scale = scales[0]
        gradient_scale = scales[1]
        step_size = allowed * loss_scale / numerics.above_zero(gradient_scale)
        if is_ogd and linear:
            # Beyond 1 / l2, the penalty alone would carry the weights past zero.
            step_size = step_size / jnp.maximum(step_size * linear.l2, 1)
        return jnp.where(fixed_step > 0, fixed_step, step_size)

    def update(
        updates: PyTree,
        state: ScaleFreeState,
        params: PyTree | None = None,
        *,
        value: jax.Array,
        value_fn: base.ValueFn,
        linear: base.LinearSample | None = None,
        **extra_args: object,
    ) -> tuple[PyTree, ScaleFreeState]:
        del extra_args
        count = base.increment(state.count)
        observed = jnp.array(measure_scales(updates, value_fn, linear), state.scales.dtype)
        span = jnp.minimum(count, _MEMORY).astype(observed.dtype)
        scales = state.scales + (observed - state.scales) / span

        inner = make_inner(choose_step_size(scales, count, linear))
        steps, inner_state = inner.update(updates, state.inner, params)
        if linear is None or (linear.nonnegative and not linear.bounded_slope):
            # On a parabola, a longer step would overshoot its bottom, and then run away.
            predicted_fall = numerics.above_zero(-optax.tree.vdot(updates, steps))
            fraction = jnp.minimum(2 * jnp.abs(value) / predicted_fall, 1)
            steps = optax.tree.scale(jnp.where(fixed_step > 0, 1, fraction), steps)
        return steps, ScaleFreeState(count, scales, inner_state)

    def skip(
        params: PyTree, state: ScaleFreeState, pending: jax.Array
    ) -> tuple[PyTree, ScaleFreeState]:
        inner = make_inner(0.0)
        assert isinstance(inner, base.Rule) and inner.skip is not None
        _, inner_state = inner.skip(params, state.inner, pending)
        return params, state._replace(inner=inner_state)

    recipe = base.Recipe(scale_free, (inner_rule, relative_step, domain, fixed_step))
    if domain is not None:
        return base.make_rule(init, update, recipe, separable=False)
    return base.make_rule(init, update, recipe, skip=skip, separable=False)
