import datetime

import numpy as np
import pyarrow as pa
import pytest

import rolling_regret as rr
from rolling_regret.data import schema
from rolling_regret.data.batch import Batch
from rolling_regret.data.readers import time_parser
from rolling_regret.pipeline import lags
from rolling_regret.pipeline.history import History

MOMENT = datetime.datetime(2024, 3, 25, 14, 30, tzinfo=datetime.UTC)
NOW = MOMENT.timestamp()


def seconds(*columns):
    return time_parser.TimeParser("t").parse(list(map(pa.array, columns)), "row {}".format)[0]


@pytest.mark.parametrize(
    "written",
    [
        *("2024-03-25 14:30", "2024-03-25T14:30:00.000Z", " 2024/3/25 14:30:00 UTC"),
        *("2024-03-25T16:30:00+02:00", "2024-03-25 11:00-0330", "25.03.2024 14:30"),
        *("3/25/2024 2:30 PM", "3/25/24 14:30", "25 Mar 2024, 14:30", "March 25, 2024 2:30pm"),
        *(str(int(NOW)), int(NOW), NOW, int(NOW) * 1000, int(NOW) * 10**9),
        *(MOMENT, MOMENT.replace(tzinfo=None)),
    ],
)
def test_a_time_however_it_is_written(written):
    assert seconds([written]).tolist() == [NOW]


@pytest.mark.parametrize("day", ["2024-03-25", 20240325, MOMENT.date()])
@pytest.mark.parametrize("hour", [14.5, "14:30", "2:30 pm", MOMENT.time()])
def test_a_day_and_an_hour(day, hour):
    assert seconds([day], [hour]).tolist() == [NOW]


def test_the_order_settles_whether_the_day_comes_first():
    days = ["11/1/2024", "12/1/2024", "1/2/2024"]
    assert np.diff(seconds(days)).tolist() == [86_400, 20 * 86_400]
    with pytest.raises(rr.InputError, match="day or the month first"):
        seconds(days[:2])


@pytest.mark.parametrize("wrong", ["soon", "2024-04-31", "2024-03-25 25:61", "", None, "17"])
def test_what_is_no_time_is_refused_with_its_row(wrong):
    with pytest.raises(rr.InputError, match="row 1, column 't'"):
        seconds(["2024-03-25", wrong])


@pytest.mark.parametrize("delay", [0, 3, "10s"])
def test_the_past_is_what_a_patient_observer_would_have_known(delay):
    rng = np.random.default_rng(0)
    clock, labels = np.cumsum(rng.integers(0, 6, 300)).astype(float), rng.normal(size=300)
    state, parts = History(), []
    for rows in np.split(np.arange(300), [1, 2, 50, 51, 200]):
        state, past = lags.Lookback(schema.Schema(0), delay, [2, "20s"]).update(
            state, Batch(np.zeros((len(rows), 0)), labels[rows], time=clock[rows])
        )
        parts.append([past.outstanding[:-1], *past.labels.T])
    outstanding, by_rows, by_clock = np.hstack(parts)
    assert len(state.labels) < 20
    for t in range(300):
        known = [
            s for s in range(t) if (clock[s] + 10 <= clock[t] if delay == "10s" else s < t - delay)
        ]
        assert min(outstanding[t], t) == t - len(known)
        for found, old in (
            (by_rows, lambda s, t=t: s <= t - 2),
            (by_clock, lambda s, t=t: clock[s] <= clock[t] - 20),
        ):
            np.testing.assert_equal(found[t], [np.nan, *labels[list(filter(old, known))]][-1])
