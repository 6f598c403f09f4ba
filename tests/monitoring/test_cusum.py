"""The cumulative sums alone. They need no challenger, so nothing here is compiled."""

import numpy as np
import pytest

import rolling_regret as rr
from experiments import logs
from rolling_regret._core import serialise
from rolling_regret.monitoring import cusum, cusum_detector, cusum_findings, periods, slices


def reports(model, predictions, chunk, window, delay=0, spacing=None, chunk_size=None):
    """Returns what the sums show after each chunk, which is a window by default."""
    setup = cusum_detector.setup_of(logs.make_scope(model, window, delay, spacing))
    state = cusum_detector.init(setup)
    result = []
    size = chunk_size or window
    for samples, scores in logs.replay(model, predictions, chunk, size, delay, spacing):
        state = cusum_detector.update(setup, state, samples, scores)
        state = serialise.from_arrays(serialise.to_arrays(state), cusum_detector.init(setup))
        result.append(cusum_findings.report(setup, state))
    return result


@pytest.mark.parametrize("seed", range(len(logs.KINDS)), ids=logs.KINDS)
def test_no_slice_of_a_right_model_is_ever_degraded(seed):
    for report in reports(**logs.right_log(seed, width=2)):
        assert "degraded" not in {finding.kind for finding in report.findings}


def test_a_band_of_counts_is_found_however_the_log_is_chunked():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(8000, 4))
    mean = x[:, 3] / 2
    labels = rng.poisson(np.exp(mean + (np.arange(8000) >= 4000) * (x[:, 2] > 1.2)))
    arguments = (rr.Linear("poisson", 4), np.exp(mean), (x, labels), 400)
    (found,) = reports(*arguments)[-1].findings
    assert (found.kind, found.column, found.range[1]) == ("degraded", "x2", None)
    (again,) = reports(*arguments, chunk_size=1000)[-1].findings
    assert repr(again) == repr(found)  # Their times are NaN, which equals nothing.


def test_a_clear_fault_is_suspected_while_it_is_too_new_for_an_alarm():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 2))
    odds = x[:, 0] - 1 + 1.5 * (x[:, 1] > 0.7) * (np.arange(6000) >= 5000)
    labels = 1 * (rng.random(6000) < 1 / (1 + np.exp(-odds)))
    logged = 1 / (1 + np.exp(1 - x[:, 0]))
    findings = reports(rr.Linear("logistic", 2, 2), logged, (x, labels), 500)[-1].findings
    assert (findings[0].kind, findings[0].column) == ("suspected", "x1")
    assert "degraded" not in {finding.kind for finding in findings}


def test_the_sums_are_a_cusum_of_likelihood_ratios_and_do_not_grow():
    rng = np.random.default_rng(0)
    columns = [slices.WatchedColumn(range(1), "x")]
    parts = slices.cut(rng.normal(size=(500, 2)), columns, with_pairs=False)
    state = cusum.init(parts.size, 1)
    expected = np.zeros(len(cusum.SHIFTS))
    sizes = []
    for period in range(200):
        p = rng.uniform(0.1, 0.9, (5, 1))
        y = rng.random((5, 1)) < p
        shifted = 1 / (1 + (1 - p) / p * np.exp(-cusum.SHIFTS))
        gains = np.log(np.where(y, shifted / p, (1 - shifted) / (1 - p))).sum(axis=0)
        gains = np.minimum(gains / state.dispersion[0, 0], cusum.BURST_SHARE * state.threshold)
        expected = np.maximum(expected + gains, 0)
        members = parts.members(parts.bands.flag(rng.normal(size=(5, 2))))
        state = cusum.update(state, "share", members, p, y)
        np.testing.assert_allclose(state.cusums[:, slices.ALL_ROWS, 0], expected, atol=1e-9)
        assert state.stretches.rows[:, slices.ALL_ROWS, 0].sum() == 5 * (period + 1)
        sizes.append(sum(x.size for x in serialise.to_arrays(state).values()))
    assert max(sizes) == max(sizes[:48])


def test_a_buffer_cuts_rows_into_periods():
    buffer = periods.PeriodBuffer(10, np.arange(10, 12))
    assert periods.split_at_ends(buffer, 6, 3) == [slice(0, 1), slice(1, 4), slice(4, 6)]
    buffer, finished = periods.push(buffer, np.arange(12, 18), 3)
    assert [(x.start, x.rows.tolist()) for x in finished] == [
        (10, [10, 11, 12]),
        (13, [13, 14, 15]),
    ]
    assert (buffer.start, buffer.rows.tolist(), buffer.position) == (16, [16, 17], 18)
