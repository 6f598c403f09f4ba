"""A model of the user's own that sees a whole batch, and has state that is not trained."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rolling_regret._core import errors, pytrees, shapes
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base, custom
from rolling_regret.models.base import Variables


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False)
class Stateful(custom.Custom):
    """A model with BatchNorm, dropout or a recurrent state. Its weights are `(params, state)`.

    The optimizer sees only `params`. The state moves on whenever a batch is learnt, and is saved
    and resumed with the weights. Every batch is scored before that.

    Args:
        init: `init(key)` gives `(params, state)`, as any pytrees.
        loss: `loss(params, state, features, labels, key)` gives `(losses, state, aux)` for a batch
            of `batch_size` samples: a loss for each, the next state, and what the optimizer is to
            get as its `aux`, or None.

    >>> def loss(weight, last, features, labels, key):
    ...     return (weight * last - labels) ** 2 / 2, labels[-1], None
    >>> model = rr.Stateful(lambda key: (0.0, 0.0), loss)
    >>> result = rr.run(rr.ogd(0.25), model, (np.zeros((3, 1)), np.full(3, 2.0)))
    >>> result.losses.tolist(), float(result.params.state)
    ([2.0, 2.0, 0.0], 2.0)
    """

    def __init__(self, init: Callable[[jax.Array], PyTree], loss: Callable[..., Any]) -> None:
        if not (callable(init) and callable(loss)):
            raise errors.InputError("Stateful needs two functions, init and loss.")
        custom.check_arguments(
            "A Stateful loss", loss, "params", "state", "features", "labels", "key"
        )
        vars(self).update(_init=init, loss=loss)

    def init(self, key: jax.Array) -> Variables:
        return self.weights_of(self._init(key))

    def weights_of(self, given: Any) -> Variables:
        if not isinstance(given, tuple) or len(given) != 2:
            raise errors.InputError("A Stateful model's weights are a pair: (params, state).")
        return Variables(given[0], jax.tree.map(jnp.asarray, given[1]))

    def __call__(self, params: PyTree, features: PyTree, label: PyTree) -> jax.Array:
        return self.objective(base.Sample(features, label, jax.random.key(0)))(params)

    def objective(self, sample: base.Sample) -> Callable[..., jax.Array]:
        return self.batch_objective(_alone(sample))

    def batch_objective(self, batch: base.Sample) -> Callable[..., jax.Array]:
        return lambda weights: self._mean(*self.weights_of(weights), batch)[0]

    def evaluate(
        self, params: PyTree, features: PyTree, label: PyTree, noise: Any, weight: Any = None
    ) -> base.Evaluation:
        found = self.evaluate_batch(params, _alone(base.Sample(features, label, noise, weight)))
        return found._replace(loss=found.loss[0])

    def evaluate_batch(self, params: PyTree, batch: base.Sample) -> base.Evaluation:
        gradient, (losses, *carried) = jax.grad(self._mean, has_aux=True)(*params, batch)
        return base.Evaluation(losses, None, gradient, None, tuple(carried))

    def _mean(self, params: PyTree, state: PyTree, batch: base.Sample) -> tuple[jax.Array, Any]:
        result = self.loss(params, state, batch.features, batch.label, batch.noise[0])
        if not isinstance(result, tuple) or len(result) != 3:
            raise errors.InputError("A Stateful loss must return (losses, state, aux).")
        losses, after, aux = result
        shapes.check(
            "A Stateful loss's losses, one for each sample,", losses, (pytrees.length(batch.label),)
        )
        if jax.tree.structure(after) != jax.tree.structure(state):  # type: ignore[operator]
            raise errors.InputError("A Stateful loss must return a state like the one that it got.")
        after = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, state)
        losses = base.times(batch.weight, losses)
        return losses.mean(), (losses, after, aux)


def _alone(sample: base.Sample) -> base.Sample:
    return jax.tree.map(lambda x: jnp.asarray(x)[None], sample)
