"""The learners as scikit-learn estimators. They need the `sklearn` extra."""

from typing import Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn import base, utils
from sklearn.utils import metaestimators, multiclass, validation

from rolling_regret._core import chunks, errors
from rolling_regret.config.keys import Config
from rolling_regret.data.batch import Batch
from rolling_regret.data.schema import Schema
from rolling_regret.pipeline import learners
from rolling_regret.pipeline.scale import SCALES
from rolling_regret.pipeline.spec import RunSpec
from rolling_regret.serving.live import Live

__all__ = ["OnlineClassifier", "OnlineRegressor"]

Features: TypeAlias = ArrayLike | sparse.sparray | sparse.spmatrix
RandomState: TypeAlias = int | np.random.RandomState | None

_FIT_STEPS = 5000
_MIN_PASSES = 2
_MAX_PASSES = 50
_ACCEPTED = {"accept_sparse": "csr", "ensure_all_finite": "allow-nan", "dtype": np.float64}
_WEIGHTS_ARE_NO_REPEATS = "One step with a weight of 2 is not two steps, and order matters."
# The estimator checks that an online learner cannot pass, each with its reason.
EXPECTED_FAILED_CHECKS = {
    "check_sample_weight_equivalence_on_dense_data": _WEIGHTS_ARE_NO_REPEATS,
    "check_sample_weight_equivalence_on_sparse_data": _WEIGHTS_ARE_NO_REPEATS,
}


