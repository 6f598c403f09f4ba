"""The challenger's learner: a linear correction that is added to the logged scores.

Its optimizer is `fixed_share` over no correction at all, and Kalman filters with memories from a
few samples to a few periods. So it stays close to a model that is right, and soon leaves one that
is not.
"""

import dataclasses
import math

import jax
import numpy as np
import optax
from scipy import sparse

from rolling_regret import losses
from rolling_regret._core import chunks
from rolling_regret.data.batch import Batch
from rolling_regret.models import linear
from rolling_regret.optimizers import fixed_share, kalman, ogd
from rolling_regret.scan.state import RunState

_NUM_FILTERS = 6
_MIN_MEMORY = 10  # In samples.
_SAMPLES_PER_FEATURE = 20  # The longest memory has enough samples to fit every weight.
_MAX_WIDTH_WITH_SNAPSHOTS = 1024  # They would cost a sparse scan all its speed.
_LONGEST_MEMORY_EXPERT = 1  # Expert 0 makes no correction.


@dataclasses.dataclass(frozen=True)
class _CorrectionLoss(losses.Loss):
    """A loss of corrected scores. Its label is the true one, followed by the logged scores."""

    loss: losses.Loss
    label_shape: tuple[int, ...]

    def _unpack(self, correction: jax.Array, packed: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the corrected scores and the true label."""
        num_scores = len(correction)
        scores = correction + packed[-num_scores:]
        label = packed[:-num_scores].reshape(self.label_shape)
        return scores, label

    def __call__(self, scores: jax.Array, label: jax.Array) -> jax.Array:
        return self.loss.value(*self._unpack(scores, label))

    def gradient(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return self.loss.gradient(*self._unpack(scores, labels))

    def curvature(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return self.loss.curvature(*self._unpack(scores, labels))

    @property
    def nonnegative(self) -> bool:  # type: ignore[override]
        return self.loss.nonnegative

    @property
    def slope_growth(self) -> tuple[float, float, float] | None:
        return self.loss.slope_growth


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class _Correction(linear.Linear):
    """A linear model whose labels are packed as `_CorrectionLoss` takes them."""

    def _label_shape(self, rank: int) -> tuple[int, ...]:
        assert isinstance(self.loss, _CorrectionLoss)
        return (math.prod(self.loss.label_shape) + self.shape[0],)


def num_score_features(model: linear.Linear) -> int:
    """Counts the logged scores that serve the correction as features."""
    if model.classifies:
        return model.shape[0] - 1  # Classes' scores sum to zero, so the first says nothing more.
    return model.shape[0]


def score_features(model: linear.Linear, scores: np.ndarray) -> np.ndarray:
    """Selects the logged scores that serve the correction as features."""
    return scores[:, -num_score_features(model) :]


def make_model(model: linear.Linear) -> linear.Linear:
    """Makes the correction. Its features are the model's, the logged scores and a constant."""
    label_shape = (model.num_outputs,) if model.num_outputs else ()
    width = model.num_features + num_score_features(model) + 1
    loss = _CorrectionLoss(model.score_loss, label_shape)
    return _Correction(loss, width, num_outputs=model.shape[0])


def make_optimizer(width: int, window: int, delay: int) -> optax.GradientTransformation:
    """Makes the correction's optimizer. `delay` is the labels' typical one, in samples."""
    longest = max(2 * window, _SAMPLES_PER_FEATURE * min(width, window))
    shortest = min(max(_MIN_MEMORY, delay), longest)
    # A drift of 1 / M^2 remembers about M samples. A short memory needs a wide prior less.
    filters = [
        kalman.kalman(1 / memory**2, prior=min(1 / 10, 100 / memory))
        for memory in np.geomspace(longest, shortest, _NUM_FILTERS).tolist()
    ]
    snapshot_delay = delay if width <= _MAX_WIDTH_WITH_SNAPSHOTS else 0
    return fixed_share.fixed_share([ogd.ogd(0.0), *filters], window, label_delay=snapshot_delay)


def make_batch(batch: Batch, scores: np.ndarray, extra_features: np.ndarray) -> Batch:
    """Returns the rows as the correction learns them, with the logged scores after each label."""
    if sparse.issparse(batch.features):
        parts = [batch.features, sparse.csr_array(extra_features)]
        features: chunks.Rows = sparse.hstack(parts, "csr", np.float64)
    else:
        features = np.hstack([batch.features, extra_features], dtype=np.float64)
    return Batch(features, np.column_stack([batch.labels, scores]), batch.weights)


def steadiest_weights(state: RunState) -> np.ndarray:
    """Returns the weights of the filter with the longest memory, which a refit holds fixed."""
    return np.asarray(state.opt_state.weights[_LONGEST_MEMORY_EXPERT])[0]
