import numpy as np
import pytest

import rolling_regret as rr
from rolling_regret._core import chunks
from rolling_regret.data import generators


@pytest.mark.parametrize("name", generators.GENERATORS)
def test_is_seeded_and_can_start_anywhere(name):
    stream = rr.streams.generate(name, seed=1, num_features=200 if name == "targeting" else None)
    features, labels = stream.take(6000).arrays()
    late = next(stream.take(6000).chunks_from(5500))
    np.testing.assert_array_equal(chunks.dense(late[0]), chunks.dense(features)[5500:])
    np.testing.assert_array_equal(late[1], labels[5500:])
    assert next(stream.chunks_from(2**33 + 5))[0].shape[1] == stream.num_features
    if generators.GENERATORS[name].loss != "linear":
        other = rr.streams.generate(name, seed=2).take(6000).arrays()
        assert (other[0] != features if name == "prices" else other[1] != labels).any()


def test_one_asset_leads_in_each_period():
    ratios, _ = rr.streams.generate("prices", period=20_000).take(40_000).arrays()
    gains = ratios.reshape(2, 20_000, 5).mean(axis=1) - 1
    np.testing.assert_allclose(gains, 0.002 * np.eye(2, 5), atol=5e-4)


def test_digits_are_real_at_first_and_then_deformed_but_legible():
    features, labels = rr.streams.generate("digits").take(15_000).arrays()
    assert len(np.unique(features, axis=0)) == 15_000
    for part in np.split(labels, 3):
        assert np.bincount(part).tolist() == [479, 563, 488, 493, 535, 434, 501, 550, 462, 495]
    real, deformed = features[:5000], features[5000:5500]
    nearest = (deformed @ real.T - (real**2).sum(axis=1) / 2).argmax(axis=1)
    assert (labels[nearest] == labels[5000:5500]).mean() > 0.9


def test_each_kind_of_drift():
    def concepts(kind):
        stream = rr.streams.generate(f"{kind}_regression", period=1000)
        parts = (np.split(x, 40) for x in stream.take(4000).arrays())
        return np.array([np.linalg.lstsq(x, y)[0] for x, y in zip(*parts, strict=True)])

    def jumps(path):
        return np.flatnonzero(np.linalg.norm(np.diff(path, axis=0), axis=1) > 0.5).tolist()

    abrupt, gradual, recurring = map(concepts, ("abrupt", "gradual", "recurring"))
    assert jumps(abrupt) == jumps(recurring) == [9, 19, 29] and jumps(gradual) == []
    assert jumps(recurring[[0, 30]]) == [] and jumps(abrupt[[0, 30]]) == jumps(
        gradual[[0, 10]]
    ) == [0]
