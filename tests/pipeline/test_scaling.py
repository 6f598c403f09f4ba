import tracemalloc

import numpy as np
import pytest
from scipy import sparse

from rolling_regret._core import chunks
from rolling_regret.pipeline import scale as scaling


def awkward_columns():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(600, 5)) * [1, 1e8, 1, 1, 1] + [0, 0, 1.7e9, 0, 0]
    values[:500, 3], values[:500, 4] = 0, 0.1
    values[rng.random(values.shape) < 0.05] = np.nan
    return values


def by_definition(values, scale):
    result = np.zeros_like(values)
    for (row, column), value in np.ndenumerate(values):
        if not np.isnan(value):
            seen = values[: row + 1, column][~np.isnan(values[: row + 1, column])]
            if scale == "maxabs" and seen.any():
                result[row, column] = value / np.abs(seen).max()
            elif scale == "standard" and np.ptp(seen):
                result[row, column] = (value - seen.mean()) / seen.std()
    return result


@pytest.mark.parametrize(
    ("scale", "form"), [("maxabs", np.array), ("maxabs", sparse.csr_array), ("standard", np.array)]
)
def test_uses_only_the_past_whatever_the_chunks(scale, form):
    values, results = awkward_columns(), []
    for size in (600, 1, 77):
        scaler, parts = scaling.Scaler(scale, 5, intercept=True), []
        for first in range(0, 600, size):
            scaler.statistics.flags.writeable = False  # An update must leave the old scaler alone.
            scaler, rows = scaler.update(form(values[first : first + size]))
            parts.append(rows)
        results.append(chunks.dense(chunks.concatenate(parts)))
        assert scaler.missing == np.isnan(values).sum()
        np.testing.assert_array_equal(results[-1], results[0])
    np.testing.assert_allclose(results[0][:, :5], by_definition(values, scale), atol=1e-5)
    assert (results[0][:, 5] == 1).all()


@pytest.mark.parametrize("scale", scaling.SCALES)
def test_single_rows_and_previews_are_scaled_as_a_batch_is(scale):
    values = awkward_columns()
    _, expected = scaling.Scaler(scale, 5, intercept=True).update(values)
    scaler = scaling.Scaler(scale, 5, intercept=True)
    for index, row in enumerate(values):
        previewed = scaler.preview(values[[0, index]])[1]
        single = scaler.scale_row(chunks.Row(None, row))
        np.testing.assert_allclose([previewed, single.features.values], [expected[index]] * 2)
        scaler = scaler.add_row(single)
    assert scaler.missing == np.isnan(values).sum()


def test_sparse_rows_that_set_no_record_allocate_no_wide_statistics():
    width = 2**20
    rows = sparse.csr_array(([4.0, -2.0, -3.0, 2.0], [0, 9, 0, 9], [0, 2, 4]), (2, width))
    scaler, _ = scaling.Scaler("maxabs", width, intercept=False).update(rows[:1])
    second = rows[1:]
    tracemalloc.start()
    _, scaled = scaler.update(second)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert scaled.data.tolist() == [-0.75, 1] and peak < width
