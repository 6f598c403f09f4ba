"""Models whose gradient JAX works out, for one sample or for a whole batch in one pass."""

import abc
from typing import Any

import jax

from rolling_regret.models import base
from rolling_regret.pytrees import PyTree


class Differentiated(base.Model):
    """A subclass says what to differentiate."""

    @abc.abstractmethod
    def _traced(
        self, varied: PyTree, params: PyTree, sample: base.Sample
    ) -> tuple[jax.Array, base.Evaluation]:
        """The number to differentiate in `varied`, at `params`; and all but the gradient."""

    def evaluate(
        self, params: PyTree, features: PyTree, label: PyTree, noise: Any, weight: Any = None
    ) -> base.Evaluation:
        sample = base.Sample(features, label, noise)
        gradient, found = jax.grad(self._traced, has_aux=True)(params, params, sample)
        return found._replace(gradient=gradient).weighted(weight)

    def evaluate_batch(self, params: PyTree, batch: base.Sample) -> base.Evaluation:
        def mean(varied: PyTree) -> tuple[jax.Array, base.Evaluation]:
            values, found = jax.vmap(self._traced, (None, None, 0))(varied, params, batch)
            return base.times(batch.weight, values).mean(), found.weighted(batch.weight)

        gradient, found = jax.grad(mean, has_aux=True)(params)
        return found._replace(gradient=gradient)
