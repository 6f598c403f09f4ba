"""What every mixture of experts shares: exponential weights, and the mean that they play."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from rolling_regret._core import errors, numerics
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base

_CAUTION = 3  # The temperature, in units of gap / ln(experts * window). The proof uses this value.


def posterior(prior: jax.Array, losses: jax.Array, temperature: Any) -> tuple[jax.Array, jax.Array]:
    """Shares in proportion to `prior * exp(-losses / temperature)`, and the mix loss.

    At a temperature of 0 only the leaders count. A loss that is not finite gets no share.
    """
    losses = jnp.where(jnp.isfinite(losses) & (prior > 0), losses, jnp.inf).astype(prior.dtype)
    least = losses.min()
    behind = jnp.where(jnp.isfinite(losses), losses - least, 0) / numerics.above_zero(
        jnp.asarray(temperature, prior.dtype)
    )
    counts = jnp.where(temperature > 0, jnp.isfinite(losses), losses == least)
    evidence = jnp.where(counts, prior * jnp.exp(-behind), 0)
    shares = jnp.where(jnp.isfinite(least), evidence / evidence.sum(), prior)
    return shares.astype(prior.dtype), least - temperature * jnp.log(evidence.sum())


def shared(shares: jax.Array, window: Any) -> jax.Array:
    """Herbster and Warmuth's fixed share: one part in `window` is dealt out evenly."""
    sharing = 1 / jnp.maximum(window, 2)
    return (1 - sharing) * shares + sharing / len(shares)


def self_tuned(
    shares: jax.Array,
    gap: jax.Array,
    losses: jax.Array,
    played: jax.Array,
    window: Any,
    heat: float = 1,
) -> tuple[jax.Array, jax.Array]:
    """The shares and the gap after a sample, at a temperature that follows the gap."""
    window = jnp.maximum(window, 2)
    temperature = _CAUTION * heat * gap / jnp.log(len(losses) * window)
    after, mix_loss = posterior(shared(shares, window), losses, temperature)
    excess = jnp.maximum(played - mix_loss, 0).astype(after.dtype)
    more = (1 - 1 / window) * gap + jnp.where(jnp.isfinite(excess), excess, 0)
    return after.astype(shares.dtype), more.astype(gap.dtype)


def refuse_masks(name: str, params: PyTree) -> None:
    """Each expert differentiates `value_fn` itself, so it needs all the weights."""
    nodes = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
    if any(isinstance(node, optax.MaskedNode) for node in nodes):
        raise errors.InputError(f"{name} needs all of value_fn's weights: mask none.")


def required_value_fn(
    name: str, gradient: PyTree, params: PyTree | None, value_fn: Callable[..., jax.Array] | None
) -> tuple[PyTree, Callable[..., jax.Array]]:
    """The weights and the sample's loss, without which no mixture can update."""
    params = base.require_params(params, name)
    base.check_gradient(gradient, params)
    if value_fn is None:
        raise errors.InputError(f"{name} needs update(..., value_fn=this_samples_loss).")
    return params, value_fn


def repeated(tree: PyTree, count: int) -> PyTree:
    """So many copies, along a new leading axis."""
    return jax.tree.map(lambda leaf: jnp.stack([leaf] * count), tree)


def weighted_mean(shares: jax.Array, teams: Sequence[PyTree]) -> PyTree:
    """The weighted mean of all the teams' experts. One without a share may hold anything."""

    def mixed(*stacks: jax.Array) -> jax.Array:
        # A sum of slices becomes one pass over memory, which a reduction across experts does not.
        experts = (expert for stack in stacks for expert in stack)
        first, *rest = (
            jnp.where(share > 0, share.astype(x.dtype) * x, 0)
            for share, x in zip(shares, experts, strict=True)
        )
        return sum(rest, first)

    return jax.tree.map(mixed, *teams)
