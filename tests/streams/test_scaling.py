import numpy as np
import pytest
from scipy import sparse

from rolling_regret import chunks
from rolling_regret.streams import scaling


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
        scaler = scaling.Scaler(scale, 5, intercept=True)
        parts = [scaler.update(form(values[i : i + size])) for i in range(0, 600, size)]
        results.append(chunks.dense(chunks.concatenate(parts)))
        assert scaler.missing == np.isnan(values).sum()
        np.testing.assert_array_equal(results[-1], results[0])
    np.testing.assert_allclose(results[0][:, :5], by_definition(values, scale), atol=1e-5)
    assert (results[0][:, 5] == 1).all()
