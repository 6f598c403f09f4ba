"""The embedded stream: 5,000 real MNIST digits, deformed on the fly in the manner of MNIST8M.

Each pass visits the images in a new random order, and the first pass leaves them as they are.
Later, an image is its source plus two smooth random fields times its two spatial derivatives,
clipped, and shifted by up to a pixel. Integer arithmetic makes that quick, and the same everywhere.
"""

import functools
import importlib.resources
import lzma
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rolling_regret._core import chunks

IMAGES = 5000
_SIDE = 28
PIXELS = _SIDE * _SIDE
_MARGIN = _SIDE + 1  # The largest shift, in flattened pixels.
_FIELDS = 1024
_FIELD_BITS = 6  # Fields count in 64ths of a pixel.
_FIELD_DEVIATION = 0.7  # In pixels.
_FIELD_SMOOTHNESS = 4.0
_BATCH = 128  # So many samples' intermediate arrays stay in the cache.


class _Digits(NamedTuple):
    """The images and their two derivatives, each indexed by image and shift; and the labels."""

    images: np.ndarray
    across: np.ndarray
    down: np.ndarray
    labels: np.ndarray


def make_sampler(seed: int) -> Callable[[np.random.Generator, np.ndarray], chunks.Chunk]:
    """Makes a function from random numbers and positions in the stream to those samples."""
    digits = _load()
    fields = _make_fields()

    @functools.lru_cache(maxsize=2)
    def shuffle_epoch(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch, 1]).permutation(IMAGES)

    def sample(rng: np.random.Generator, times: np.ndarray) -> chunks.Chunk:
        epochs, positions = np.divmod(times, IMAGES)
        source = np.concatenate(
            [shuffle_epoch(e)[positions[epochs == e]] for e in np.unique(epochs).tolist()]
        )
        deformed = epochs > 0
        shift = _MARGIN + deformed * (rng.integers(-1, 2, (len(times), 2)) @ [_SIDE, 1])
        chosen = deformed * rng.integers(1, _FIELDS, (2, len(times)))
        result = chunks.aligned_empty((len(times), PIXELS), np.float32)
        for first in range(0, len(times), _BATCH):
            part = slice(first, first + _BATCH)
            picked: tuple[np.ndarray, np.ndarray] = source[part], shift[part]
            pixels = digits.across[picked] * fields[chosen[0, part]]
            pixels += digits.down[picked] * fields[chosen[1, part]]
            pixels >>= _FIELD_BITS
            pixels += digits.images[picked]
            np.clip(pixels, np.int16(0), np.int16(255), out=pixels)
            np.multiply(pixels, np.float32(1 / 255), out=result[part])
        return result, digits.labels[source]

    return sample


@functools.cache
def _load() -> _Digits:
    """Unpacks the embedded digits."""
    packed = importlib.resources.files(__package__).joinpath("mnist/digits.xz").read_bytes()
    raw = np.frombuffer(lzma.decompress(packed), np.uint8)
    images = raw[:-IMAGES].reshape(IMAGES, _SIDE, _SIDE).astype(np.int16)
    framed = np.pad(images, ((0, 0), (1, 1), (1, 1)))
    across = (framed[:, 1:-1, 2:] - framed[:, 1:-1, :-2]) // 2
    down = (framed[:, 2:, 1:-1] - framed[:, :-2, 1:-1]) // 2
    labels = raw[-IMAGES:].astype(np.int32)
    return _Digits(_view_shifts(images), _view_shifts(across), _view_shifts(down), labels)


def _view_shifts(images: np.ndarray) -> np.ndarray:
    """Views each flattened image at every shift. That wraps the outermost, mostly blank, column."""
    padded = np.pad(images.reshape(IMAGES, -1), ((0, 0), (_MARGIN, _MARGIN)))
    return np.lib.stride_tricks.sliding_window_view(padded, PIXELS, axis=1)


@functools.cache
def _make_fields() -> np.ndarray:
    """Makes a bank of smooth displacements. The first is zero."""
    offsets = np.subtract.outer(np.arange(_SIDE), np.arange(-12, _SIDE + 12))
    blur = np.exp(-0.5 * (offsets / _FIELD_SMOOTHNESS) ** 2)
    smooth = blur @ np.random.default_rng(0).normal(size=(_FIELDS, *[blur.shape[1]] * 2)) @ blur.T
    smooth *= _FIELD_DEVIATION / smooth.std() * 2**_FIELD_BITS
    smooth[0] = 0
    return np.clip(smooth.round(), -127, 127).astype(np.int16).reshape(_FIELDS, -1)
