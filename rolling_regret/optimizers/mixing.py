"""What all mixtures of experts have in common: exponential weights, and the mean that they play.

The experts' shares of a mixture are called `mixture_weights`, to tell them from a model's weights.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax

from rolling_regret._core import errors, numerics
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base

# The temperature, in units of gap / ln(experts * window). The proof uses this value.
_TEMPERATURE_PER_GAP = 3


def reweight(
    prior: jax.Array, losses: jax.Array, temperature: base.Scalar
) -> tuple[jax.Array, jax.Array]:
    """Takes one step of exponential weights.

    At a temperature of 0 only the leaders count. An expert whose loss is not finite gets no weight.

    Returns:
        Mixture weights in proportion to `prior * exp(-losses / temperature)`, and the mix loss,
        which is `-temperature` times the logarithm of those terms' sum.
    """
    import chex  # It defines flags, which importing this package must not.

    chex.assert_equal_shape([prior, losses])
    losses = jnp.where(jnp.isfinite(losses) & (prior > 0), losses, jnp.inf).astype(prior.dtype)
    min_loss = losses.min()
    excess = jnp.where(jnp.isfinite(losses), losses - min_loss, 0)
    exponents = excess / numerics.above_zero(jnp.asarray(temperature, prior.dtype))
    is_eligible = jnp.where(temperature > 0, jnp.isfinite(losses), losses == min_loss)
    evidence = jnp.where(is_eligible, prior * jnp.exp(-exponents), 0)
    posterior = jnp.where(jnp.isfinite(min_loss), evidence / evidence.sum(), prior)
    return posterior.astype(prior.dtype), min_loss - temperature * jnp.log(evidence.sum())


def share_evenly(mixture_weights: jax.Array, window: base.Scalar) -> jax.Array:
    """Deals out one part in `window` evenly, which is Herbster and Warmuth's fixed share."""
    share = 1 / jnp.maximum(window, 2)
    return (1 - share) * mixture_weights + share / len(mixture_weights)


def reweight_adaptively(
    mixture_weights: jax.Array,
    gap: jax.Array,
    losses: jax.Array,
    mixture_loss: jax.Array,
    window: base.Scalar,
    temperature_factor: float = 1,
) -> tuple[jax.Array, jax.Array]:
    """Takes one step of fixed share, at a temperature that follows the mixability gap.

    Args:
        mixture_weights: The experts' weights in the mixture, before the sample.
        gap: The discounted sum of the mixture's losses beyond its mix losses.
        losses: Each expert's loss on the sample.
        mixture_loss: The loss of what the mixture played.
        window: The number of samples over which performance matters.
        temperature_factor: Multiplies the temperature that the proof uses.

    Returns:
        The mixture weights and the gap after the sample.
    """
    window = jnp.maximum(window, 2)
    temperature = _TEMPERATURE_PER_GAP * temperature_factor * gap / jnp.log(len(losses) * window)
    posterior, mix_loss = reweight(share_evenly(mixture_weights, window), losses, temperature)
    excess = jnp.maximum(mixture_loss - mix_loss, 0).astype(posterior.dtype)
    new_gap = (1 - 1 / window) * gap + jnp.where(jnp.isfinite(excess), excess, 0)
    return posterior.astype(mixture_weights.dtype), new_gap.astype(gap.dtype)


def refuse_masks(name: str, params: PyTree) -> None:
    """Refuses masked weights. Each expert differentiates `value_fn` itself, so needs them all."""
    if base.contains(params, optax.MaskedNode):
        raise errors.InputError(f"{name} needs all of value_fn's weights: mask none.")


def require_params_and_value_fn(
    name: str, gradient: PyTree, params: PyTree | None, value_fn: base.ValueFn | None
) -> tuple[PyTree, base.ValueFn]:
    """Returns the weights and the sample's loss function, without which no mixture can update."""
    params = base.require_params(params, name)
    base.check_gradient(gradient, params)
    if value_fn is None:
        raise errors.InputError(f"{name} needs update(..., value_fn=this_samples_loss).")
    return params, value_fn


def replicate(tree: PyTree, count: int) -> PyTree:
    """Stacks `count` copies of the tree along a new leading axis."""
    return jax.tree.map(lambda leaf: jnp.stack([leaf] * count), tree)


def weighted_mean(mixture_weights: jax.Array, groups: Sequence[PyTree]) -> PyTree:
    """Averages the experts of all the groups, each of which stacks some along a leading axis.

    An expert whose mixture weight is 0 may hold anything, even NaN.
    """

    def average_leaf(*stacks: jax.Array) -> jax.Array:
        # A sum of slices becomes one pass over memory, which a reduction across experts does not.
        experts = (expert for stack in stacks for expert in stack)
        first, *rest = (
            jnp.where(weight > 0, weight.astype(expert.dtype) * expert, 0)
            for weight, expert in zip(mixture_weights, experts, strict=True)
        )
        return sum(rest, first)

    return jax.tree.map(average_leaf, *groups)
