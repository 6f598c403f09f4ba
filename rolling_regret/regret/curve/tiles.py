"""Finds, for each length, the largest of a term in a window's start plus a term in its end.

The terms are `(boxes, sides, width)`: with j further samples on the left and k on the right, a
window has `terms[box, 0, j] + terms[box, 1, k]`, and j + k samples beyond its core. To spare
width² sums, each side is cut into at most `_GRID` stretches, and a tile is a pair of those.
Subtracting a line in the length first, the tilt, takes out the trend within a stretch.
"""

from typing import NamedTuple

import numpy as np

_GRID = 32


class Picks(NamedTuple):
    """Windows with large sums, by their further samples on each side. Each is `(boxes, n)`."""

    left: np.ndarray
    right: np.ndarray
    sums: np.ndarray


class Verdict(NamedTuple):
    """Which quarters of each box may exceed their limits, and a bound on all the others.

    Attributes:
        is_open: `(boxes, 2, 2)`, by the near or far half of the left side, and of the right.
        bounds: `(boxes, 2 * width - 1)`, by the samples beyond the core.
    """

    is_open: np.ndarray
    bounds: np.ndarray


def pick_windows(terms: np.ndarray, tilts: np.ndarray) -> Picks:
    """Picks good windows for each length. Up to a width of `_GRID`, the best is among them."""
    stretches = _cut_stretches(terms, tilts)
    *_, grid, size = stretches.shape
    width = grid * size
    places = stretches.argmax(axis=-1) + size * np.arange(grid)
    # The best tile on each diagonal has a best start and a best end.
    left_stretch = _skew(_sum_tiles(stretches)).argmax(axis=1)
    right_stretch = np.clip(np.arange(2 * grid - 1) - left_stretch, 0, grid - 1)
    beyond = np.arange(2 * width - 1)
    diagonals = np.clip((beyond - size // 2) // size, 0, 2 * grid - 2)
    left = np.take_along_axis(places[:, 0], left_stretch, axis=1)[:, diagonals]
    if size > 1:  # Each length tries that start, and also that end.
        right = np.take_along_axis(places[:, 1], right_stretch, axis=1)[:, diagonals]
        left = np.hstack([left, beyond - right])
        beyond = np.tile(beyond, 2)
    left = np.clip(left, np.maximum(beyond - width + 1, 0), np.minimum(beyond, width - 1))
    right = beyond - left
    sums = np.take_along_axis(terms[:, 0], left, 1) + np.take_along_axis(terms[:, 1], right, 1)
    return Picks(left, right, sums)


def judge_boxes(
    terms: np.ndarray, tilts: np.ndarray, limits: np.ndarray, is_final: np.ndarray
) -> Verdict:
    """Settles the quarters of each box in which no sum can exceed the limit of its length.

    Args:
        terms: The terms.
        tilts: A slope for each box.
        limits: `(boxes, 2 * width)`, by the samples beyond the core.
        is_final: Which boxes are settled whatever their sums.
    """
    stretches = _cut_stretches(terms, tilts)
    count, _, grid, size = stretches.shape
    line = tilts[:, None] * np.arange(2 * grid * size)
    tiles = _sum_tiles(stretches)
    is_open = np.zeros((count, 2, 2), bool)
    if grid > 1:
        # Where a stretch has several samples, a tile's lengths reach into the next diagonal's.
        lowest = (limits - line).reshape(count, 2 * grid, size).min(axis=-1)
        lowest = np.minimum(lowest[:, :-1], lowest[:, 1:]) if size > 1 else lowest
        exceeds = tiles > lowest[:, np.add.outer(np.arange(grid), np.arange(grid))]
        by_quarter = (count, 2, grid // 2, 2, grid // 2)
        is_open = exceeds.reshape(by_quarter).any(axis=(2, 4)) & ~is_final[:, None, None]
        tiles = np.where(is_open[:, :, None, :, None], -np.inf, tiles.reshape(by_quarter))
    highest = _skew(tiles.reshape(count, grid, grid)).max(axis=1)
    highest = np.pad(highest, ((0, 0), (1, 1)), constant_values=-np.inf)
    highest = np.maximum(highest[:, 1:], highest[:, :-1]) if size > 1 else highest[:, 1:]
    return Verdict(is_open, (np.repeat(highest, size, axis=1) + line)[:, :-1])


def _cut_stretches(terms: np.ndarray, tilts: np.ndarray) -> np.ndarray:
    """Tilts the terms, and returns them as `(boxes, sides, stretches, samples)`."""
    count, sides, width = terms.shape
    tilted = terms - tilts[:, None, None] * np.arange(width)
    return tilted.reshape(count, sides, min(width, _GRID), -1)


def _sum_tiles(stretches: np.ndarray) -> np.ndarray:
    """Returns each tile's largest sum, `(boxes, left stretch, right stretch)`."""
    highest = stretches.max(axis=-1)
    return highest[:, 0, :, None] + highest[:, 1, None, :]


def _skew(tiles: np.ndarray) -> np.ndarray:
    """Shifts each row by its index, so that a column holds the tiles of one diagonal."""
    count, grid, _ = tiles.shape
    padded = np.full((count, grid, 2 * grid), -np.inf)
    padded[:, :, :grid] = tiles
    return padded.reshape(count, -1)[:, : grid * (2 * grid - 1)].reshape(count, grid, -1)
