"""The endless, seeded streams. Each is made by a sampler: `(rng, times) -> chunk`."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.data import digits
from rolling_regret.data.batch import Batch, skip_rows
from rolling_regret.data.schema import Schema
from rolling_regret.data.source import Source

Sampler: TypeAlias = Callable[[np.random.Generator, np.ndarray], chunks.Chunk]

DRIFT_CLASSES = 3
_NOISE = 0.1
_ENTRIES_PER_ROW = 64
_VOLATILITY, _LEAD = 0.02, 0.002  # Of the logarithm of a price, per sample.
# Each block has its own random numbers, so a stream can start anywhere at no cost.
_BLOCK = 2048


def drift(seed: int, width: int, period: int, *, kind: str, classes: bool) -> Sampler:
    """Gaussian features, labelled by a noisy linear concept that changes every `period` samples.

    "abrupt" jumps to a new concept, "gradual" turns smoothly towards it, and "recurring" cycles
    through three.
    """

    def sample(rng: np.random.Generator, times: np.ndarray) -> chunks.Chunk:
        features = rng.normal(size=(len(times), width))
        scores = _NOISE * rng.normal(size=(len(times), DRIFT_CLASSES if classes else 1))
        for rows, share, concept in _concepts(seed, width, period, times, kind, classes):
            scores[rows] += share * (features[rows] @ concept.T)
        return features, scores.argmax(axis=1).astype(np.int32) if classes else scores[:, 0]

    return sample


def drift_truth(
    seed: int, width: int, period: int, times: np.ndarray, *, kind: str, classes: bool
) -> np.ndarray:
    weights = np.zeros((len(times), DRIFT_CLASSES if classes else 1, width))
    for rows, share, concept in _concepts(seed, width, period, times, kind, classes):
        weights[rows] += share[..., None] * concept
    return weights


def _concepts(
    seed: int, width: int, period: int, times: np.ndarray, kind: str, classes: bool
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Each concept, with the times that it has a share in."""
    shape, (epochs, places) = (DRIFT_CLASSES if classes else 1, width), np.divmod(times, period)
    turned = (kind == "gradual") * places[:, None] / period * np.pi / 2
    for epoch in np.unique(epochs).tolist():
        rows = epochs == epoch
        for index, share in ((epoch, np.cos), (epoch + 1, np.sin)):
            rng = np.random.default_rng([seed, index % 3 if kind == "recurring" else index, 1])
            yield rows, share(turned[rows]), rng.normal(size=shape) / np.sqrt(width)


def heavy_tails(seed: int, width: int, period: int) -> Sampler:
    """Abruptly drifting regression, plus Student's t noise with 1.5 degrees of freedom."""
    clean = drift(seed, width, period, kind="abrupt", classes=False)

    def sample(rng: np.random.Generator, times: np.ndarray) -> chunks.Chunk:
        features, labels = clean(rng, times)
        return features, labels + _NOISE * rng.standard_t(1.5, len(times))

    return sample


def teacher(seed: int, width: int, period: int) -> Sampler:
    """Assumption 2: bounded features, labelled by a fixed network's expected output, rho = 1/2."""
    ((weights,),) = teacher_truth(seed, width, period, np.zeros(1))

    def sample(rng: np.random.Generator, times: np.ndarray) -> chunks.Chunk:
        features = rng.uniform(-1, 1, (len(times), width))
        return features, features @ weights

    return sample


def teacher_truth(seed: int, width: int, period: int, times: np.ndarray) -> np.ndarray:
    del period
    rng = np.random.default_rng([seed, 0, 1])
    outer, inner = rng.normal(size=8) / np.sqrt(8), rng.normal(size=(8, width))
    return np.tile(0.5 * (outer @ inner), (len(times), 1, 1))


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


class Generator(NamedTuple):
    """A stream's title, its `sampler(seed, width, period)`, and the defaults that suit it."""

    title: str
    sampler: Callable[..., Sampler]
    width: int
    classes: int | None = None
    loss: str = "squared"
    truth: Callable[..., np.ndarray] | None = None


def _digits(seed: int, width: int, period: int) -> Sampler:
    if width != digits.PIXELS:
        raise errors.InputError(f"The digits have {digits.PIXELS} features, not {width}.")
    return digits.sampler(seed)


GENERATORS = {
    "digits": Generator("MNIST8M-like digits", _digits, digits.PIXELS, 10, "hinge"),
    "teacher": Generator("generated teacher network", teacher, 4, truth=teacher_truth),
    "heavy_tails": Generator(
        "generated heavy tails",
        heavy_tails,
        10,
        truth=partial(drift_truth, kind="abrupt", classes=False),
    ),
    "prices": Generator("generated price ratios", prices, 5, loss="log_wealth"),
    "targeting": Generator("generated sparse stand-in", targeting, 13_346, 3, "hinge"),
}
for _kind in ("abrupt", "gradual", "recurring"):
    _title, _drift = f"generated {_kind} drift", partial(drift, kind=_kind)
    _truth = partial(drift_truth, kind=_kind)
    GENERATORS[f"{_kind}_regression"] = Generator(
        _title, partial(_drift, classes=False), 10, truth=partial(_truth, classes=False)
    )
    GENERATORS[f"{_kind}_classes"] = Generator(
        _title,
        partial(_drift, classes=True),
        10,
        DRIFT_CLASSES,
        "hinge",
        partial(_truth, classes=True),
    )
for _kind in ("alternating", "flip", "cycle"):
    _slopes = partial(adversary, kind=_kind)
    GENERATORS[_kind] = Generator(f"generated {_kind} slopes", _slopes, 1, loss="linear")


def open_source(
    name: str, seed: int, num_features: int | None, period: int, target: int | None
) -> Source:
    """Opens a generator as an endless source. `rr.streams.generate` describes the arguments."""
    errors.check_choice("The generator", name, GENERATORS)
    generator = GENERATORS[name]
    width = generator.width if num_features is None else num_features
    errors.check_count("seed", seed, least=0)
    errors.check_count("num_features", width)
    errors.check_count("period", period)
    if target is not None:
        errors.check_count("target", target)
        if name != "targeting":
            raise errors.InputError(f"The {name} stream has one label, so target does not apply.")
    sample = generator.sampler(seed, width, period, **({"label": target} if target else {}))

    def batches_from(start: int) -> Iterator[Batch]:
        blocks = (
            sample(np.random.default_rng([seed, block]), block * _BLOCK + np.arange(_BLOCK))
            for block in itertools.count(start // _BLOCK)
        )
        return skip_rows(map(Batch.from_chunk, blocks), start % _BLOCK)

    classes = tuple(map(str, range(generator.classes))) if generator.classes else None
    truth = generator.truth and partial(generator.truth, seed, width, period)
    schema = Schema.of_array(width, classes)
    return Source(generator.title, schema, None, batches_from, truth=truth)
