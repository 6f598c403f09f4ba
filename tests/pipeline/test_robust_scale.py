import numpy as np
import pytest
from scipy import sparse

import rolling_regret as rr
from rolling_regret._core import chunks
from rolling_regret.pipeline import robust
from rolling_regret.pipeline import scale as scaling


def scaled(values, size=10**9):
    scaler, parts = scaling.Scaler("robust", values.shape[1], intercept=False), []
    for first in range(0, values.shape[0], size):
        scaler.statistics.flags.writeable = False  # An update must leave the old scaler alone.
        scaler, rows = scaler.update(values[first : first + size])
        parts.append(rows)
    return chunks.concatenate(parts)


def noise(rows=2000, columns=1):
    return np.random.default_rng(0).normal(size=(rows, columns))


def test_uses_only_the_past_whatever_the_chunks_and_the_storage():
    rng = np.random.default_rng(1)
    values = noise(900, 6) * [1, 1e8, 1, 1, 1, 1] + [0, 0, 1.7e9, 0, 0, 0]
    values[:500, 3], values[:500, 4] = 0, 0.1
    values[:, 5] *= rng.random(900) < 0.01
    values[rng.random(values.shape) < 0.05] = np.nan
    whole = scaled(values)
    assert np.abs(whole).max() == 2 and not whole[np.isnan(values)].any()
    for form, size in [(np.array, 1), (np.array, 77), (sparse.csr_array, 300)]:
        np.testing.assert_array_equal(chunks.dense(scaled(form(values), size)), whole)


def test_a_blocks_range_is_between_its_order_statistics():
    values = noise(100, 3) + 9
    values[:40, 1], values[:40, 2] = np.nan, 0
    found, order = robust.trimmed_ranges(values), np.sort(values[40:], axis=0)
    assert found.low.tolist() == [np.sort(values[:, 0])[5], order[3, 1], 0]
    assert found.high.tolist() == [np.sort(values[:, 0])[-6], order[-4, 1], order[-4, 2]]


@pytest.mark.parametrize("places", [[0], [1], [5], [255], [700], slice(0, None, 50)], ids=str)
@pytest.mark.parametrize("wild", [999999, -1e30])
@pytest.mark.parametrize("offset", [0, 1.7e9])
def test_wild_values_do_not_silence_a_column(places, wild, offset):
    clean = noise()[:, 0]
    values = clean + offset
    values[places] = wild
    tame = (values != wild) & (np.arange(2000) >= 32)
    found = scaled(values[:, None])[:, 0]
    assert found[tame][:100].std() > 0.3 and 0.4 < found[tame].std() < 0.8
    assert np.corrcoef(found[tame], clean[tame])[0, 1] > 0.97


@pytest.mark.parametrize(
    ("before", "after"),
    [((0, 0), (0, 1e-6)), ((5, 0), (5, 1e6)), ((0, 1e6), (0, 1)), ((np.nan, 0), (1.7e9, 50))],
)
def test_a_column_that_changes_its_size_is_heard_again_soon(before, after):
    clean, early = noise(), np.arange(2000)[:, None] < 1000
    values = np.where(early, before[0] + before[1] * clean, after[0] + after[1] * clean)
    found = scaled(values)
    assert np.abs(found).max() <= 2 and 0.4 < found[1300:].std() < 0.8


def test_a_range_that_is_somewhat_too_wide_is_forgotten():
    values = noise(40_000)
    values[:1000] *= 10
    found = scaled(values)
    assert found[1300:2000].std() < 0.1 and found[-2000:].std() > 0.45


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16, np.float32])
def test_the_type_of_the_values_does_not_matter(dtype):
    values = np.random.default_rng(0).integers(0, 200, (600, 2)).astype(dtype)
    np.testing.assert_array_equal(scaled(values), scaled(values.astype(float)))


def test_indicators_stay_as_they_are():
    rng = np.random.default_rng(0)
    runs = np.arange(3000) // 700
    values = np.hstack([np.eye(5)[runs], rng.random((3000, 4)) < [0.001, 0.02, 0.5, 0.99]])
    np.testing.assert_allclose(scaled(values), values, atol=1e-12)


def test_wide_rows_stay_sparse_and_a_rare_column_survives_a_wild_value():
    rows, values = np.arange(0, 3000, 300), np.full(10, 7.0)
    values[4] = 1e9
    found = scaled(sparse.csr_array((values, (rows, np.full(10, 10**6))), shape=(3000, 2**20)))
    assert found.nnz == 10 and found.data.min() > 0.4


def test_ogd_does_not_diverge_when_a_constant_column_moves():
    values = noise(3000, 2)
    values[:, 0] = np.where(np.arange(3000) < 1500, 0, 1e4)
    labels = 10 + values[:, 1] - values[:, 0] / 1e4
    stream = rr.streams.Stream("moves", 2, None, 3000, lambda _: iter([(values, labels)]))
    model, found = rr.Linear("squared", 3), {}
    for scale in ("standard", "robust"):
        losses = rr.run(rr.ogd(0.1), model, stream.scaled(scale)).losses
        found[scale] = rr.evaluation.diverged_at(losses, model, stream.scaled(scale))
    assert found["standard"] > 1500 and found["robust"] is None
    assert losses[-1000:].mean() < 0.01
