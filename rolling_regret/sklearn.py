"""The learners as scikit-learn estimators. They need the `sklearn` extra."""

from typing import Any, Self

import numpy as np
from sklearn import base
from sklearn.utils import metaestimators, multiclass, validation

from rolling_regret._core import errors
from rolling_regret.config import keys
from rolling_regret.features import scaling, schema
from rolling_regret.serving import learners, live, pipeline

__all__ = ["OnlineClassifier", "OnlineRegressor"]

_WEIGHTS_ARE_NO_REPEATS = "One step with a weight of 2 is not two steps, and order matters."
# The estimator checks that an online learner cannot pass, each with its reason.
EXPECTED_FAILED_CHECKS = {
    "check_sample_weight_equivalence_on_dense_data": _WEIGHTS_ARE_NO_REPEATS,
    "check_sample_weight_equivalence_on_sparse_data": _WEIGHTS_ARE_NO_REPEATS,
}


class _Online(base.BaseEstimator):
    learner: str
    step_size: float
    loss: str
    l2: float
    scale: str
    fit_intercept: bool
    window: int
    live_: live.Live

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "live_")

    def _start_afresh(self, weights: Any) -> None:
        if weights is not None and not np.asarray(weights).any():
            raise errors.InputError("Every sample weight is zero, so there is nothing to fit.")
        if hasattr(self, "live_"):
            del self.live_

    def _checked(self, *arrays: Any, reset: bool, **how: Any) -> Any:
        how |= {"accept_sparse": "csr", "ensure_all_finite": "allow-nan", "dtype": np.float64}
        return validation.validate_data(self, *arrays, reset=reset, **how)

    def _started(self, classes: int | None) -> live.Live:
        errors.check_choice("learner", self.learner, learners.LEARNERS)
        errors.check_choice("scale", self.scale, scaling.SCALES)
        given = {"model.loss": self.loss, "model.l2": self.l2, "data.scale": self.scale}
        given |= {"model.intercept": self.fit_intercept, "window": self.window}
        step = self.step_size if learners.LEARNERS[self.learner].has_step_size else None
        names = tuple(map(str, range(classes))) if classes else None
        dense = self.n_features_in_ <= schema.WIDEST_ALWAYS_DENSE
        columns = schema.Schema(self.n_features_in_, classes=names, dense=dense)
        return live.Live(pipeline.Pipeline(columns, keys.Config.of(given), self.learner, step))

    def _learnt(self, learner: live.Live, features: Any, labels: Any, weights: Any) -> Self:
        learner.learn(features, labels, None if weights is None else np.asarray(weights))
        self.live_ = learner
        return self

    def _scores(self, features: Any) -> np.ndarray:
        validation.check_is_fitted(self)
        return self.live_.scores(self._checked(features, reset=False))


class OnlineClassifier(base.ClassifierMixin, _Online):
    """A linear classifier that learns from each row once, in order. NaN is a missing feature.

    Args:
        learner: A name that the command's `learners` takes.
        step_size: Its step size, if it has one. "auto" has none.
        loss: "logistic", or "hinge", which gives no probabilities.
        l2: The penalty on every sample.
        scale: "maxabs", "standard", "robust" or "none", from the rows so far.
        fit_intercept: Whether to append a constant 1.
        window: The number of samples over which performance matters, for "auto".

    Attributes:
        live_: The `rr.Live` learner, whose classes are indices into `classes_`.
    """

    def __init__(
        self,
        learner: str = "auto",
        *,
        step_size: float = 0.1,
        loss: str = "logistic",
        l2: float = 0.0,
        scale: str = "maxabs",
        fit_intercept: bool = True,
        window: int = 1000,
    ) -> None:
        self.learner, self.step_size, self.loss, self.l2 = learner, step_size, loss, l2
        self.scale, self.fit_intercept, self.window = scale, fit_intercept, window

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Starts afresh, and takes one pass."""
        self._start_afresh(sample_weight)
        return self._learn(X, y, None, sample_weight)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Goes on. The first call needs all the `classes`."""
        if not hasattr(self, "live_") and classes is None:
            raise errors.InputError("classes must be passed on the first call to partial_fit.")
        return self._learn(X, y, classes, sample_weight)

    def decision_function(self, X: Any) -> np.ndarray:
        """Each class's score; for two, the second's less the first's."""
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        return self.classes_[scores.argmax(axis=1)]

    @metaestimators.available_if(lambda self: self.loss == "logistic")
    def predict_proba(self, X: Any) -> np.ndarray:
        validation.check_is_fitted(self)
        return self.live_.predict_proba(self._checked(X, reset=False))

    def _learn(self, features: Any, labels: Any, classes: Any, weights: Any) -> Self:
        first = not hasattr(self, "live_")
        features, labels = self._checked(features, labels, reset=first)
        multiclass.check_classification_targets(labels)
        if first:
            self.classes_ = np.unique(labels if classes is None else classes)
            if len(self.classes_) < 2:
                raise errors.InputError("A classifier needs more than one class.")
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise errors.InputError(f"classes must stay {self.classes_.tolist()}, as at first.")
        if not (known := np.isin(labels, self.classes_)).all():
            raise errors.InputError(f"The label {labels[known.argmin()]} is not among the classes.")
        learner = self._started(len(self.classes_)) if first else self.live_
        return self._learnt(learner, features, np.searchsorted(self.classes_, labels), weights)


class OnlineRegressor(base.RegressorMixin, _Online):
    """As `OnlineClassifier`, for a number. `loss` is "squared", "huber", "pinball" or "poisson"."""

    def __init__(
        self,
        learner: str = "auto",
        *,
        step_size: float = 0.1,
        loss: str = "squared",
        l2: float = 0.0,
        scale: str = "maxabs",
        fit_intercept: bool = True,
        window: int = 1000,
    ) -> None:
        self.learner, self.step_size, self.loss, self.l2 = learner, step_size, loss, l2
        self.scale, self.fit_intercept, self.window = scale, fit_intercept, window

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Starts afresh, and takes one pass."""
        self._start_afresh(sample_weight)
        return self.partial_fit(X, y, sample_weight)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Goes on."""
        first = not hasattr(self, "live_")
        features, labels = self._checked(X, y, reset=first, y_numeric=True)
        return self._learnt(
            self._started(None) if first else self.live_, features, labels, sample_weight
        )

    def predict(self, X: Any) -> np.ndarray:
        validation.check_is_fitted(self)
        return self.live_.predict(self._checked(X, reset=False))
