"""Factories around factories. Equal ones are equal, so that their recipes share a compilation."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from rolling_regret import domains
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base


@dataclasses.dataclass(frozen=True)
class Projected:
    """The optimizer is followed by the Euclidean projection."""

    factory: base.Factory

    def __call__(self, domain: domains.Domain | None, *args: Any) -> optax.GradientTransformation:
        if domain is None:
            return self.factory(*args)
        project = optax.stateless(lambda steps, params: base.descend(steps, -1, params, domain))
        return optax.chain(base.with_extras(self.factory(*args)), project)


@dataclasses.dataclass(frozen=True)
class Clipped:
    """Its gradient's norm is limited."""

    factory: base.Factory

    def __call__(self, norm: float, *args: Any) -> optax.GradientTransformation:
        inner = self.factory(*args)
        chain = optax.chain(optax.clip_by_global_norm(norm), base.with_extras(inner))
        if not (isinstance(inner, base.Rule) and (inner_skip := inner.skip)):
            return chain

        def skip(params: PyTree, state: PyTree, idle: jax.Array) -> tuple[PyTree, PyTree]:
            params, skipped = inner_skip(params, state[1], idle)  # Zero is never clipped.
            return params, (state[0], skipped)

        recipe = base.Recipe(self, (norm, *args))
        return base.rule(
            chain.init, chain.update, recipe, skip=skip, separable=False, coast=inner.coast
        )


@dataclasses.dataclass(frozen=True)
class Diminishing:
    """Its step size is divided by the root of the update's number."""

    factory: base.Factory

    def __call__(self, step: float, *args: Any) -> optax.GradientTransformation:
        return self.factory(lambda count: step / jnp.sqrt(count + 1.0), *args)