class _Online(base.BaseEstimator):
    """What the classifier and the regressor share: a shell around a `Live`."""

    learner: str
    step_size: float
    loss: str
    l2: float
    scale: str
    fit_intercept: bool
    window: int
    max_iter: int | None
    random_state: RandomState
    live_: Live
    _settings: dict[str, object]

    def __sklearn_tags__(self) -> utils.Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "live_")

    def _start_afresh(self, weights: ArrayLike | None) -> None:
        if weights is not None and not np.asarray(weights).any():
            raise errors.InputError("Every sample weight is zero, so there is nothing to fit.")
        if hasattr(self, "live_"):
            del self.live_

    def _read_features(self, features: Features) -> chunks.Rows:
        validation.check_is_fitted(self)
        return validation.validate_data(self, features, reset=False, **_ACCEPTED)

    def _make_live(self, num_classes: int | None) -> Live:
        errors.check_choice("learner", self.learner, learners.LEARNERS)
        errors.check_choice("scale", self.scale, SCALES)
        errors.check_count("window", self.window)
        settings = {
            "model.loss": self.loss,
            "model.l2": self.l2,
            "model.intercept": self.fit_intercept,
            "data.scale": self.scale,
            "data.clip_labels": True,
            "window": self.window,
        }
        classes = tuple(map(str, range(num_classes))) if num_classes else None
        schema = Schema.of_array(self.n_features_in_, classes=classes)
        step = self.step_size if learners.LEARNERS[self.learner].has_step_size else None
        return Live(RunSpec(schema, Config.of(settings), self.learner, step))

    def _learn_rows(
        self,
        features: chunks.Rows,
        labels: np.ndarray,
        weights: ArrayLike | None,
        num_classes: int | None,
        repeats: bool,
    ) -> Self:
        """Takes one pass in the rows' order; or, if it `repeats`, several in random orders."""
        batch = Batch(features, labels, chunks.validate_weights(weights, len(labels)))
        passes = self.max_iter
        if passes is None:
            passes = min(max(_FIT_STEPS // batch.size, _MIN_PASSES), _MAX_PASSES)
        errors.check_count("max_iter", passes)
        shuffle = utils.check_random_state(self.random_state).permutation

        settings = self.get_params()
        del settings["max_iter"], settings["random_state"]
        live = getattr(self, "live_", None)
        if live and settings != self._settings:
            changed = [name for name in settings if settings[name] != self._settings[name]]
            raise errors.InputError(
                f"{errors.listing(changed)} cannot change between calls of partial_fit. Call fit, "
                "or clone the estimator, to start afresh."
            )
        passes = passes if repeats else 1
        for _ in range(passes):
            rows = batch.take(shuffle(batch.size)) if repeats else batch
            live = live or self._make_live(num_classes)
            live.learn(rows.features, rows.labels, rows.weights)
        assert live
        self.live_ = live
        self.n_iter_ = passes
        self._settings = settings
        return self


class OnlineClassifier(base.ClassifierMixin, _Online):
    """A linear classifier that learns from a row at a time. NaN is a missing feature.

    Args:
        learner: A name that the command's `learners` takes.
        step_size: Its step size, if it has one. "auto" has none.
        loss: "logistic", or "hinge", which gives no probabilities.
        l2: The penalty on every sample.
        scale: "robust", "peak", "maxabs", "standard" or "none", from the rows so far.
        fit_intercept: Whether to append a constant 1.
        window: The number of samples over which performance matters, for "auto".
        max_iter: The passes that `fit` takes. By default, those that make 5,000 steps, from 2 to
            50.
        random_state: Of the order in each of those passes.

    Attributes:
        live_: The `rr.Live` learner, whose classes are indices into `classes_`.
        n_iter_: The passes of the last call.
    """

    def __init__(
        self,
        learner: str = "auto",
        *,
        step_size: float = 0.1,
        loss: str = "logistic",
        l2: float = 0.0,
        scale: str = "robust",
        fit_intercept: bool = True,
        window: int = 1000,
        max_iter: int | None = None,
        random_state: RandomState = 0,
    ) -> None:
        self.learner = learner
        self.step_size = step_size
        self.loss = loss
        self.l2 = l2
        self.scale = scale
        self.fit_intercept = fit_intercept
        self.window = window
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Starts afresh, and takes several passes, each in a random order."""
        self._start_afresh(sample_weight)
        return self._learn(X, y, None, sample_weight, repeats=True)

    def partial_fit(
        self,
        X: Features,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Goes on, with one pass in the rows' order. The first call needs all the `classes`."""
        if not hasattr(self, "live_") and classes is None:
            raise errors.InputError("classes must be passed on the first call to partial_fit.")
        return self._learn(X, y, classes, sample_weight)

    def decision_function(self, X: Features) -> np.ndarray:
        """Computes each class's score; for two, the second's less the first's."""
        features = self._read_features(X)
        scores = self.live_.scores(features)
        if len(self.classes_) == 2:
            return scores[:, 1] - scores[:, 0]
        return scores

    def predict(self, X: Features) -> np.ndarray:
        """Predicts each row's class."""
        features = self._read_features(X)
        scores = self.live_.scores(features)
        return self.classes_[scores.argmax(axis=1)]

    @metaestimators.available_if(lambda self: self.loss == "logistic")
    def predict_proba(self, X: Features) -> np.ndarray:
        """Gives each class's probability, in the order of `classes_`."""
        features = self._read_features(X)
        return self.live_.predict_proba(features)

    def _learn(
        self,
        features: Features,
        y: ArrayLike,
        classes: ArrayLike | None,
        weights: ArrayLike | None,
        repeats: bool = False,
    ) -> Self:
        first = not hasattr(self, "live_")
        features, labels = validation.validate_data(self, features, y, reset=first, **_ACCEPTED)
        multiclass.check_classification_targets(labels)
        if first:
            self.classes_ = np.unique(labels if classes is None else classes)
            if len(self.classes_) < 2:
                raise errors.InputError("A classifier needs more than one class.")
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise errors.InputError(f"classes must stay {self.classes_.tolist()}, as at first.")
        known = np.isin(labels, self.classes_)
        if not known.all():
            raise errors.InputError(f"The label {labels[known.argmin()]} is not among the classes.")
        labels = np.searchsorted(self.classes_, labels)
        return self._learn_rows(features, labels, weights, len(self.classes_), repeats)


class OnlineRegressor(base.RegressorMixin, _Online):
    """As `OnlineClassifier`, for a number. `loss` is "squared", "huber", "pinball" or "poisson"."""

    def __init__(
        self,
        learner: str = "auto",
        *,
        step_size: float = 0.1,
        loss: str = "squared",
        l2: float = 0.0,
        scale: str = "robust",
        fit_intercept: bool = True,
        window: int = 1000,
        max_iter: int | None = None,
        random_state: RandomState = 0,
    ) -> None:
        self.learner = learner
        self.step_size = step_size
        self.loss = loss
        self.l2 = l2
        self.scale = scale
        self.fit_intercept = fit_intercept
        self.window = window
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Starts afresh, and takes several passes, each in a random order."""
        self._start_afresh(sample_weight)
        return self._learn(X, y, sample_weight, repeats=True)

    def partial_fit(
        self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Goes on, with one pass in the rows' order."""
        return self._learn(X, y, sample_weight, repeats=False)

    def _learn(self, X: Features, y: ArrayLike, weights: ArrayLike | None, repeats: bool) -> Self:
        first = not hasattr(self, "live_")
        features, labels = validation.validate_data(
            self, X, y, reset=first, y_numeric=True, **_ACCEPTED
        )
        return self._learn_rows(features, labels, weights, None, repeats)

    def predict(self, X: Features) -> np.ndarray:
        """Predicts each row's number."""
        features = self._read_features(X)
        return self.live_.predict(features)
