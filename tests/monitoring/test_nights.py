"""A log that is audited every night: with stragglers, with feeds that stop, and rotated."""

import numpy as np
import pandas as pd
import pytest

import rolling_regret as rr
from rolling_regret.data import batch, late_labels, rotation
from rolling_regret.data.readers import files, parsed_rows
from rolling_regret.data.schema import Schema
from rolling_regret.data.source import Source

LOG = {"data__path": "log.csv", "data__logged": "p", "learners": "", "window": 200}
DATED = LOG | {"data__time": "t"}
PER_DAY = 24
DAY = 86_400


def make_log(days=200, wrong_from=None):
    rng = np.random.default_rng(0)
    count = days * PER_DAY
    frame = pd.DataFrame({"t": pd.date_range("2025-01-01", periods=count, freq="h")})
    frame["x"] = rng.normal(size=count).round(4)
    frame["p"] = 2 * frame.x
    frame["y"] = (frame.p + rng.normal(size=count)).round(4)
    if wrong_from:
        frame.loc[wrong_from * PER_DAY :, "y"] += 3
    return frame


def write(frame):
    frame.to_csv("log.csv", index=False)


def open_log(frame, **keys):
    write(frame)
    options = {"path": "log.csv", "time": ("t",), "logged": ("p",), "target": "y"} | keys
    return files.open_files(parsed_rows.ReadOptions(**options))


def as_of(frame, day):
    """The log as it stood on that day, without the labels that were still to come."""
    now = frame.t[0] + pd.Timedelta(days=day)
    frame = frame[frame.t < now]
    is_known = frame.known < now
    return frame.assign(known=frame.known.where(is_known), y=frame.y.where(is_known))


def with_straggler(frame):
    """Labels take 3 days. A few never come, and one of day 125 takes 70."""
    waits = np.full(len(frame), 3)
    waits[::50] = 1000
    waits[125 * PER_DAY + 1] = 70
    frame.insert(1, "known", frame.t + pd.to_timedelta(waits, "D"))
    return frame


def read_audit():
    return rr.load("out").runs[0].summary["audit"]


def test_a_straggler_holds_back_no_row_and_takes_back_no_verdict(command):
    frame = with_straggler(make_log(wrong_from=140))
    samples = []
    for day in (194, 200):
        write(as_of(frame, day))
        command("--alert", **DATED, data__label_time="known", status=3)
        samples.append(rr.load("out").runs[0].summary["samples"])
    summary = rr.load("out").summary
    assert summary["resumed_at"] == samples[0] < samples[1]
    assert summary["groups"][0]["counts"][late_labels.TOO_LATE] == 1


def test_the_rows_that_are_ready_are_only_ever_added_to(command):
    frame = with_straggler(make_log())
    frame["known"] += pd.to_timedelta(np.random.default_rng(1).integers(0, 30, len(frame)), "h")
    before = np.zeros(0)
    for day in range(20, 201, 9):
        source = open_log(as_of(frame, day), label_time="known")
        times = batch.concatenate(list(source)).time
        assert source.schema.patience == 8 * DAY and source.length == len(times)
        assert times[-1] >= frame.t[0].timestamp() + (day - 8 - 3 / PER_DAY) * DAY
        np.testing.assert_array_equal(times[: len(before)], before)
        before = times


def test_one_straggler_among_fifty_labels_does_not_set_the_patience(command):
    frame = make_log()[:50]
    frame.insert(1, "known", frame.t + pd.to_timedelta([70] + [1] * 49, "D"))
    source = open_log(frame, label_time="known")
    assert (source.schema.patience, source.length) == (2 * DAY, 49)


def test_labels_that_are_filled_in_for_old_rows_start_the_runs_again(command):
    frame = make_log(50).assign(id=lambda rows: rows.index)
    write(frame.drop(columns="y"))
    keys = DATED | {"data__labels": "y.csv", "data__id": "id"}
    frame[["id", "y"]][::2].to_csv("y.csv", index=False)
    command(**keys)
    frame[["id", "y"]][1::2].to_csv("y.csv", index=False, header=False, mode="a")
    assert command(**keys) == command(**keys, workdir="fresh")


