"""The Poisson loss, for counts."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import errors
from rolling_regret.losses import base


@dataclasses.dataclass(frozen=True)
class Poisson(base.Loss):
    """Half the deviance, `exp(s) - y s + y log y - y`, for labels from 0. It predicts `exp(s)`.

    >>> float(rr.losses.Poisson()(jnp.zeros(1), 1.0))
    0.0
    """

    nonnegative = True
    classifies = False
    known_convex = True

    def __call__(self, scores: jax.Array, label: jax.Array) -> jax.Array:
        counts = base.per_score(label, scores).astype(scores.dtype)
        return jnp.sum(jnp.exp(scores) - counts * (scores + 1) - jax.scipy.special.entr(counts))

    def predict(self, scores: jax.Array) -> jax.Array:
        return jnp.exp(scores)

    def check_labels(self, labels: np.ndarray) -> None:
        if (labels < 0).any():
            row = int(np.argwhere(labels < 0)[0, 0])
            raise errors.InputError(
                f"Poisson labels cannot be negative, but row {row} of the chunk has {labels[row]}."
            )

    def slope_size(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.sum(jnp.exp(dual) + base.per_score(labels, dual), axis=0)

    def value_size(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        logarithms = 1 + jnp.abs(scores) + jnp.log1p(base.per_score(labels, scores))
        return logarithms.max(axis=0) * (1 + self.slope_size(scores, labels))
