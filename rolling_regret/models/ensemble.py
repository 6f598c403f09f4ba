"""Defines the ensemble as a model, which mixes the predictions of a linear member and networks.

A stored run predicts in NumPy, so the functions here take `xp`, which is either
`jax.numpy` or `numpy`.
"""

import dataclasses
import math
from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rolling_regret import losses
from rolling_regret._core import chunks, errors, numerics, pytrees, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base, linear

NETWORKS = 3
MAX_FEATURES = 1024
_HIDDEN_UNITS = 64
_FOURIER_FEATURES = 32
_MAX_STANDARD_SCORE = 4.0  # The networks' inputs are clipped to so many standard deviations.

Array = TypeVar("Array", jax.Array, np.ndarray)


@serialise.stored("w1", "w_waves", "b1", "w2", "b2")
class Networks(NamedTuple):
    """The weights of the networks, which are on a leading axis.

    Each has two layers, of which the first is normalised. Only the last network also sees the
    Fourier features, through `w_waves`.
    """

    w1: jax.Array
    w_waves: jax.Array
    b1: jax.Array
    w2: jax.Array
    b2: jax.Array


@serialise.stored("linear", "networks", "waves", "phases", "moments", "shares")
class Weights(NamedTuple):
    """All that the ensemble needs to predict.

    Attributes:
        linear: The linear member's weights.
        networks: The other members' weights.
        waves: The Fourier features' frequencies.
        phases: The Fourier features' phases.
        moments: The mean and the variance of each feature, and last those of a numeric label.
        shares: The mixture weights: the linear member's, and then each network's.
    """

    linear: jax.Array
    networks: Networks
    waves: jax.Array
    phases: jax.Array
    moments: jax.Array
    shares: jax.Array


def standardise(moments: jax.Array, rows: Array, xp: ModuleType = jnp) -> Array:
    """Standardises and clips rows, by the moments of as many columns as they have."""
    width = rows.shape[-1]
    mean, variance = (xp.broadcast_to(moment[:width], rows.shape) for moment in moments)
    standard = (rows - mean) / xp.sqrt(variance + 1e-12 * mean**2 + 1e-30)
    return xp.clip(standard, -_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)


def run_networks(weights: Weights, rows: Array, xp: ModuleType = jnp) -> Array:
    """Runs each network on standardised rows of its own.

    Args:
        weights: The ensemble's weights.
        rows: `(networks, n, width)`.
        xp: `jax.numpy` or `numpy`.

    Returns:
        `(networks, scores, n)`.
    """
    networks = weights.networks
    fourier = xp.sin(_matmul(rows[-1:], weights.waves[None], xp) + weights.phases[None, None])
    hidden = _matmul(rows, networks.w1, xp) + networks.b1[:, None]
    hidden = xp.concatenate([hidden[:-1], hidden[-1:] + _matmul(fourier, networks.w_waves, xp)])
    hidden = hidden - hidden.mean(axis=-1, keepdims=True)
    hidden = hidden / xp.sqrt(1e-5 + (hidden**2).mean(axis=-1, keepdims=True))
    activations = xp.maximum(hidden, 0)
    return _matmul(networks.w2, activations.swapaxes(1, 2), xp) + networks.b2[..., None]


def predict_members(weights: Weights, rows: Array, xp: ModuleType = jnp) -> Array:
    """Predicts with each member: the logarithms of its probabilities, or its numbers.

    Returns:
        `(members, rows, scores)`, with the linear member first.
    """
    inputs = xp.broadcast_to(standardise(weights.moments, rows, xp), (NETWORKS, *rows.shape))
    network_scores = run_networks(weights, inputs, xp).swapaxes(1, 2)
    linear_scores = _matmul(rows, weights.linear.T, xp)[None]
    predicts_numbers = len(weights.linear) == 1
    if predicts_numbers:
        label_mean, label_variance = weights.moments[:, -1]
        numbers = label_mean + xp.sqrt(label_variance) * network_scores
        return xp.concatenate([linear_scores, numbers])
    scores = xp.concatenate([linear_scores, network_scores])
    return scores - _logsumexp(scores, -1, xp)


def _mix(weights: Weights, predictions: Array, xp: ModuleType = jnp) -> Array:
    """Mixes the members' predictions: a weighted mean of numbers, or of probabilities."""
    mixture = weights.shares[:, None, None]
    if predictions.shape[-1] == 1:
        return (mixture * predictions).sum(axis=0)  # type: ignore[return-value]
    return _logsumexp(predictions + xp.log(mixture), 0, xp)[0]


