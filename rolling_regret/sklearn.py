"""The learners as scikit-learn estimators. They need the `sklearn` extra."""

from typing import Any, Self

import numpy as np
from sklearn import base, utils
from sklearn.utils import metaestimators, multiclass, validation

from rolling_regret._core import chunks, errors
from rolling_regret.config import keys
from rolling_regret.data import label_ranges, schema
from rolling_regret.pipeline import learners
from rolling_regret.pipeline import scale as scaling
from rolling_regret.serving import live, pipeline

__all__ = ["OnlineClassifier", "OnlineRegressor"]

_FIT_STEPS, _FEWEST_PASSES, _MOST_PASSES = 5000, 2, 50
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
    max_iter: int | None
    random_state: Any
    live_: live.Live
    _settings: dict[str, Any]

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

    def _started(
        self, labels: np.ndarray, weights: np.ndarray | None, classes: int | None
    ) -> live.Live:
        errors.check_choice("learner", self.learner, learners.LEARNERS)
        errors.check_choice("scale", self.scale, scaling.SCALES)
        errors.check_count("window", self.window)
        given = {"model.loss": self.loss, "model.l2": self.l2, "data.scale": self.scale}
        given |= {
            "model.intercept": self.fit_intercept,
            "window": self.window,
            "data.clip_labels": True,
        }
        step = self.step_size if learners.LEARNERS[self.learner].has_step_size else None
        columns = schema.Schema.of_array(
            self.n_features_in_,
            classes=tuple(map(str, range(classes))) if classes else None,
            first_ranges=label_ranges.first_ranges(None if classes else labels, weights)
            if weights is None or weights.any()
            else (),
        )
        return live.Live(pipeline.Pipeline(columns, keys.Config.of(given), self.learner, step))

    def _learnt(
        self, features: Any, labels: Any, weights: Any, classes: int | None, repeats: bool
    ) -> Self:
        count, settings = len(labels), self.get_params()
        chunk = chunks.of(features, labels, chunks.checked_weights(weights, count))
        passes = (
            min(max(_FIT_STEPS // count, _FEWEST_PASSES), _MOST_PASSES)
            if self.max_iter is None
            else self.max_iter
        )
        errors.check_count("max_iter", passes)
        order = utils.check_random_state(self.random_state).permutation
        parts = (chunks.sliced(chunk, order(count)) for _ in range(passes)) if repeats else [chunk]
        del settings["max_iter"], settings["random_state"]
        if (learner := getattr(self, "live_", None)) and settings != self._settings:
            changed = [name for name in settings if settings[name] != self._settings[name]]
            raise errors.InputError(
                f"{errors.listing(changed)} cannot change between calls of partial_fit. Call fit, "
                "or clone the estimator, to start afresh."
            )
        for part in parts:
            learner = learner or self._started(*chunks.parts(part)[1:], classes)
            learner.learn(*part)
        assert learner
        self.live_, self.n_iter_, self._settings = learner, passes if repeats else 1, settings
        return self

    def _scores(self, features: Any) -> np.ndarray:
        validation.check_is_fitted(self)
        return self.live_.scores(self._checked(features, reset=False))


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
        random_state: Any = 0,
    ) -> None:
        self.learner, self.step_size, self.loss, self.l2 = learner, step_size, loss, l2
        self.scale, self.fit_intercept, self.window = scale, fit_intercept, window
        self.max_iter, self.random_state = max_iter, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Starts afresh, and takes several passes, each in a random order."""
        self._start_afresh(sample_weight)
        return self._learn(X, y, None, sample_weight, repeats=True)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Goes on, with one pass in the rows' order. The first call needs all the `classes`."""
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

    def _learn(
        self, features: Any, labels: Any, classes: Any, weights: Any, repeats: bool = False
    ) -> Self:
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
        labels = np.searchsorted(self.classes_, labels)
        return self._learnt(features, labels, weights, len(self.classes_), repeats)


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
        random_state: Any = 0,
    ) -> None:
        self.learner, self.step_size, self.loss, self.l2 = learner, step_size, loss, l2
        self.scale, self.fit_intercept, self.window = scale, fit_intercept, window
        self.max_iter, self.random_state = max_iter, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Starts afresh, and takes several passes, each in a random order."""
        self._start_afresh(sample_weight)
        features, labels = self._checked(X, y, reset=True, y_numeric=True)
        return self._learnt(features, labels, sample_weight, None, repeats=True)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Goes on, with one pass in the rows' order."""
        first = not hasattr(self, "live_")
        features, labels = self._checked(X, y, reset=first, y_numeric=True)
        return self._learnt(features, labels, sample_weight, None, repeats=False)

    def predict(self, X: Any) -> np.ndarray:
        validation.check_is_fitted(self)
        return self.live_.predict(self._checked(X, reset=False))
