"""Random streams to start from, and random edits of a stream, which need no derivative.

All work on controls: `(samples, columns)`, from -1 to 1. Lengths and sizes are drawn on a
logarithmic scale, since nothing is known of the scales on which an optimizer works.
"""

import numpy as np

_MIN_SIZE = 1e-3
_MAX_PERIOD = 32


def draw_pattern(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """Draws values that are each held for a while, and that may repeat with a short period."""
    length, width = shape
    count = length
    if rng.random() < 0.5:
        count = 1 + _draw_length(rng, _MAX_PERIOD)
    columns = width if rng.random() < 0.5 else 1
    values = np.sign(rng.random((count, columns)) - 0.5)
    is_small = rng.random(values.shape) < rng.uniform(-1, 1)
    values[is_small] *= _draw_size(rng)
    hold = 1 if rng.random() < 0.5 else _draw_length(rng, length)
    rows = (np.arange(length) + rng.integers(hold)) // hold % count
    return np.broadcast_to(values[rows], shape)


def draw_start(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """Draws a stream of two patterns: one to lead the learner somewhere, and one to exploit it."""
    length, _ = shape
    is_early = np.arange(length)[:, None] < rng.integers(length)
    return np.where(is_early, draw_pattern(rng, shape), draw_pattern(rng, shape))


def edit(rng: np.random.Generator, controls: np.ndarray) -> np.ndarray:
    """Returns a copy in which one random move has changed a stretch of one column, or of all."""
    length, width = controls.shape
    size = _draw_length(rng, 2 * length)
    first = rng.integers(1 - size, length)  # A stretch may overhang, so the ends get their share.
    rows = slice(max(first, 0), first + size)
    columns = slice(None) if rng.random() < 0.5 else rng.integers(width)
    move = _MOVES[rng.integers(len(_MOVES))]
    edited = controls.copy()
    edited[rows, columns] = move(rng, controls[rows])[:, columns]
    return np.clip(edited, -1, 1)


def _replace(rng: np.random.Generator, stretch: np.ndarray) -> np.ndarray:
    length, width = stretch.shape
    return draw_pattern(rng, (length, width))


def _negate(rng: np.random.Generator, stretch: np.ndarray) -> np.ndarray:
    del rng
    return -stretch


def _rescale(rng: np.random.Generator, stretch: np.ndarray) -> np.ndarray:
    """Shrinks or grows all the values, or those of one sign, which an adaptive rule may ignore."""
    factor = _draw_size(rng) / _draw_size(rng)
    spared_sign = rng.integers(-1, 2)
    return np.where(np.sign(stretch) == spared_sign, stretch, factor * stretch)


def _rotate(rng: np.random.Generator, stretch: np.ndarray) -> np.ndarray:
    shift = _draw_length(rng, len(stretch))
    return np.roll(stretch, shift if rng.random() < 0.5 else -shift, axis=0)


def _repeat(rng: np.random.Generator, stretch: np.ndarray) -> np.ndarray:
    """Fills the stretch with a part of itself, so that what hurts once can hurt all along."""
    period = _draw_length(rng, len(stretch))
    first = rng.integers(len(stretch) - period + 1)
    return stretch[first + (np.arange(len(stretch)) - first) % period]


def _copy_column(rng: np.random.Generator, stretch: np.ndarray) -> np.ndarray:
    """Gives every weight what one of them gets, with the sign that it mostly has."""
    column = stretch[:, rng.integers(stretch.shape[1]), None]
    return column * np.where(np.sum(column * stretch, axis=0) < 0, -1, 1)


_MOVES = (_replace, _negate, _rescale, _rotate, _repeat, _copy_column)


def _draw_length(rng: np.random.Generator, longest: int) -> int:
    return int((longest + 1) ** rng.random())


def _draw_size(rng: np.random.Generator) -> float:
    return _MIN_SIZE ** rng.random()
