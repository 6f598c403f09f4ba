"""Factories around factories. Equal ones are equal, so that their recipes share a compilation."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import optax

from rolling_regret import domains
from rolling_regret.optimizers import base, protocol


@dataclasses.dataclass(frozen=True)
class Projected:
    """The optimizer is followed by the Euclidean projection."""

    factory: base.Factory

    def __call__(self, domain: domains.Domain | None, *args: Any) -> optax.GradientTransformation:
        if domain is None:
            return self.factory(*args)
        project = optax.stateless(lambda steps, params: base.descend(steps, -1, params, domain))
        return optax.chain(protocol.with_extras(self.factory(*args)), project)


@dataclasses.dataclass(frozen=True)
class Clipped:
    """Its gradient's norm is limited."""

    factory: base.Factory

    def __call__(self, norm: float, *args: Any) -> optax.GradientTransformation:
        return optax.chain(
            optax.clip_by_global_norm(norm), protocol.with_extras(self.factory(*args))
        )


@dataclasses.dataclass(frozen=True)
class Diminishing:
    """Its step size is divided by the root of the update's number."""

    factory: base.Factory

    def __call__(self, step: float, *args: Any) -> optax.GradientTransformation:
        return self.factory(lambda count: step / jnp.sqrt(count + 1.0), *args)