def exported_scores(arrays: serialise.Arrays, rows: np.ndarray) -> np.ndarray:
    """Computes the scores of one row or of several in NumPy, from the model's `export`."""
    stored: dict[str, object] = dict(arrays)
    stored["networks"] = _from_stored_names(Networks, serialise.under("networks", arrays))
    weights = _from_stored_names(Weights, stored)
    scores = _mix(weights, predict_members(weights, np.atleast_2d(rows), np), np)
    if rows.ndim > 1:
        return scores
    return scores[0]


def _from_stored_names(record: type, stored: Mapping[str, object]) -> PyTree:
    """Builds a record from its fields' values by their stored names."""
    return record(**{field: stored[name] for field, name in serialise.STORED_NAMES[record].items()})


def _matmul(left: ArrayLike, right: ArrayLike, xp: ModuleType) -> PyTree:
    if xp is jnp:
        return numerics.product(left, right)
    return np.matmul(left, right)


def _logsumexp(values: Array, axis: int, xp: ModuleType) -> Array:
    """Computes `log(sum(exp(values)))` along an axis, which is kept."""
    largest = values.max(axis=axis, keepdims=True)
    return largest + xp.log(xp.exp(values - largest).sum(axis=axis, keepdims=True))


@pytrees.register_traced()
@dataclasses.dataclass(frozen=True)
class Ensemble(base.Model):
    """The model that `rr.ensemble` gives. Its optimizer learns from samples, not gradients."""

    num_features: int
    num_classes: int | None = None
    gives_scores: bool = False
    shows_samples = True
    takes_float64 = False

    def __post_init__(self) -> None:
        if self.head.num_features > MAX_FEATURES:
            raise errors.InputError(
                f"The ensemble takes at most {MAX_FEATURES:,} features, and not "
                f"{self.num_features:,}. Use auto."
            )

    @property
    def head(self) -> linear.Linear:
        """The linear member, which also knows the loss and what that asks of the samples."""
        loss = "logistic" if self.num_classes else "squared"
        return linear.Linear(loss, self.num_features, self.num_classes)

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
        num_scores, width = self.head.shape
        w1_key, w_waves_key, b1_key, waves_key, phases_key = jax.random.split(key, 5)
        scale = math.sqrt(2 / (width + _FOURIER_FEATURES))
        networks = Networks(
            w1=jax.random.normal(w1_key, (NETWORKS, width, _HIDDEN_UNITS)) * scale,
            w_waves=jax.random.normal(w_waves_key, (1, _FOURIER_FEATURES, _HIDDEN_UNITS)) * scale,
            b1=jax.random.normal(b1_key, (NETWORKS, _HIDDEN_UNITS)) / 2,
            w2=jnp.zeros((NETWORKS, num_scores, _HIDDEN_UNITS)),
            b2=jnp.zeros((NETWORKS, num_scores)),
        )
        frequencies = np.geomspace(0.5, 6, _FOURIER_FEATURES)[None] / math.sqrt(width)
        return Weights(
            linear=self.head.init(),
            networks=networks,
            waves=jax.random.normal(waves_key, (width, _FOURIER_FEATURES)) * frequencies,
            phases=jax.random.uniform(phases_key, (_FOURIER_FEATURES,), maxval=2 * np.pi),
            moments=jnp.zeros((2, width + 1)),
            shares=jnp.full(1 + NETWORKS, 1 / (1 + NETWORKS)),
        )

    def __call__(self, params: Weights, features: jax.Array, label: jax.Array) -> jax.Array:
        return self.evaluate(params, features, label, None).loss

    def evaluate(
        self,
        params: Weights,
        features: jax.Array,
        label: jax.Array,
        noise: PyTree,
        weight: ArrayLike | None = None,
    ) -> base.Evaluation:
        (scores,) = _mix(params, predict_members(params, features[None]))
        result = self.head.evaluate_scores(scores, label, weight)
        return result._replace(
            gradient=jax.tree.map(jnp.zeros_like, params), aux=scores if self.gives_scores else None
        )

    def with_scores(self) -> "Ensemble":
        return dataclasses.replace(self, gives_scores=True)

    def checked(self, chunk: object) -> chunks.Chunk:
        return self.head.checked(chunk)

    def check_shapes(self, features: jax.Array, labels: jax.Array) -> None:
        self.head.check_shapes(features, labels)

    def notes(self) -> list[str]:
        return ["The ensemble is not convex, so it has window loss but no certified regret."]
