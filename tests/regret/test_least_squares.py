import fractions

import numpy as np
import pytest

import rolling_regret as rr
from tests import reference
from tests.cases import exhaustive, product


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
    elif kind == "microseconds":
        features[:, 1], labels = 1.7e15 + time, labels + time
    elif kind == "sines beside indicators":
        features[:, 1], features[:, 2] = time % 3 == 0, time % 3 > 0
        features[:, 3] = np.sin(time * np.pi / 5) + 1e-20 * (time % 5 == 1)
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
KINDS += ["sines beside indicators", "outliers", "label offset", "zeros"]


SETTINGS = {"free": (24, 0.0), "ridge": (24, 0.25), "short": (3, 0.0)}
USUAL = [(kind, "free") for kind in KINDS] + [("timestamp", "ridge"), ("dependent", "ridge")]
USUAL += [("plain", "short"), ("zeros", "short")]


@pytest.mark.parametrize(("kind", "setting"), product(KINDS, SETTINGS, usual=USUAL))
def test_every_window_is_exact(kind, setting):
    window, l2 = SETTINGS[setting]
    features, labels = data = awkward(kind)
    regret = rr.window_regret(np.zeros(100), rr.Linear("squared", 5, l2=l2), data, window)
    windows = [slice(start, start + window) for start in range(101 - window)]
    expected = np.array([exact_optimum(features[w], labels[w], window * l2) for w in windows])
    assert regret.domain is None and regret.worst.converged
    assert (regret.lower <= -expected).all() and (-expected <= regret.upper).all()
    for found in (regret.lower, regret.upper):
        np.testing.assert_allclose(-found, expected, rtol=2e-6, atol=1e-7)


def test_a_column_that_varies_only_in_its_last_bits():
    features, labels = data = awkward("microseconds")
    regret = rr.window_regret(np.zeros(100), rr.Linear("squared", 5), data, 24)
    expected = [exact_optimum(features[x : x + 24], labels[x : x + 24], 0) for x in range(77)]
    assert (-regret.upper <= expected).all() and (expected <= -regret.lower).all()
    assert regret.worst.converged


@pytest.mark.parametrize("l2", [0.0, 0.25])
@pytest.mark.parametrize(
    ("fill", "converges"),
    [(1e6, True), (1e12, True), (1e15, False), (1e20, False), (9.97e36, False), (1e160, False)],
)
@pytest.mark.filterwarnings("ignore:The regret of the worst window is valid but wider")
def test_a_fill_value_widens_its_own_windows_and_none_misses(fill, converges, l2):
    features, labels = data = awkward("plain")
    features[50, 1:3] = fill
    regret = rr.window_regret(np.zeros(100), rr.Linear("squared", 5, l2=l2), data, 24)
    windows = [slice(start, start + 24) for start in range(77)]
    expected = np.array([exact_optimum(features[w], labels[w], 24 * l2) for w in windows])
    assert (regret.lower <= -expected).all() and (-expected <= regret.upper).all()
    clean = np.r_[:27, 51:77]
    np.testing.assert_allclose(-regret.upper[clean], expected[clean], rtol=2e-6)
    assert regret.worst.converged == converges
    if converges:
        assert regret.worst.lower == pytest.approx(-expected.min(), rel=0.01)
    else:
        assert "remove huge outliers" in regret.message


@pytest.mark.parametrize(
    ("count", "window"), [(9, 1), exhaustive(9, 9), exhaustive(110_000, 100_000)]
)
def test_extreme_windows(count, window):
    features, labels = data = reference.random_data(1, count, 2)
    regret = rr.window_regret(np.zeros(count), rr.Linear("squared", 2), data, window)
    for start in (0, (count - window) // 2, count - window):
        x, y = features[start : start + window], labels[start : start + window]
        residual = y - x @ np.linalg.lstsq(x, y)[0]
        assert -regret.upper[start] == pytest.approx(residual @ residual / 2, rel=1e-8, abs=1e-12)
