"""The learner of an audit: a linear correction on top of a deployed model's logged scores.

It is `fixed_share` over no correction at all, and Kalman filters with memories from a few samples
to a few periods. So it stays close to a model that is right, and soon leaves one that is not.
"""

import dataclasses

import jax
import numpy as np
import optax
from scipy import sparse

from rolling_regret import losses
from rolling_regret._core import chunks
from rolling_regret.models import linear
from rolling_regret.optimizers import fixed_share, kalman, ogd
from rolling_regret.scan.state import RunState

_FILTERS = 6
_SHORTEST_MEMORY, _SAMPLES_PER_FEATURE = 10, 20
_WIDEST_WITH_SNAPSHOTS = 1024  # They would cost a sparse scan all its speed.


@dataclasses.dataclass(frozen=True)
class _OnTop(losses.Loss):
    """A loss of corrected scores. Its label is the true one, followed by the logged scores."""

    loss: losses.Loss
    label_shape: tuple[int, ...]

    def _corrected(self, scores: jax.Array, packed: jax.Array) -> tuple[jax.Array, jax.Array]:
        return scores + packed[-len(scores) :], packed[: -len(scores)].reshape(self.label_shape)

    def __call__(self, scores: jax.Array, label: jax.Array) -> jax.Array:
        return self.loss.value(*self._corrected(scores, label))

    def gradient(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return self.loss.gradient(*self._corrected(scores, labels))

    def curvature(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return self.loss.curvature(*self._corrected(scores, labels))

    @property
    def nonnegative(self) -> bool:  # type: ignore[override]
        return self.loss.nonnegative

    @property
    def slope_growth(self) -> tuple[float, float, float] | None:
        return self.loss.slope_growth


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class _Correction(linear.Linear):
    def _like_label(self, rank: int) -> np.ndarray:
        assert isinstance(self.loss, _OnTop)
        return np.zeros(int(np.prod(self.loss.label_shape)) + self.shape[0])


def model_of(model: linear.Linear) -> linear.Linear:
    """Its features are the model's, then the logged scores, then a constant."""
    rows, label_shape = model.shape[0], (model.num_outputs,) if model.num_outputs else ()
    width = model.num_features + len(range(rows)[telling_scores(model)]) + 1
    return _Correction(_OnTop(model.score_loss, label_shape), width, num_outputs=rows)


def telling_scores(model: linear.Linear) -> slice:
    """Classes' scores sum to zero, so the first says nothing more."""
    return slice(int(model.classifies), None)


def optimizer_of(width: int, window: int, delay: int) -> optax.GradientTransformation:
    """`delay` is the usual one, in samples."""
    refit = max(2 * window, _SAMPLES_PER_FEATURE * min(width, window))
    shortest = min(max(_SHORTEST_MEMORY, delay), refit)
    # A drift of 1 / M^2 remembers about M samples. A short memory needs a wide prior less.
    filters = [
        kalman.kalman(1 / memory**2, prior=min(1 / 10, 100 / memory))
        for memory in np.geomspace(refit, shortest, _FILTERS).tolist()
    ]
    told = delay if width <= _WIDEST_WITH_SNAPSHOTS else 0
    return fixed_share.fixed_share([ogd.ogd(0.0), *filters], window, label_delay=told)


def refitted(state: RunState) -> np.ndarray:
    """The weights of the filter with the longest memory, which are the ones to hold fixed."""
    return np.asarray(state.opt_state.weights[1])[0]


def samples_of(chunk: chunks.Chunk, scores: np.ndarray, scaled: np.ndarray) -> chunks.Chunk:
    """The chunk as the challenger learns it. `scaled` are the features to add."""
    features, labels, weights = chunks.parts(chunk)
    if sparse.issparse(features):
        features = sparse.hstack([features, sparse.csr_array(scaled)], "csr", np.float64)
    else:
        features = np.hstack([features, scaled], dtype=np.float64)
    return chunks.of(features, np.column_stack([labels, scores]), weights)
