import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import rolling_regret as rr
from rolling_regret._core import chunks
from rolling_regret.data import hashing


def features(columns, **how):
    frame = pd.DataFrame(columns).assign(y=0.5)
    return chunks.dense(rr.streams.read(frame, **how).arrays()[0])


def test_a_hash_is_fixed_for_good_and_spreads_similar_words_evenly():
    assert (
        hashing.hash_word("56789", hashing.make_seed("1234")) == 0xCBF43926
    )  # CRC-32's check value.
    assert hashing.find_bucket(0xCBF43926, 18) == 101799
    hashes = np.array([hashing.hash_word(f"user{i}", 5) for i in range(20_000)], np.uint64)
    assert hashing.find_bucket(hashes, 15).tolist() == [
        hashing.find_bucket(int(x), 15) for x in hashes
    ]
    assert len(set(hashing.find_bucket(hashes, 15))) == pytest.approx(
        2**15 * (1 - np.exp(-20_000 / 2**15)), rel=0.01
    )


def test_tokens_are_words_and_signs_in_lower_case():
    assert hashing.tokenize("Win £5, WIN now!!") == {"win", "£", "5", ",", "now", "!"}
    assert hashing.tokenize("a_b\t7.0 Ünï\x00") == {"a", "_", "b", "7", ".", "0", "ünï"}
    assert not hashing.tokenize("")


def test_equal_words_share_a_feature_within_their_column():
    rows = features({"a": [7, 8, None], "b": ["7", "7", "NA"]}, hashed=["a", "b"])
    assert (rows @ rows.T).tolist() == [[2, 1, 0], [1, 2, 0], [0, 0, 1]]
    assert (features({"a": ["7", "8"]}, hashed="a") <= rows[:2]).all()
    rows = features({"t": ["a b a", "B c", None]}, text="t")
    assert (rows @ rows.T).tolist() == [[2, 1, 0], [1, 2, 0], [0, 0, 0]]


def test_calendar_parts_and_products():
    times, x = pd.date_range("1969-12-25", periods=200, freq="41h"), np.arange(200.0) % 9
    parts = {
        "hour": times.hour,
        "weekday": times.day_of_week,
        "day": times.day - 1,
        "month": times.month - 1,
    }
    found = features(
        {"t": times, "x": x}, time="t", calendar=list(parts), cross=["weekend*x", "x*x"]
    )
    expected = [
        np.eye(size)[part] for size, part in zip((24, 7, 31, 12), parts.values(), strict=True)
    ]
    crossed = np.eye(2)[1 * (times.day_of_week >= 5)] * x[:, None]
    np.testing.assert_array_equal(found, np.column_stack([x, *expected, crossed, x * x]))
    with pytest.raises(rr.InputError, match="Did you mean 'weekday'"):
        features({"t": times, "x": x}, time="t", cross="x*weekdy")


def test_a_column_that_is_left_out_names_the_key_that_would_use_it():
    frame = pd.DataFrame(
        {"id": [f"u{i}" for i in range(30)], "t": pd.date_range("2024", periods=30)}
    )
    notes = " ".join(rr.streams.read(frame.assign(x=0.5, y=1.5)).notes)
    assert "data.hashed" in notes and "data.text" in notes and "data.time" in notes


@pytest.mark.parametrize(
    "kind", [pd.DataFrame, lambda x: pd.DataFrame(x).convert_dtypes(), pl.DataFrame, pa.table]
)
def test_frames_go_where_paths_and_arrays_do(kind):
    columns = {"x": [0.5, 2.0, -1.0, 3.0], "flag": [True, False, True, True]}
    labels, expected = [1.5, 2.5, 0.5, 4.5], np.column_stack(list(columns.values()))
    frame, model, rule = kind(columns | {"y": labels}), rr.Linear("squared", 2), rr.ogd(0.1)
    np.testing.assert_array_equal(rr.streams.read(frame, target="y").arrays()[0], expected)
    data, losses = (kind(columns), frame["y"]), rr.run(rule, model, (expected, labels)).losses
    np.testing.assert_array_equal(rr.run(rule, model, data).losses, losses)
    np.testing.assert_allclose(
        rr.scan_stream(rule, model, rr.init_state(rule, model), data)[1].losses, losses, 1e-6
    )
    assert (
        rr.window_regret(losses, model, data, 3).worst
        == rr.window_regret(losses, model, (expected, labels), 3).worst
    )
    assert rr.window_optima(model, data, 3).lower.shape == (2,)


def test_learn_takes_flags_and_no_numbers():
    with pytest.raises(rr.InputError, match="True or False"):
        rr.Learner(rr.ogd(0.1), rr.Linear("squared", 1)).update(([[1.0]], [1.0]), learn=[0.5])
