"""Sample weights and several labels stay with their rows."""

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

import rolling_regret as rr
from rolling_regret.data.readers import cache, shuffle

ROWS = np.random.default_rng(0).random((300, 4)).round(6)
ARFF = "@relation r\n" + "".join(f"@attribute {x} numeric\n" for x in "xabw") + "@data\n"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savetxt("d.csv", ROWS, "%.6f", ",", header="x,a,b,w", comments="")
    np.savetxt("d.arff", ROWS, "%.6f", ",", header=ARFF, comments="")
    pyarrow.parquet.write_table(pyarrow.csv.read_csv("d.csv"), "d.parquet")


@pytest.mark.parametrize("path", ["d.csv", "d.arff", "d.parquet"])
def test_a_weight_or_a_target_is_no_feature(path):
    features, labels, weights = rr.streams.read(path, weight="w").arrays()
    np.testing.assert_array_equal(np.column_stack([features, labels, weights]), ROWS)
    stream = rr.streams.read(path, target="b, a", weight=3)
    features, labels, weights = stream.scaled("none").take(7).arrays()
    assert (stream.num_outputs, stream.weighted, stream.classes) == (2, True, None)
    np.testing.assert_array_equal(features, [[x, 1] for x in ROWS[:7, 0]])
    np.testing.assert_array_equal(np.column_stack([labels, weights]), ROWS[:7, [2, 1, 3]])


def test_they_follow_their_rows_through_the_cache_and_a_shuffle_on_disk(monkeypatch):
    monkeypatch.setattr(cache, "MIN_BYTES", 0)
    monkeypatch.setattr(shuffle, "PILE_BYTES", 2000)
    stream = rr.streams.read("d.csv", target="a,b", weight="w", shuffle=True)
    found = np.column_stack(stream.arrays())
    assert found.tolist() != ROWS.tolist() and sorted(found.tolist()) == sorted(ROWS.tolist())
    np.testing.assert_array_equal(np.column_stack(next(stream.chunks_from(5)))[0], found[5])


def test_several_labels_from_a_second_file():
    np.savetxt("x.csv", ROWS[:, [0, 3]], "%.6f", ",", header="x,w", comments="")
    pyarrow.parquet.write_table(pyarrow.csv.read_csv("d.csv").select(["a", "b"]), "y.parquet")
    chunk = rr.streams.read("x.csv", labels="y.parquet", target="a,b", weight="w").arrays()
    np.testing.assert_array_equal(np.column_stack(chunk), ROWS)


def test_a_name_with_a_comma_wins_and_a_row_needs_all_its_labels(tmp_path):
    (tmp_path / "e.csv").write_text('a,b,"a,b"\n1.5,2.5,3.5\n4.5,,6.5\n')
    assert rr.streams.read("e.csv", target="a,b").arrays()[1].tolist() == [3.5, 6.5]
    assert rr.streams.read("e.csv", target="b,a").arrays()[1].tolist() == [[2.5, 1.5]]


def test_arff_rows_carry_their_own_weights(tmp_path):
    (tmp_path / "e.arff").write_text(ARFF + "1,2,3,.5\n1,2,3,.25,{2}\n{0 1, 3 .75}, {0.5}\n")
    assert rr.streams.read("e.arff").arrays()[2].tolist() == [1, 2, 0.5]
    (tmp_path / "e.arff").write_text(ARFF + "1,2,3,.5\n1,2,3,.25,{-2}\n")
    with pytest.raises(rr.InputError, match="line 8 has the weight -2"):
        rr.streams.read("e.arff")


@pytest.mark.parametrize(
    ("last_row", "options", "message"),
    [
        ("1,u,-1,2.5", {"weight": "w"}, "line 4 has the weight -1"),
        ("1,u,,2.5", {"weight": "w"}, "line 4 has no weight"),
        ("1,u,99,2.5", {"weight": "w", "missing": ["99"]}, "line 4 has no weight"),
        ("1,u,1,2.5", {"weight": "k"}, "data.weight needs numbers"),
        ("1,u,1,2.5", {"weight": "y", "target": "y"}, "'y' twice"),
        ("1,u,1,2.5", {"target": "k,y"}, "needs numbers, which 'k' is not"),
        ("1,u,1,2.5", {"target": "w,y", "classify": True}, "not classes"),
    ],
)
def test_what_cannot_be_a_weight_or_an_output_is_refused(last_row, options, message, tmp_path):
    (tmp_path / "e.csv").write_text(f"x,k,w,y\n1,u,1,0.5\n2,v,2,1.5\n{last_row}\n")
    with pytest.raises(rr.InputError, match=message):
        rr.streams.read("e.csv", **options)