def test_a_dead_feed_is_undecided_until_the_labels_come_back(command):
    frame = make_log()
    frame.loc[100 * PER_DAY : 190 * PER_DAY - 1, "y"] = np.nan
    write(frame[: 100 * PER_DAY])
    command("--alert", **DATED)
    write(frame[: 190 * PER_DAY])
    for workdir in ("fresh", "out"):
        command("--alert", **DATED, workdir=workdir, status=4)
    assert read_audit()["verdict"] == "undecided"
    assert "Restore that feed" in command.said and "calls for retraining" not in command.said
    assert "2,160 rows, from 2025-04-11" in read_audit()["cause"]
    write(frame)
    command("--alert", **DATED)
    assert read_audit()["verdict"] == "fine"


def test_a_degraded_model_stays_so_when_its_labels_stop(command):
    frame = make_log(wrong_from=70)
    frame.loc[140 * PER_DAY :, "y"] = np.nan
    write(frame)
    command("--alert", **DATED, status=3)
    assert "labels have stopped" in read_audit()["unchecked"]


@pytest.mark.parametrize(
    ("usual", "lately", "days", "delay", "has_stopped"),
    [
        (1, 0, 10, 0, False),
        (1, 0, 40, 0, True),
        (1, 0, 40, "30d", False),
        (1, 0, 40, 30 * PER_DAY, False),
        (1, 0, 15, "1d", True),
        (1, 0.02, 150, 0, True),
        (1, 0.5, 90, 0, False),
        (0.03, 0.03, 90, 0, False),
        (0.03, 0, 90, 0, True),
    ],
)
def test_a_stop_is_judged_by_the_usual_share_and_the_delay(
    command, usual, lately, days, delay, has_stopped
):
    frame = make_log()
    shares = np.where(frame.index < len(frame) - days * PER_DAY, usual, lately)
    frame["y"] = frame.y.where(np.random.default_rng(1).random(len(frame)) < shares)
    cause = open_log(frame).feeds.explain_stop(200, delay, usual_wait=None, dated=True)
    assert bool(cause) == has_stopped


def test_predictions_that_have_gone_blank_are_named(command):
    frame = make_log()
    frame.loc[len(frame) - 500 :, "p"] = np.nan
    cause = open_log(frame).feeds.explain_stop(200, 0, usual_wait=None, dated=True)
    assert "predictions have stopped: of the last 500 rows" in cause


def test_a_log_without_any_prediction_is_refused_for_that(command):
    write(make_log(20).assign(p=np.nan))
    assert "lacks a prediction in 'p'" in command(**DATED, status=2)


@pytest.mark.parametrize("keys", [DATED, LOG | {"data__ignore": "t"}], ids=["times", "no times"])
def test_a_rotated_log_keeps_its_history(command, keys):
    frame = make_log(wrong_from=100)
    write(frame)
    whole = command(**keys, workdir="whole")["runs"]
    for first, last in ((0, 160), (100, 161), (100, 170), (110, 170), (160, 200)):
        write(frame[first * PER_DAY : last * PER_DAY])
        command("--overwrite", "--alert", **keys, status=3)
    assert rr.load("out").summary["runs"] == whole
    np.testing.assert_equal(rr.load("out").runs[0].periods(), rr.load("whole").runs[0].periods())


def test_a_rotated_log_keeps_its_limit_and_its_categories_and_may_have_no_label(command):
    frame = make_log(100)
    frame.insert(1, "region", np.where(frame.index < 1500, "north", "south"))
    write(frame[:1200])
    command(**DATED)
    write(frame[1200:2000])
    assert command(**DATED, data__limit=1800)["runs"][0]["samples"] == 1800
    assert "'region' has new categories (south)" in command.err
    assert "cannot see" in command(**DATED | {"learners": "ogd"}, status=2)
    write(frame[2000:].assign(y=np.nan))
    command("--alert", **DATED, status=4)


@pytest.mark.parametrize("first", [1, 40, 55, 62, 64, 65, 69, 80])
def test_no_row_of_a_time_is_lost_or_learnt_twice(first):
    numbers = np.arange(100.0)
    rows = batch.Batch(numbers[:, None], numbers, time=numbers // 10 + 1e-3 * (numbers > 0))
    ends = None
    for part in (slice(0, 62), slice(62, 65)):
        ends = rotation.extend(ends, rows.take(part))
    left = rows.take(slice(first, None))
    source = Source("log", Schema(1), left.size, lambda start: batch.skip_rows([left], start))
    whole = rotation.restore_numbering(source, ends, learnt=65)
    new = batch.concatenate(list(whole.batches_from(65)))
    np.testing.assert_array_equal(new.labels, numbers[max(first, 65) :])
    assert whole.length == 65 + new.size
