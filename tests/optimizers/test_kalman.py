"""`kalman` against the textbook's information filter, and on hard streams."""

import jax
import numpy as np
import pytest
from scipy import special

import rolling_regret as rr
from tests import reference
from tests.cases import exhaustive


@pytest.mark.parametrize("classes", [None, exhaustive(2), 3])
def test_matches_the_information_filter(classes):
    rng = np.random.default_rng(0)
    features = rng.choice([-1.0, 1.0], (60, 3))  # Of size 1, so that its units are the textbook's.
    labels = rng.integers(0, classes, 60) if classes else features @ [1, 2, 0] + rng.normal(size=60)
    model = rr.Linear("logistic" if classes else "squared", 3, classes)
    unit = 2 * np.log(classes) / (1 - 1 / classes) if classes else 1
    weights = np.zeros(model.shape)
    size = 3 * (classes or 1)
    expected = []
    covariance = 0.01 * np.eye(size)
    for t, (z, y) in enumerate(zip(features, labels, strict=True), 1):
        now = unit / (1 + (8 / t) ** 4) if classes else 1  # A classifier's first steps are short.
        loss, gradient = reference.loss_and_gradient(model.loss, weights, z, y)
        p = special.softmax(weights @ z)
        bend = np.diag(p) - np.outer(p, p) if classes else np.eye(1)
        if classes:  # The floor under the curvature, along the slope.
            slope = p - np.eye(classes)[y]
            lack = 1 / (2 * loss) - slope @ bend @ slope / (slope @ slope) ** 2
            bend += max(lack, 0) * np.outer(slope, slope)
        information = np.linalg.inv(covariance + 1e-3 * np.eye(size))
        covariance = np.linalg.inv(information + now * np.kron(bend, np.outer(z, z)))
        weights = weights - now * (covariance @ gradient.ravel()).reshape(model.shape)
        expected.append(loss)
    with jax.enable_x64(True):
        result = rr.run(rr.kalman(1e-3, prior=0.01), model, (features, labels))
    np.testing.assert_allclose(result.losses, expected, rtol=1e-6)
    assert result.state.opt_state.form == ("full" if classes == 3 else "shared by the rows")


@pytest.mark.parametrize(
    ("loss", "drift", "millions"),
    [
        ("squared", 0.0, 1),
        exhaustive("squared", 0.0, 10),
        exhaustive("squared", 10.0, 10),
        exhaustive("logistic", 1e-7, 10),
    ],
)
def test_millions_of_samples_with_constant_duplicated_and_idle_columns(loss, drift, millions):
    rng = np.random.default_rng(0)
    count = 10**6
    x = rng.normal(size=count).astype(np.float32)
    features = np.column_stack([x, x, np.ones(count), np.full(count, 7), 0 * x]).astype(np.float32)
    noisy = x + rng.logistic(size=count)
    if loss == "squared":
        labels = noisy
        classes = None
        best = np.pi**2 / 6
    else:
        labels = noisy > 0
        classes = 2
        best = np.logaddexp(0, -x * np.sign(noisy)).mean()
    learner = rr.Learner(rr.kalman(drift), rr.Linear(loss, 5, classes))
    for _ in range(millions):
        losses = learner.update((features, labels)).losses
        covariance = np.float64(learner.state.opt_state.covariance)
        assert np.linalg.eigvalsh(covariance).min() > 0 and covariance.max() <= 1000.1
    assert losses.mean() < (4 if drift > 1 else 1.01) * best


def test_scaling_a_column_or_the_labels_changes_nothing():
    features, labels = reference.random_data(0, 300, 3)
    model = rr.Linear(rr.losses.Pinball(), 3)
    plain = rr.run(rr.kalman(1e-2), model, (features, labels)).losses
    scaled = rr.run(rr.kalman(1e-2), model, (features * [1024, 1, 1 / 64], 512 * labels)).losses
    np.testing.assert_allclose(scaled / 512, plain, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "domain", [rr.Ball(0.5), exhaustive(rr.Simplex()), exhaustive(rr.Box(0.3))]
)
def test_settles_on_the_domains_best_point_despite_correlated_features(domain):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(4000, 3)) @ [[1, 0.9, 0], [0, 0.3, 2], [0, 0, 1]]
    data = (features, features @ [2.0, -1.0, 0.3])
    model = rr.Linear("squared", 3)
    weights = np.float64(rr.run(rr.kalman(1e-7, domain), model, data).params)
    (best,) = reference.optima(model, data, 4000, domain)
    assert np.sum((features @ weights[0] - data[1]) ** 2) / 2 == pytest.approx(best, rel=0.01)


@pytest.mark.parametrize(
    ("width", "form"), [(60, "shared by the rows"), exhaustive(300, "diagonal")]
)
def test_the_cheaper_forms_learn_and_say_so(width, form):
    features, labels = (x[:3000] for x in reference.random_data(0, 6000, width, 3))
    result = rr.run(rr.kalman(1e-6, prior=0.1), rr.Linear("logistic", width, 3), (features, labels))
    assert result.state.opt_state.form == form
    assert np.mean(result.predictions[-500:] != labels[-500:]) < 0.3  # Guessing gets 0.67.
