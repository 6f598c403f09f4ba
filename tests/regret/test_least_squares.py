import fractions

import numpy as np
import pytest

import rolling_regret as rr
from tests import reference


def exact_optimum(features, labels, ridge):
    """By elimination in rational arithmetic."""
    rows = np.vectorize(fractions.Fraction)(np.column_stack([features, labels]).astype(object))
    gram = rows.T @ rows
    for k in range(len(gram) - 1):
        gram[k, k] += fractions.Fraction(ridge)
    for k in range(len(gram) - 1):
        if gram[k, k]:
            gram = gram - np.outer(gram[:, k], gram[k]) / gram[k, k]
    return float(gram[-1, -1]) / 2


def awkward(kind):
    features, labels = reference.random_data(0, 100, 5)
    features, time = np.round(features * 64) / 64, np.arange(100)
    features[:, 0] = 1
    if kind == "timestamp":
        features[:, 1], labels = 1.7e9 + time, labels + time
    elif kind == "level shift":
        features[:, 1] += 2**30 * (time > 45)
    elif kind == "unscaled":
        features *= [1, 2**30, 2**-30, 1, 1]
    elif kind == "constant, then moving":
        features[:55, 1], features[:70, 2], features[30:, 3] = 3, 0, 0
    elif kind == "dependent":
        features[:, 3] = features[:, 1] - 2 * features[:, 2]
        features[:60, 4] = features[:60, 1]
    elif kind == "outliers":
        features[50, 1:3], labels[20] = 2**27, 1e9
    elif kind == "label offset":
        labels += 1e7
    elif kind == "zeros":
        features[:50], labels[:45] = 0, 0
    return features, labels


KINDS = ["plain", "timestamp", "level shift", "unscaled", "constant, then moving", "dependent"]


@pytest.mark.parametrize("kind", [*KINDS, "outliers", "label offset", "zeros"])
@pytest.mark.parametrize(("window", "l2"), [(24, 0.0), (24, 0.25), (3, 0.0)])
def test_every_window_is_exact(kind, window, l2):
    features, labels = data = awkward(kind)
    regret = rr.window_regret(np.zeros(100), rr.Linear("squared", 5, l2=l2), data, window)
    windows = [slice(start, start + window) for start in range(101 - window)]
    expected = np.array([exact_optimum(features[w], labels[w], window * l2) for w in windows])
    assert regret.domain is None and regret.worst.converged
    assert (regret.lower <= -expected).all() and (-expected <= regret.upper).all()
    for found in (regret.lower, regret.upper):
        np.testing.assert_allclose(-found, expected, rtol=2e-6, atol=1e-7)


@pytest.mark.parametrize(("count", "window"), [(9, 1), (9, 9), (110_000, 100_000)])
def test_extreme_windows(count, window):
    features, labels = data = reference.random_data(1, count, 2)
    regret = rr.window_regret(np.zeros(count), rr.Linear("squared", 2), data, window)
    for start in (0, (count - window) // 2, count - window):
        x, y = features[start : start + window], labels[start : start + window]
        residual = y - x @ np.linalg.lstsq(x, y)[0]
        assert -regret.upper[start] == pytest.approx(residual @ residual / 2, rel=1e-8, abs=1e-12)
