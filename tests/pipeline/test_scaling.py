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


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_statistics_that_do_not_change_are_not_copied(form):
    first, _ = scaling.Scaler("maxabs", 2, intercept=False).update(form([[4.0, -2.0]]))
    second, _ = first.update(form([[-3.0, 2.0]]))
    third, _ = second.update(form([[1.0, 5.0]]))
    assert second.statistics is first.statistics
    assert (first.statistics.tolist(), third.statistics.tolist()) == ([[4, 2]], [[4, 5]])
