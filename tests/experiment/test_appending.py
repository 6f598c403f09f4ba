import functools

import numpy as np
import pytest
from scipy import sparse

import rolling_regret as rr
from rolling_regret.data import checksums
from rolling_regret.data.batch import Batch

ROWS = np.random.default_rng(0).normal(size=(30_000, 3))


def cut(rows, size):
    return [Batch(rows[i : i + size, :2], rows[i : i + size, 2]) for i in range(0, len(rows), size)]


def marks(rows):
    return functools.reduce(
        checksums.Checksums.update, cut(rows, 70), checksums.Checksums({}, [{}])
    ).batches[0]


def passed(rows, *earlier):
    stream = checksums.refuse_repeats(iter(cut(rows, 333)), [marks(x) for x in earlier])
    return np.vstack([np.column_stack([batch.features, batch.labels]) for batch in stream])


@pytest.mark.parametrize("length", [1, 99, 100, 101, 5000, 12_000])
def test_any_earlier_batch_is_refused_however_it_is_cut(length):
    with pytest.raises(rr.InputError, match="learnt before"):
        passed(ROWS[:length], ROWS[-50:], ROWS[:length], ROWS[-500:])


def test_a_batch_that_was_learnt_in_part_is_refused():
    with pytest.raises(rr.InputError, match="first 700 samples"):
        passed(ROWS[:2000], ROWS[:700])


@pytest.mark.parametrize(("shared", "earlier"), [(0, 500), (499, 500), (5, 5)])
def test_a_batch_that_only_begins_alike_passes_whole(shared, earlier):
    rows = np.vstack([ROWS[:shared], ROWS[-900:]])
    np.testing.assert_array_equal(passed(rows, ROWS[:earlier]), rows)


def test_a_live_stream_is_held_back_only_until_the_first_check():
    source = iter(cut(ROWS[-1000:], 10))
    next(checksums.refuse_repeats(source, [marks(ROWS[:5000])]))
    assert len(list(source)) == 90


def test_the_checksum_depends_on_the_values_and_their_places_alone():
    def checksum(features):
        return checksums.compute_marks([500], Batch(features, ROWS[:500, 2]))[500]

    rows = np.float32(np.round(ROWS[:1000].reshape(500, 6)))  # With zeros of either sign.
    rows[3, 3] = np.nan
    assert checksum(rows) == checksum(sparse.csr_array(rows)) == checksum(np.float64(rows) + 0)
    assert len({checksum(x) for x in (rows, rows[::-1], rows[:, ::-1], np.nan_to_num(rows))}) == 4
