"""Makes a model of a user's loss that sees a whole batch, and has state that is not trained."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rolling_regret._core import errors, pytrees, shapes
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base, custom
from rolling_regret.models.base import Variables


class _BatchResult(NamedTuple):
    """What the user's loss gave for a batch, with the losses weighted."""

    losses: jax.Array
    state: PyTree
    aux: PyTree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False)
class Stateful(custom.Custom):
    """A model with BatchNorm, dropout or a recurrent state. Its weights are `(params, state)`.

    The optimizer sees only `params`. The state moves on whenever a batch is learnt, and is saved
    and resumed with the weights. Every sample is scored before that, and without the samples
    that come after it, so it does not matter where chunks end.

    Args:
        init: `init(key)` gives `(params, state)`, as any pytrees.
        loss: `loss(params, state, features, labels, key)` gives `(losses, state, aux)` for a batch
            of `batch_size` samples: a loss for each, the next state, and what the optimizer is to
            get as its `aux`, or None.
        score: `score(params, state, features, labels, key)` gives the losses that are reported,
            as in a network's evaluation mode. It gets each sample alone, as a batch of one. Without
            it, a sample's loss is that of `loss` on its batch so far, with the last batch's
            samples in the remaining places. That costs a whole batch's forward pass per sample.
        num_classes: If given, each sample's `aux` has its "accuracy": 1 if no other label would
            have had a smaller reported loss, shared among any ties. The command sets it itself.

    >>> def loss(weight, last, features, labels, key):
    ...     return (weight * last - labels) ** 2 / 2, labels[-1], None
    >>> model = rr.Stateful(lambda key: (0.0, 0.0), loss)
    >>> result = rr.run(rr.ogd(0.25), model, (np.zeros((3, 1)), np.full(3, 2.0)))
    >>> result.losses.tolist(), float(result.params.state)
    ([2.0, 2.0, 0.0], 2.0)
    """

    score: Callable[..., jax.Array] | None = None
    num_classes: int | None = None

    def __init__(
        self,
        init: Callable[[jax.Array], PyTree],
        loss: Callable[..., PyTree],
        score: Callable[..., jax.Array] | None = None,
        num_classes: int | None = None,
    ) -> None:
        if not (callable(init) and callable(loss)):
            raise errors.InputError("Stateful needs two functions, init and loss.")
        arguments = ("params", "state", "features", "labels", "key")
        custom.check_arguments("A Stateful loss", loss, *arguments)
        if score is not None:
            if not callable(score):
                raise errors.InputError("A Stateful model's score must be a function, or None.")
            custom.check_arguments("A Stateful score", score, *arguments)
        if num_classes is not None:
            errors.check_count("num_classes", num_classes, least=2)
        vars(self).update(_init=init, loss=loss, score=score, num_classes=num_classes)

    @property
    def mixes_samples(self) -> bool:
        return self.score is None

    def init(self, key: jax.Array) -> Variables:
        return self.weights_of(self._init(key))

    def weights_of(self, given: PyTree) -> Variables:
        if not isinstance(given, tuple) or len(given) != 2:
            raise errors.InputError("A Stateful model's weights are a pair: (params, state).")
        params, state = given
        return Variables(params, jax.tree.map(jnp.asarray, state))

    def __call__(self, params: PyTree, features: PyTree, label: PyTree) -> jax.Array:
        return self.objective(base.Sample(features, label, jax.random.key(0)))(params)

    def objective(self, sample: base.Sample) -> Callable[..., jax.Array]:
        return self.batch_objective(_as_batch(sample))

    def batch_objective(self, batch: base.Sample) -> Callable[..., jax.Array]:
        def mean_loss(weights: PyTree) -> jax.Array:
            variables = self.weights_of(weights)
            loss, _ = self._mean_loss(variables.params, variables.state, batch)
            return loss

        return mean_loss

    def evaluate(
        self,
        params: PyTree,
        features: PyTree,
        label: PyTree,
        noise: PyTree,
        weight: ArrayLike | None = None,
    ) -> base.Evaluation:
        result = self.evaluate_batch(params, _as_batch(base.Sample(features, label, noise, weight)))
        return result._replace(loss=result.loss[0], aux=pytrees.take(result.aux, 0))

    def evaluate_batch(self, params: PyTree, batch: base.Sample) -> base.Evaluation:
        trained, state = params
        gradient, result = jax.grad(self._mean_loss, has_aux=True)(trained, state, batch)
        losses = result.losses
        if self.score is not None:
            losses = jax.vmap(functools.partial(self._score_alone, trained, state))(batch)
        metrics = None
        if self.num_classes:
            metrics = {"accuracy": self._judge_classes(trained, state, batch._replace(weight=None))}
        return base.Evaluation(losses, None, gradient, metrics, carried=(result.state, result.aux))

    def _judge_classes(self, params: PyTree, state: PyTree, batch: base.Sample) -> jax.Array:
        """Takes the label of least loss as each sample's prediction, and says if that is right.

        Only the labels vary under `vmap`, so a network that does not read them runs once.
        """
        assert self.num_classes
        labels = batch.label

        def loss_if(index: jax.Array, label: jax.Array) -> jax.Array:
            if self.score is not None:
                sample = pytrees.take(batch, index)
                return self._score_alone(params, state, sample._replace(label=label))
            relabelled = batch._replace(label=labels.at[index].set(label))
            return self._mean_loss(params, state, relabelled)[1].losses[index]

        classes = jnp.arange(self.num_classes, dtype=labels.dtype)
        by_class = jax.vmap(jax.vmap(loss_if, (None, 0)), (0, None))(
            jnp.arange(len(labels)), classes
        )
        is_best = by_class == by_class.min(axis=1, keepdims=True)
        is_right = (is_best & (classes[None] == labels[:, None])).any(axis=1)
        return is_right / jnp.maximum(is_best.sum(axis=1), 1)

    def _score_alone(self, params: PyTree, state: PyTree, sample: base.Sample) -> jax.Array:
        """Calls the user's `score` on a batch of this one sample."""
        assert self.score is not None
        batch = _as_batch(sample)
        losses = self.score(params, state, batch.features, batch.label, sample.noise)
        if not isinstance(losses, jax.Array) or losses.shape != (1,):
            raise errors.InputError("A Stateful score must return just a loss for each sample.")
        return base.weigh_by(sample.weight, losses[0])

    def _mean_loss(
        self, params: PyTree, state: PyTree, batch: base.Sample
    ) -> tuple[jax.Array, _BatchResult]:
        """Calls the user's loss with the first sample's key, and checks what it returns."""
        result = self.loss(params, state, batch.features, batch.label, batch.noise[0])
        if not isinstance(result, tuple) or len(result) != 3:
            raise errors.InputError("A Stateful loss must return (losses, state, aux).")
        losses, new_state, aux = result
        count = pytrees.length(batch.label)
        shapes.check("A Stateful loss's losses, one for each sample,", losses, (count,))
        if jax.tree.structure(new_state) != jax.tree.structure(state):  # type: ignore[operator]
            raise errors.InputError("A Stateful loss must return a state like the one that it got.")
        new_state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), new_state, state)
        losses = base.weigh_by(batch.weight, losses)
        return losses.mean(), _BatchResult(losses, new_state, aux)


def _as_batch(sample: base.Sample) -> base.Sample:
    """Makes a batch of one sample."""
    return jax.tree.map(lambda x: jnp.asarray(x)[None], sample)
