"""A deployed model's logged scores, and the learner that tries to correct them.

It is `fixed_share` over no correction at all, and Kalman filters with memories from a few samples
to a few periods. So it stays close to a model that is right, and soon leaves one that is not.
"""

import dataclasses

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike
from scipy import sparse

from rolling_regret import losses
from rolling_regret._core import chunks, errors
from rolling_regret.metrics import measures
from rolling_regret.models import base as models
from rolling_regret.models import linear
from rolling_regret.optimizers import fixed_share, kalman, ogd
from rolling_regret.scan.state import RunState

_LEAST = 1e-7  # A logged 0 is often a rounded one, and would make a loss infinite.
_SUM_TOLERANCE = 0.02
_FILTERS = 6
_SHORTEST_MEMORY, _SAMPLES_PER_FEATURE = 10, 20
_WIDEST_WITH_SNAPSHOTS = 1024  # They would cost a sparse scan all its speed.


def check_model(model: models.Model) -> linear.Linear:
    """The model, if its loss can judge a logged prediction."""
    if not isinstance(model, linear.Linear):
        raise errors.InputError(f"An audit needs a Linear model, to name the loss, not {model!r}.")
    loss = model.score_loss
    if model.classifies and not isinstance(loss, losses.Logistic):
        raise errors.InputError(
            f"Logged probabilities are judged by the logistic loss, and not the {loss.name} loss."
        )
    if not loss.predicts or measures.link_of(model) == "unknown":
        raise errors.InputError(f"The {loss.name} loss cannot judge a logged prediction.")
    if model.penalised:
        raise errors.InputError("A logged model has no weights to penalise. Set l2 to 0.")
    return model


def scores_of(model: linear.Linear, predictions: ArrayLike, first: int = 0) -> np.ndarray:
    """`(n, rows)` scores, from the predictions of the samples from `first` on."""
    try:
        values = np.asarray(predictions, np.float64)
    except (TypeError, ValueError) as error:
        raise errors.InputError(f"Logged predictions must be numbers: {error}.") from None
    rows, shape = model.shape[0], values.shape
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim == 2 and model.classifies and (rows, values.shape[1]) == (2, 1):
        values = np.hstack([1 - values, values])
    if values.shape[1:] != (rows,):
        what = "a probability for each class" if model.classifies else "a number for each output"
        raise errors.InputError(f"Each prediction needs {what}, (n, {rows}), not {shape}.")

    def require(valid: np.ndarray, rule: str) -> None:
        if not valid.all():
            row = int(valid.reshape(len(values), -1).all(axis=1).argmin())
            shown = np.asarray(predictions, np.float64)[row].tolist()
            raise errors.InputError(f"Sample {first + row:,} (from 0) has logged {shown}. {rule}.")

    require(np.isfinite(values), "Each sample needs a prediction: leave out the rows without one")
    if model.classifies:
        require((values >= 0) & (values <= 1), "Probabilities are from 0 to 1")
        totals = values.sum(axis=1, keepdims=True)
        require(np.abs(totals - 1) <= _SUM_TOLERANCE, "The classes' probabilities must sum to 1")
        scores = np.log(np.maximum(values / totals, _LEAST))
        return scores - scores.mean(axis=1, keepdims=True)
    if measures.link_of(model) == "exp":
        require(values >= 0, "A predicted count is at least 0")
        return np.log(np.maximum(values, _LEAST))
    return values


def predictions_of(model: linear.Linear, scores: np.ndarray) -> np.ndarray:
    """The class or number that each row of scores stands for, in the labels' shape."""
    if model.classifies:
        return scores.argmax(axis=1)
    values = np.exp(scores) if measures.link_of(model) == "exp" else scores
    return values if model.num_outputs else values[:, 0]


def losses_of(
    model: linear.Linear, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """`(n,)`, in float64."""
    values = measures.losses_at(model.score_loss, scores, labels)
    return values if weights is None else np.where(weights > 0, values, 0) * weights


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
