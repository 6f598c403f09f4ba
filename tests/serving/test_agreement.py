"""A raw row gives the same numbers in the command, in `predict` and in `Live`."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import rolling_regret as rr
from rolling_regret.serving import row_encoder

QUICK = {"learners": "ogd", "step_sizes": 0.1, "window": 1, "regret__enabled": False}
WORDS = ["Buy", "now", "£5", "naïve", "a-b", "7.0"]


def random_problem(seed, count=330):
    """A table with gaps in every kind of column, and keys for it."""
    rng = np.random.default_rng(seed)
    hours = rng.choice([0, 1, 2, 30], count, p=[0.04, 0.6, 0.18, 0.18]).cumsum()
    frame = pd.DataFrame(
        {
            "a": rng.normal(size=count) * 10.0 ** rng.integers(-3, 4),
            "b": rng.choice([-999, 0, 0, 1.5, 70], count),
            "kind": rng.choice(["x", "y", "None", "07"], count),
            "id": rng.integers(10**6, size=20)[rng.integers(20, size=count)],
            "note": [" ".join(rng.choice(WORDS, rng.integers(1, 5))) for _ in range(count)],
        }
    ).mask(rng.random((count, 5)) < 0.1)
    frame["when"] = pd.Timestamp("2024-02-20") + pd.to_timedelta(hours, "h")
    frame["y"] = rng.normal(size=count) + (frame.kind == "x") + frame.b.clip(0, 2).fillna(0)
    options = {
        "scale": ["maxabs", "robust", "standard"],
        "lags": ["1,7", "3h,1d", "2"],
        "label_delay": [0, 3, "4h"],
        "calendar": ["hour", "weekday,month", "day"],
        "cross": ["weekend*b", "kind*hour", "id*kind"],
        "hash_bits": [4, 6],
    }
    keys = {key: values[(seed + rng.integers(2)) % len(values)] for key, values in options.items()}
    keys |= {"target": "y", "time": "when", "missing": -999, "hashed": "id", "text": "note"}
    return frame, {f"data__{key}": value for key, value in keys.items()}


def trained(command, path="d.csv", workdir="out", **keys):
    command(data__path=path, workdir=workdir, **QUICK | keys)
    return rr.load(workdir).best


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.filterwarnings("ignore:Feature values beyond")  # Each table has its own unit.
def test_the_command_predict_and_live_agree_on_random_tables(command, seed):
    frame, keys = random_problem(seed)
    frame.to_parquet("d") if seed % 2 else frame.to_csv("d", index=False)
    keys |= {"step_sizes": 0.003}
    whole, head = (trained(command, "d", f"to{x}", data__limit=x, **keys) for x in (330, 230))
    single, batched, rest, made = head.live(), head.live(), frame[230:], []
    np.testing.assert_allclose(head.live().predict(rest[:1]), head.predict(rest[:1]), atol=1e-5)
    for row in rest.to_dict("records"):
        made.append(single.predict_one(row))
        single.learn_one(row, row["y"])
    losses = whole.curve()["window_loss"][230:]  # A window of 1 is one sample.
    np.testing.assert_allclose(np.abs(made - rest.y), np.sqrt(2 * losses), rtol=1e-3, atol=1e-4)
    batched.learn(rest, rest.y)
    later = random_problem(seed + 100)[0].assign(when=frame.when.max() + pd.Timedelta("3h"))
    for live in (single, batched, whole.live()):
        np.testing.assert_allclose(live.predict(later), whole.predict(later), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("delay", [0, pytest.param("2d", marks=pytest.mark.exhaustive)])
def test_a_panels_events_need_no_batch_and_agree_with_one(command, monkeypatch, tmp_path, delay):
    rng = np.random.default_rng(0)
    days = np.repeat(pd.date_range("2024", periods=70), 4)
    frame = pd.DataFrame({"day": days, "shop": list("abcd") * 70, "price": rng.random(280)})
    frame["y"] = rng.gamma(9, size=280) * np.tile([1, 5, 30, 200], 70)
    frame = frame.drop(index=[205, 230, 231])
    frame.to_csv("d.csv", index=False)
    keys = {"data__time": "day", "data__series": "shop", "data__target": "y", "coverage": 0.8}
    keys |= {"data__label_delay": delay, "step_sizes": 0.01}
    head = trained(command, data__limit=200, **keys)
    quick, by_id, slow = head.live(), head.live(), head.live()
    monkeypatch.setattr(slow._encoder, "encode_event", lambda state, row: None)
    for live in (quick, by_id):
        monkeypatch.setattr(live._encoder, "encode_batch", None)
    for _, day in frame[200:].groupby("day"):
        rows = day.to_dict("records")
        kept = [by_id.predict_interval_one(row, id=row["shop"]) for row in rows]
        for row, interval in zip(rows, kept, strict=True):
            expected = slow.predict_interval_one(row)
            np.testing.assert_allclose(quick.predict_interval_one(row), expected, rtol=1e-4)
            if not delay:
                np.testing.assert_allclose(interval, expected, rtol=1e-4)
            quick.learn_one(row, row["y"])
            slow.learn_one(row, row["y"])
            by_id.label(row["shop"], row["y"])
    quick.save(tmp_path / "live")
    following = frame[-4:].assign(day=days[-1] + pd.Timedelta("1D"))
    reopened = rr.Live.load(tmp_path / "live")
    np.testing.assert_allclose(reopened.predict(following), slow.predict(following), rtol=1e-4)


def test_a_placeholder_is_missing_everywhere(command):
    rng = np.random.default_rng(0)
    a = rng.normal(size=300)
    frame = pd.DataFrame({"a": np.where(rng.random(300) < 0.1, -999, a), "y": a + 1})
    frame.to_csv("d.csv", index=False)
    run = trained(command, data__missing=-999)
    live, intercept = run.live(), run.params[0, -1]
    assert [*run.predict({"a": [-999]}), live.predict_one({"a": -999})] == pytest.approx(
        [intercept] * 2
    )
    live.learn_one({"a": -999.0}, 1.0)
    assert live.predict_one({"a": 1}) == pytest.approx(2, abs=0.3)


@pytest.mark.parametrize(
    ("ids", "path", "dtype", "refusal"),
    [
        ([str(2**60 + x) for x in range(4)], "d.csv", "Int64", None),
        ([str(2**60 + x) for x in range(4)], "d.csv", float, "more digits than a float"),
        ([1e10 + x for x in range(4)], "d.parquet", None, None),
        (["007", "07", "7", "8"], "d.csv", str, None),
        (["007", "07", "7", "8"], "d.csv", None, "a leading zero"),
    ],
)
def test_identifiers_predict_as_in_training_or_are_refused(command, ids, path, dtype, refusal):
    frame = pd.DataFrame({"user": [*ids, None] * 60, "y": [0.5, 1.5, 2.5, 3.5, 2] * 60})
    frame.to_csv(path, index=False) if "csv" in path else frame.to_parquet(path)
    run = trained(command, path, data__hashed="user", data__hash_bits=9, step_sizes=0.3)
    rows = pd.read_csv(path, dtype=dtype and {"user": dtype}) if "csv" in path else frame
    live, first = run.live(), rows[:4]
    for predict in (run.predict, lambda x: [live.predict_one({"user": id}) for id in x.user]):
        if refusal:
            with pytest.raises(rr.InputError, match=refusal):
                predict(first)
        else:
            np.testing.assert_allclose(predict(first), first.y, atol=0.01)


def test_a_frame_that_is_indexed_by_its_time_predicts(command, monkeypatch):
    monkeypatch.setattr("rolling_regret.report.page.write", lambda results: None)
    hours = pd.date_range("2024", periods=2400, freq="h", name="when")
    frame = pd.DataFrame({"a": 0.5, "y": hours.hour + 0.5}, hours)
    config = {"data": {"path": frame, "time": "when", "calendar": "hour", "target": "y"}}
    config |= {key.replace("__", "."): value for key, value in QUICK.items()}
    np.testing.assert_allclose(rr.run_config(config, "out").best.predict(frame), frame.y, atol=0.1)


def test_one_long_text_among_short_ones_does_not_make_them_all_long(command):
    pd.DataFrame({"note": ["good", "bad"] * 50, "y": [1.5, -1] * 50}).to_csv("d.csv", index=False)
    run = trained(command, data__text="note", data__hash_bits=12)
    tracemalloc.start()
    found = run.predict({"note": [f"good {x}" for x in range(20_000)] + ["bad " * 25_000]})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20_000 * 100_000 / 20 and found[-1] == run.predict({"note": ["bad"]})[0]


def test_an_unseen_category_is_counted_and_none_is_missing(command, capsys):
    pd.DataFrame({"k": ["None", "some"] * 50, "y": [1.5, -1] * 50}).to_csv("d.csv", index=False)
    live = trained(command).live()
    assert live.predict_one({"k": "None"}) == pytest.approx(1.5, abs=0.1)
    for cell in (None, "secret"):
        both = live.predict_one({"k": cell}), *live.predict({"k": [cell]})
        assert both == pytest.approx([live.params[0, -1]] * 2)
        live.learn_one({"k": cell}, 0.0)
    assert list(live.counts.values()) == [1, 1, 0, 0, 0] and capsys.readouterr() == ("", "")


@pytest.mark.parametrize("delay", [0, "3h"])
def test_an_event_that_comes_late_is_learnt_singly_as_in_a_file(command, monkeypatch, delay):
    rng = np.random.default_rng(0)
    hours = np.arange(330) - rng.choice([0, 2, 30], 330, p=[0.9, 0.05, 0.05]) * (
        np.arange(330) > 230
    )
    frame = pd.DataFrame({"when": pd.Timestamp("2024-02-20") + pd.to_timedelta(hours, "h")})
    frame.assign(y=(labels := rng.normal(size=330))).to_csv("d.csv", index=False)
    keys = {"data__time": "when", "data__lags": "1,1d", "data__label_delay": delay}
    keys |= {"data__calendar": "hour", "step_sizes": 0.01}
    whole, head = (trained(command, "d.csv", f"to{x}", data__limit=x, **keys) for x in (330, 230))
    live, made = head.live(), []
    monkeypatch.delattr(
        row_encoder.RowEncoder, "encode_batch"
    )  # A batch of one costs 100 times as much.
    for row, label in zip(frame[230:].to_dict("records"), labels[230:], strict=True):
        made.append(live.predict_one(row))
        live.learn_one(row, label)
    errors = np.sqrt(2 * whole.curve()["window_loss"][230:])
    np.testing.assert_allclose(np.abs(made - labels[230:]), errors, rtol=1e-3, atol=1e-4)
    assert np.count_nonzero(hours < np.maximum.accumulate(hours))
    np.testing.assert_allclose(live.params, whole.params, rtol=1e-3, atol=1e-5)
