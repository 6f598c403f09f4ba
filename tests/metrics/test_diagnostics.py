import numpy as np
import pytest
from scipy import sparse

from rolling_regret._core import serialise
from rolling_regret.data import schema
from rolling_regret.data.batch import Batch
from rolling_regret.metrics import diagnostics
from rolling_regret.pipeline import scale as scaling

COLUMNS = schema.Schema.of_array(3, names=["a", "b", "c"])
FLOAT32 = np.dtype(np.float32)


def noise():
    return np.random.default_rng(0).normal(size=(3000, 3))


def watched(values, scale="maxabs", labels=None, size=1000):
    """The state, which is stored and restored after each chunk, and the columns' warnings."""
    labels = np.ones(3000) if labels is None else labels
    state, scaler = diagnostics.DiagnosticsState(), scaling.Scaler(scale, 3, intercept=True)
    for first in range(0, 3000, size):
        raw = values[first : first + size], labels[first : first + size]
        scaler, rows = scaler.update(raw[0])
        state = diagnostics.update(state, raw[0], Batch(rows, raw[1]), scale)
        state = serialise.from_arrays(serialise.to_arrays(state), diagnostics.DiagnosticsState())
    return state, " ".join(diagnostics.column_warnings(state, scaler, COLUMNS))


@pytest.mark.parametrize("place", [0, 5, 2000, slice(0, None, 100)], ids=str)
@pytest.mark.parametrize(
    ("scale", "form"), [("maxabs", np.array), ("maxabs", sparse.csr_array), ("standard", np.array)]
)
def test_a_silenced_column_is_named(place, scale, form):
    values = noise()
    values[place, 1] = 999999
    assert "silences 'b':" in watched(form(values), scale)[1]
    assert not watched(form(values), "robust")[1]


def test_a_column_that_starts_to_move_is_named_under_standard_scaling():
    values = noise()
    values[:, 2] = np.arange(3000) >= 1600  # The first 1 lies root 1,600 deviations out.
    assert "took 'c' as far as 40 standard deviations" in watched(values, "standard")[1]
    assert not watched(values, "maxabs")[1]


@pytest.mark.parametrize("scale", ["maxabs", "standard"])
def test_constants_trends_and_cycles_are_not_warned_of(scale):
    time = np.arange(3000)
    assert not watched(np.column_stack([time * 0 + 7, time, np.sin(time * np.pi / 4)]), scale)[1]


def test_the_state_does_not_depend_on_the_chunks():
    values = noise()
    states = (watched(values, "standard", values[:, 0], size)[0] for size in (3000, 37))
    for whole, pieces in zip(*states, strict=True):
        np.testing.assert_array_equal(whole, pieces)


@pytest.mark.parametrize(
    ("usual", "one", "words"),
    [
        (1e-20, 1, "only about 1e-20 in size, so losses can underflow"),
        (-1e19, 1, "reach 1e+19 in size, so losses can overflow"),
        (1, 1e25, "reach 1e+25"),
        (1e-9, 1e12, None),
        (0, 0, None),
    ],
)
def test_the_labels_size_is_named_if_their_squares_are_out_of_range(usual, one, words):
    state, _ = watched(noise(), labels=np.where(np.arange(3000) == 7, one, usual))
    warning = diagnostics.label_warning(state, FLOAT32)
    assert words in warning if words else warning is None
    assert diagnostics.label_warning(state, np.dtype(np.float64)) is None
