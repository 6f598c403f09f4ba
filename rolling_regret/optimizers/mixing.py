"""What the mixtures share: experts' weights along a leading axis, and their mean."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax

from rolling_regret import errors
from rolling_regret.optimizers import base
from rolling_regret.pytrees import PyTree


def refuse_masks(name: str, params: PyTree) -> None:
    """Each expert differentiates `value_fn` itself, so it needs all the weights."""
    nodes = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
    if any(isinstance(node, optax.MaskedNode) for node in nodes):
        raise errors.InputError(f"{name} needs all of value_fn's weights: mask none.")


def required(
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


def mean(shares: jax.Array, teams: Sequence[PyTree]) -> PyTree:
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
