"""Made-up streams. Each function returns a sampler: `(rng, times) -> chunk`."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks

Sampler: TypeAlias = Callable[[np.random.Generator, np.ndarray], chunks.Chunk]

DRIFT_CLASSES = 3
_NOISE = 0.1
_ENTRIES_PER_ROW = 64
_VOLATILITY, _LEAD = 0.02, 0.002  # Of the logarithm of a price, per sample.


def drift(seed: int, width: int, period: int, *, kind: str, classes: bool) -> Sampler:
    """Gaussian features, labelled by a noisy linear concept that changes every `period` samples.

    "abrupt" jumps to a new concept, "gradual" turns smoothly towards it, and "recurring" cycles
    through three.
    """
    shape = (DRIFT_CLASSES if classes else 1, width)

    def concept(epoch: int) -> np.ndarray:
        index = epoch % 3 if kind == "recurring" else epoch
        return np.random.default_rng([seed, index, 1]).normal(size=shape) / np.sqrt(width)

    def sample(rng: np.random.Generator, times: np.ndarray) -> chunks.Chunk:
        features = rng.normal(size=(len(times), width))
        scores = _NOISE * rng.normal(size=(len(times), shape[0]))
        epochs, places = np.divmod(times, period)
        turned = (kind == "gradual") * places[:, None] / period * np.pi / 2
        for epoch in np.unique(epochs).tolist():
            rows = epochs == epoch
            scores[rows] += np.cos(turned[rows]) * (features[rows] @ concept(epoch).T)
            scores[rows] += np.sin(turned[rows]) * (features[rows] @ concept(epoch + 1).T)
        return features, scores.argmax(axis=1).astype(np.int32) if classes else scores[:, 0]

    return sample


def heavy_tails(seed: int, width: int, period: int) -> Sampler:
    """Abruptly drifting regression, plus Student's t noise with 1.5 degrees of freedom."""
    clean = drift(seed, width, period, kind="abrupt", classes=False)

    def sample(rng: np.random.Generator, times: np.ndarray) -> chunks.Chunk:
        features, labels = clean(rng, times)
        return features, labels + _NOISE * rng.standard_t(1.5, len(times))

    return sample


def teacher(seed: int, width: int, period: int) -> Sampler:
    """Assumption 2: bounded features, labelled by a fixed network's expected output, rho = 1/2."""
    del period
    weights = np.random.default_rng([seed, 0, 1])
    outer, inner = weights.normal(size=8) / np.sqrt(8), weights.normal(size=(8, width))

    def sample(rng: np.random.Generator, times: np.ndarray) -> chunks.Chunk:
        features = rng.uniform(-1, 1, (len(times), width))
        return features, 0.5 * features @ (outer @ inner)

    return sample


def adversary(seed: int, width: int, period: int, *, kind: str) -> Sampler:
    """Slopes for the linear loss, on features that are all 1.

    "alternating" changes sign at every step, and "flip" once, at `period`. "cycle" is one slope of
    40 and twenty of -1, on which Adam fails.
    """
    del seed

    def sample(rng: np.random.Generator, times: np.ndarray) -> chunks.Chunk:
        if kind == "cycle":
            slopes = np.where(times % 21 == 0, 40.0, -1.0)
        else:
            slopes = np.where(
                times % 2 == 0 if kind == "alternating" else times < period, 1.0, -1.0
            )
        return np.ones((len(times), width)), slopes

    return sample


def prices(seed: int, width: int, period: int) -> Sampler:
    """Log-normal price ratios, and labels of 0. Every `period` samples, another asset leads."""

    def sample(rng: np.random.Generator, times: np.ndarray) -> chunks.Chunk:
        logarithms = _VOLATILITY * rng.normal(size=(len(times), width)) - _VOLATILITY**2 / 2
        logarithms[np.arange(len(times)), (seed + times // period) % width] += _LEAD
        return np.exp(logarithms), np.zeros(len(times))

    return sample


def targeting(seed: int, width: int, period: int, *, label: int = 1) -> Sampler:
    """Sparse binary rows with a long tail of rare features, and one of many three-class labels.

    Each row has one feature from each of 64 ranges. All labels share the same rows.
    """
    del period
    weights = np.random.default_rng([seed, label, 1]).normal(size=(3, width)).astype(np.float32)
    entries = min(_ENTRIES_PER_ROW, width)
    stretch = width // entries

    def sample(rng: np.random.Generator, times: np.ndarray) -> chunks.Chunk:
        ranks = (stretch * rng.random((len(times), entries), np.float32) ** 3).astype(np.int32)
        columns = np.minimum(ranks, stretch - 1) + stretch * np.arange(entries, dtype=np.int32)
        indptr = np.arange(0, columns.size + 1, entries, dtype=np.int32)
        values = np.ones(columns.size, np.float32)
        features = sparse.csr_array((values, columns.ravel(), indptr), shape=(len(times), width))
        scores = 3 * (features @ weights.T) / np.sqrt(entries) + rng.gumbel(size=(len(times), 3))
        return features, scores.argmax(axis=1).astype(np.int32)

    return sample
