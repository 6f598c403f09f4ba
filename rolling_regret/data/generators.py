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
_VOLATILITY = 0.02  # Of the logarithm of a price, per sample.
_LEAD = 0.002  # What the leading asset adds to that logarithm.
# Each block has its own random numbers, so a stream can start anywhere at no cost.
_BLOCK = 2048


def make_drift(seed: int, width: int, period: int, *, kind: str, classes: bool) -> Sampler:
    """Samples Gaussian features, labelled by a noisy linear concept that changes each `period`.

    "abrupt" jumps to a new concept, "gradual" turns smoothly towards it, and "recurring" cycles
    through three. "stationary" keeps its first.
    """

    def sample(rng: np.random.Generator, times: np.ndarray) -> chunks.Chunk:
        features = rng.normal(size=(len(times), width))
        scores = _NOISE * rng.normal(size=(len(times), DRIFT_CLASSES if classes else 1))
        for rows, share, concept in _mix_concepts(seed, width, period, times, kind, classes):
            scores[rows] += share * (features[rows] @ concept.T)
        if classes:
            return features, scores.argmax(axis=1).astype(np.int32)
        return features, scores[:, 0]

    return sample


def compute_drift_truth(
    seed: int, width: int, period: int, times: np.ndarray, *, kind: str, classes: bool
) -> np.ndarray:
    """Computes the weights behind the labels at these times, `(times, rows, width)`."""
    weights = np.zeros((len(times), DRIFT_CLASSES if classes else 1, width))
    for rows, share, concept in _mix_concepts(seed, width, period, times, kind, classes):
        weights[rows] += share[..., None] * concept
    return weights


def _mix_concepts(
    seed: int, width: int, period: int, times: np.ndarray, kind: str, classes: bool
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yields each concept after a mask of the times that it applies to, and its share in them."""
    shape = (DRIFT_CLASSES if classes else 1, width)
    epochs, positions = np.divmod(times, period)
    if kind == "stationary":
        epochs = np.zeros_like(epochs)
    angles = np.zeros((len(times), 1))
    if kind == "gradual":
        angles = positions[:, None] / period * np.pi / 2
    for epoch in np.unique(epochs).tolist():
        rows = epochs == epoch
        for index, share in ((epoch, np.cos), (epoch + 1, np.sin)):
            rng = np.random.default_rng([seed, index % 3 if kind == "recurring" else index, 1])
            yield rows, share(angles[rows]), rng.normal(size=shape) / np.sqrt(width)


def make_heavy_tails(seed: int, width: int, period: int) -> Sampler:
    """Samples abruptly drifting regression, plus Student's t noise with 1.5 degrees of freedom."""
    clean = make_drift(seed, width, period, kind="abrupt", classes=False)

    def sample(rng: np.random.Generator, times: np.ndarray) -> chunks.Chunk:
        features, labels = clean(rng, times)
        return features, labels + _NOISE * rng.standard_t(1.5, len(times))

    return sample


def make_teacher(seed: int, width: int, period: int) -> Sampler:
    """Samples Assumption 2: bounded features, and a fixed network's expected output, rho = 1/2."""
    ((weights,),) = compute_teacher_truth(seed, width, period, np.zeros(1))

    def sample(rng: np.random.Generator, times: np.ndarray) -> chunks.Chunk:
        features = rng.uniform(-1, 1, (len(times), width))
        return features, features @ weights

    return sample


def compute_teacher_truth(seed: int, width: int, period: int, times: np.ndarray) -> np.ndarray:
    """Computes the linear weights of the network's expected output, `(times, 1, width)`."""
    del period
    rng = np.random.default_rng([seed, 0, 1])
    outer = rng.normal(size=8) / np.sqrt(8)
    inner = rng.normal(size=(8, width))
    return np.tile(0.5 * (outer @ inner), (len(times), 1, 1))


def make_adversary(seed: int, width: int, period: int, *, kind: str) -> Sampler:
    """Samples slopes for the linear loss, on features that are all 1.

    "alternating" changes sign at every step, and "flip" once, at `period`. "cycle" is one slope of
    40 and twenty of -1, on which Adam fails.
    """
    del seed

    def sample(rng: np.random.Generator, times: np.ndarray) -> chunks.Chunk:
        if kind == "cycle":
            slopes = np.where(times % 21 == 0, 40.0, -1.0)
        elif kind == "alternating":
            slopes = np.where(times % 2 == 0, 1.0, -1.0)
        else:
            slopes = np.where(times < period, 1.0, -1.0)
        return np.ones((len(times), width)), slopes

    return sample


def make_prices(seed: int, width: int, period: int) -> Sampler:
    """Samples log-normal price ratios, and labels of 0. Each `period`, another asset leads."""

    def sample(rng: np.random.Generator, times: np.ndarray) -> chunks.Chunk:
        logarithms = _VOLATILITY * rng.normal(size=(len(times), width)) - _VOLATILITY**2 / 2
        logarithms[np.arange(len(times)), (seed + times // period) % width] += _LEAD
        return np.exp(logarithms), np.zeros(len(times))

    return sample


def make_targeting(seed: int, width: int, period: int, *, label: int = 1) -> Sampler:
    """Samples sparse binary rows with a long tail of rare features, and a label of three classes.

    Each row has one feature from each of 64 ranges. There are many labels, which share the rows.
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


def _make_digits(seed: int, width: int, period: int) -> Sampler:
    if width != digits.PIXELS:
        raise errors.InputError(f"The digits have {digits.PIXELS} features, not {width}.")
    return digits.make_sampler(seed)


def _describe_drift(kind: str, classes: bool) -> Generator:
    generator = Generator(
        f"generated {kind} drift",
        partial(make_drift, kind=kind, classes=classes),
        width=10,
        truth=partial(compute_drift_truth, kind=kind, classes=classes),
    )
    if classes:
        return generator._replace(classes=DRIFT_CLASSES, loss="hinge")
    return generator


GENERATORS = {
    "digits": Generator("MNIST8M-like digits", _make_digits, digits.PIXELS, 10, "hinge"),
    "teacher": Generator("generated teacher network", make_teacher, 4, truth=compute_teacher_truth),
    "heavy_tails": Generator(
        "generated heavy tails",
        make_heavy_tails,
        10,
        truth=partial(compute_drift_truth, kind="abrupt", classes=False),
    ),
    "prices": Generator("generated price ratios", make_prices, 5, loss="log_wealth"),
    "targeting": Generator("generated sparse stand-in", make_targeting, 13_346, 3, "hinge"),
}
for _kind in ("abrupt", "gradual", "recurring"):
    GENERATORS[f"{_kind}_regression"] = _describe_drift(_kind, classes=False)
    GENERATORS[f"{_kind}_classes"] = _describe_drift(_kind, classes=True)
GENERATORS["stationary_regression"] = _describe_drift("stationary", classes=False)._replace(
    title="generated stationary regression"
)
for _kind in ("alternating", "flip", "cycle"):
    _slopes = partial(make_adversary, kind=_kind)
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
    extra = {"label": target} if target else {}
    sample = generator.sampler(seed, width, period, **extra)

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
