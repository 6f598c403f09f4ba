"""Wrappers that add a projection, clipping or a falling step size to an optimizer's factory.

They are dataclasses rather than closures, so that equal wrappers compare equal and their recipes
share a compilation.
"""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from rolling_regret import domains
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base


@dataclasses.dataclass(frozen=True)
class Projected:
    """A factory whose optimizer's steps are followed by the Euclidean projection on a domain."""

    factory: base.Factory

    def __call__(
        self, domain: domains.Domain | None, *args: object
    ) -> optax.GradientTransformation:
        optimizer = self.factory(*args)
        if domain is None:
            return optimizer

        inner = base.with_extras(optimizer)

        def update(
            updates: PyTree, state: PyTree, params: PyTree | None = None, **extras: object
        ) -> tuple[PyTree, PyTree]:
            # A chain would pass on every extra argument, also those that the optimizer refuses.
            return base.call_update(inner, updates, state, params, extras)

        def project(steps: PyTree, params: PyTree) -> PyTree:
            return base.descend(steps, -1, params, domain)  # The steps already point downhill.

        selective = optax.GradientTransformationExtraArgs(inner.init, update)
        return optax.chain(selective, optax.stateless(project))


@dataclasses.dataclass(frozen=True)
class Clipped:
    """A factory whose optimizer sees gradients of at most a given norm."""

    factory: base.Factory

    def __call__(self, norm: float, *args: object) -> optax.GradientTransformation:
        inner = self.factory(*args)
        chain = optax.chain(optax.clip_by_global_norm(norm), base.with_extras(inner))
        if not isinstance(inner, base.Rule) or inner.skip is None:
            return chain
        inner_skip = inner.skip

        def skip(params: PyTree, state: PyTree, pending: jax.Array) -> tuple[PyTree, PyTree]:
            clip_state, inner_state = state  # A zero gradient is never clipped.
            params, inner_state = inner_skip(params, inner_state, pending)
            return params, (clip_state, inner_state)

        recipe = base.Recipe(self, (norm, *args))
        return base.make_rule(
            chain.init,
            chain.update,
            recipe,
            skip=skip,
            separable=False,
            lazy_distance=inner.lazy_distance,
        )


@dataclasses.dataclass(frozen=True)
class Diminishing:
    """A factory whose optimizer's step size is divided by the root of the update's number."""

    factory: base.Factory

    def __call__(self, step_size: float, *args: object) -> optax.GradientTransformation:
        return self.factory(lambda count: step_size / jnp.sqrt(count + 1.0), *args)
