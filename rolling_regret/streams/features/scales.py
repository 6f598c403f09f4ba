"""The arithmetic of each scale, for dense and for sparse rows. See `scaling.Scale`.

Missing values arrive as 0, and `absent` marks them if there are any. With `learn`, each row joins
the statistics before it is scaled.
"""

import numpy as np

from rolling_regret._core import errors

_TINIEST = np.finfo(np.float64).smallest_subnormal


def unscaled_dense(
    statistics: np.ndarray,
    values: np.ndarray,
    absent: np.ndarray | None,
    learn: bool,
    out: np.ndarray,
) -> np.ndarray:
    out[:] = values
    return statistics


def unscaled_sparse(
    statistics: np.ndarray, values: np.ndarray, indices: np.ndarray, learn: bool
) -> tuple[np.ndarray, np.ndarray]:
    return statistics, values


def unscaled_one(statistics: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return statistics, values


def maxabs_dense(
    statistics: np.ndarray,
    values: np.ndarray,
    absent: np.ndarray | None,
    learn: bool,
    out: np.ndarray,
) -> np.ndarray:
    """Divides by each feature's largest magnitude, which is the one statistic."""
    largest = statistics[0]
    divisor = np.where(largest > 0, largest, 1)
    narrow = divisor.astype(out.dtype)
    np.divide(values, (narrow if (narrow == divisor).all() else divisor), out=out)
    if not learn:
        return statistics
    # After the first chunks, few columns set a new record.
    peaks = np.maximum(values.max(axis=0, initial=0), -values.min(axis=0, initial=0))
    rising = np.flatnonzero(peaks > largest)
    running = np.maximum(np.maximum.accumulate(np.abs(values[:, rising])), largest[rising])
    out[:, rising] = values[:, rising] / np.where(running > 0, running, 1)
    return _raised(statistics, rising, peaks[rising])


def maxabs_sparse(
    statistics: np.ndarray, values: np.ndarray, indices: np.ndarray, learn: bool
) -> tuple[np.ndarray, np.ndarray]:
    divisor = statistics[0][indices]
    if learn:
        sizes, rising = np.abs(values), np.zeros(statistics.shape[1], bool)
        rising[indices[sizes > divisor]] = True
        entries = np.flatnonzero(rising[indices])
        entries = entries[np.argsort(indices[entries], kind="stable")]
        # Complex numbers compare by their real part first, so the maximum restarts at each column.
        keyed = indices[entries] + 1j * np.maximum(sizes[entries], divisor[entries])
        divisor[entries] = np.maximum.accumulate(keyed).imag
        statistics = _raised(statistics, indices[entries], divisor[entries])
    return statistics, values / np.where(divisor > 0, divisor, 1)


def maxabs_one(statistics: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    largest = np.maximum(statistics[0], np.abs(values))
    return largest[None], values / np.maximum(largest, _TINIEST)


def _raised(statistics: np.ndarray, features: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """With these features' maxima raised. Wide statistics are copied only if there are any."""
    if len(features):
        statistics = statistics.copy()
        np.maximum.at(statistics[0], features, sizes)
    return statistics


def standard_dense(
    statistics: np.ndarray,
    values: np.ndarray,
    absent: np.ndarray | None,
    learn: bool,
    out: np.ndarray,
) -> np.ndarray:
    """Takes z-scores.

    The statistics are each feature's first value, and the count, sum and sum of squares of the
    differences from it.
    """
    present = np.ones(values.shape, bool) if absent is None else ~absent
    origin, *totals = statistics
    if learn:
        firsts = values[present.argmax(axis=0), np.arange(values.shape[1])]
        origin = np.where(totals[0] == 0, firsts, origin)
    shifted = np.where(present, values - origin, 0)
    if learn:
        terms = (present, shifted, np.square(shifted))
        totals = [np.cumsum(np.vstack(x), axis=0)[1:] for x in zip(totals, terms, strict=True)]
        statistics = np.stack([origin, *(total[-1] for total in totals)])
    mean, deviation = moments(*totals)
    out[:] = np.where(present, shifted - mean, 0) / np.where(deviation > 0, deviation, np.inf)
    return statistics


def standard_one(statistics: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    after = statistics.copy()
    np.copyto(after[0], values, where=after[1] == 0)
    shifted = values - after[0]
    after[1] += 1
    after[2] += shifted
    after[3] += shifted * shifted
    mean, deviation = moments(after[1], after[2], after[3])
    return after, (shifted - mean) / np.where(deviation > 0, deviation, np.inf)


def moments(
    count: np.ndarray, total: np.ndarray, squares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation, from the sums of the values and of their squares."""
    mean, mean_square = total / np.maximum(count, 1), squares / np.maximum(count, 1)
    return mean, np.sqrt(np.maximum(mean_square - mean * mean, 0))


def standard_sparse(
    statistics: np.ndarray, values: np.ndarray, indices: np.ndarray, learn: bool
) -> tuple[np.ndarray, np.ndarray]:
    raise errors.InputError(
        "Standard scaling would make these wide, sparse rows dense. Use maxabs, robust or none."
    )
