"""The ensemble as a model: it mixes the predictions of a linear member and three networks."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import losses
from rolling_regret._core import chunks, errors, numerics, pytrees, serialise
from rolling_regret.models import base, linear

NETWORKS = 3
MOST_FEATURES = 1024
_HIDDEN, _WAVES, _CLIP = 64, 32, 4.0


class Networks(NamedTuple):
    """Two layers each, of which the first is normalised. The networks are on a leading axis.

    Only the last also sees Fourier features, through `w_waves`.
    """

    w1: Any
    w_waves: Any
    b1: Any
    w2: Any
    b2: Any


class Weights(NamedTuple):
    """All that a prediction needs.

    Attributes:
        waves: The Fourier features' frequencies, and `phases` their phases.
        moments: The mean and the variance of each feature, and last those of a numeric label.
        shares: The linear member's, and then each network's.
    """

    linear: Any
    networks: Networks
    waves: Any
    phases: Any
    moments: Any
    shares: Any


def standardised(moments: Any, rows: Any, xp: Any = jnp) -> Any:
    """Of the first so many columns."""
    mean, variance = (xp.broadcast_to(x[: rows.shape[-1]], rows.shape) for x in moments)
    return xp.clip((rows - mean) / xp.sqrt(variance + 1e-12 * mean**2 + 1e-30), -_CLIP, _CLIP)


def outputs(weights: Weights, rows: Any, xp: Any = jnp) -> Any:
    """`(networks, scores, n)`, for each network's own standardised rows, `(networks, n, width)`."""
    product, own = numerics.product if xp is jnp else np.matmul, weights.networks
    waves = xp.sin(product(rows[-1:], weights.waves[None]) + weights.phases[None, None])
    hidden = product(rows, own.w1) + own.b1[:, None]
    hidden = xp.concatenate([hidden[:-1], hidden[-1:] + product(waves, own.w_waves)])
    hidden = hidden - hidden.mean(axis=-1, keepdims=True)
    hidden = xp.maximum(hidden / xp.sqrt(1e-5 + (hidden**2).mean(axis=-1, keepdims=True)), 0)
    return product(own.w2, hidden.swapaxes(1, 2)) + own.b2[..., None]


def members(weights: Weights, rows: Any, xp: Any = jnp) -> Any:
    """`(members, rows, scores)`: the logarithms of their probabilities, or their numbers."""
    own = standardised(weights.moments, rows, xp)
    found = outputs(weights, xp.broadcast_to(own, (NETWORKS, *own.shape)), xp).swapaxes(1, 2)
    first = (numerics.product if xp is jnp else np.matmul)(rows, weights.linear.T)[None]
    if len(weights.linear) == 1:
        mean, variance = weights.moments[:, -1]
        return xp.concatenate([first, mean + xp.sqrt(variance) * found])
    scores = xp.concatenate([first, found])
    return scores - _log_sum(scores, -1, xp)


def mixed(weights: Weights, each: Any, xp: Any = jnp) -> Any:
    """The `members` as one: a mean of probabilities, or of numbers."""
    shares = weights.shares[:, None, None]
    return (
        (shares * each).sum(axis=0)
        if each.shape[-1] == 1
        else _log_sum(each + xp.log(shares), 0, xp)[0]
    )


def exported_scores(arrays: serialise.Arrays, rows: np.ndarray) -> np.ndarray:
    """From a model's `export`, in NumPy."""
    networks = Networks(*(arrays[f"networks/{name}"] for name in Networks._fields))
    weights = Weights._make(arrays.get(name, networks) for name in Weights._fields)
    scores = mixed(weights, members(weights, np.atleast_2d(rows), np), np)
    return scores if rows.ndim > 1 else scores[0]


def _log_sum(values: Any, axis: int, xp: Any) -> Any:
    largest = values.max(axis=axis, keepdims=True)
    return largest + xp.log(xp.exp(values - largest).sum(axis=axis, keepdims=True))


@pytrees.traced()
@dataclasses.dataclass(frozen=True)
class Ensemble(base.Model):
    """The model that `rr.ensemble` gives. Its optimizer learns from samples, not gradients."""

    num_features: int
    num_classes: int | None = None
    gives_scores: bool = False
    shows_samples = True
    takes_float64 = False

    def __post_init__(self) -> None:
        if self.head.num_features > MOST_FEATURES:
            raise errors.InputError(
                f"The ensemble takes at most {MOST_FEATURES:,} features, and not "
                f"{self.num_features:,}. Use auto."
            )

    @property
    def head(self) -> linear.Linear:
        """The linear member, which also knows the loss and what that asks of the samples."""
        return linear.Linear(
            "logistic" if self.num_classes else "squared", self.num_features, self.num_classes
        )

    @property
    def score_loss(self) -> losses.Loss:
        return self.head.score_loss

    @property
    def classifies(self) -> bool:
        return self.head.classifies

    @property
    def loss_name(self) -> str:
        return self.head.loss_name

    def init(self, key: jax.Array) -> Weights:
        (rows, width), keys = self.head.shape, iter(jax.random.split(key, 5))
        size = math.sqrt(2 / (width + _WAVES))
        networks = Networks(
            w1=jax.random.normal(next(keys), (NETWORKS, width, _HIDDEN)) * size,
            w_waves=jax.random.normal(next(keys), (1, _WAVES, _HIDDEN)) * size,
            b1=jax.random.normal(next(keys), (NETWORKS, _HIDDEN)) / 2,
            w2=jnp.zeros((NETWORKS, rows, _HIDDEN)),
            b2=jnp.zeros((NETWORKS, rows)),
        )
        frequencies = np.geomspace(0.5, 6, _WAVES)[None] / math.sqrt(width)
        waves = jax.random.normal(next(keys), (width, _WAVES)) * frequencies
        phases = jax.random.uniform(next(keys), (_WAVES,), maxval=2 * np.pi)
        shares = jnp.full(1 + NETWORKS, 1 / (1 + NETWORKS))
        return Weights(self.head.init(), networks, waves, phases, jnp.zeros((2, width + 1)), shares)

    def __call__(self, params: Weights, features: jax.Array, label: jax.Array) -> jax.Array:
        return self.evaluate(params, features, label, None).loss

    def evaluate(
        self, params: Weights, features: jax.Array, label: jax.Array, noise: Any, weight: Any = None
    ) -> base.Evaluation:
        (scores,) = mixed(params, members(params, features[None]))
        loss, prediction, *_ = self.head.evaluate_scores(scores, label, weight)
        return base.Evaluation(
            loss,
            prediction,
            jax.tree.map(jnp.zeros_like, params),
            scores if self.gives_scores else None,
        )

    def with_scores(self) -> "Ensemble":
        return dataclasses.replace(self, gives_scores=True)

    def checked(self, chunk: Any) -> chunks.Chunk:
        return self.head.checked(chunk)

    def check_shapes(self, features: jax.Array, labels: jax.Array) -> None:
        self.head.check_shapes(features, labels)

    def notes(self) -> list[str]:
        return ["The ensemble is not convex, so it has window loss but no certified regret."]
