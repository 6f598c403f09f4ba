import numpy as np
import pytest
from river import compat, datasets, evaluate, metrics
from sklearn import pipeline, preprocessing
from sklearn.utils import estimator_checks

import rolling_regret as rr
from rolling_regret import sklearn
from tests import reference
from tests.cases import product

ESTIMATORS = sklearn.OnlineClassifier, sklearn.OnlineRegressor


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    ("kind", "learner"),
    product(ESTIMATORS, ["ogd", "auto"], usual=[(sklearn.OnlineRegressor, "ogd")]),
)
def test_estimator_checks(kind, learner):
    estimator_checks.check_estimator(
        kind(learner), expected_failed_checks=sklearn.EXPECTED_FAILED_CHECKS
    )


def test_partial_fits_take_the_librarys_steps_also_in_a_pipeline():
    features, labels = reference.random_data(0, 200, 3, classes=3)
    weights, names = np.linspace(0, 2, 200), np.array(list("abc"))
    expected = rr.run(rr.ogd(0.1), rr.Linear("logistic", 3, 3), (features, labels, weights)).params
    model = sklearn.OnlineClassifier("ogd", scale="none", fit_intercept=False)
    for rows in np.split(np.arange(200), [1, 5]):
        model.partial_fit(features[rows], names[labels[rows]], names, weights[rows])
    np.testing.assert_allclose(model.decision_function(features), features @ expected.T, atol=1e-4)
    chain = pipeline.make_pipeline(preprocessing.FunctionTransformer(), model)
    chain.set_params(onlineclassifier__max_iter=1)
    chain.fit(features, names[labels], onlineclassifier__sample_weight=weights)
    order = np.random.RandomState(0).permutation(200)
    shuffled = features[order], labels[order], weights[order]
    expected = rr.run(rr.ogd(0.1), rr.Linear("logistic", 3, 3), shuffled).params
    assert (chain.predict(features) == names[(features @ expected.T).argmax(axis=1)]).all()


@pytest.mark.exhaustive
def test_river_can_evaluate_them():
    model = compat.convert_sklearn_to_river(
        sklearn.OnlineClassifier("kalman", step_size=1e-4), [False, True]
    )
    assert (
        evaluate.progressive_val_score(
            datasets.Phishing().take(400), model, metrics.Accuracy()
        ).get()
        > 0.8
    )
    model = compat.convert_sklearn_to_river(sklearn.OnlineRegressor("kalman"))
    assert (
        evaluate.progressive_val_score(
            datasets.TrumpApproval().take(300), model, metrics.MAE()
        ).get()
        < 2
    )
