import pathlib
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import rolling_regret as rr
from rolling_regret.metrics import base
from rolling_regret.workdir import curves

RELEASED = pathlib.Path(__file__).parent.parent / "fixtures/release_0_1/late_labels"


def written(workdir, windows):
    columns = {"window_loss": np.random.default_rng(0).random((2, windows))}
    curves.write(workdir, base.Series((0, 1), 3, 3 * np.arange(windows), columns))
    due = dict.fromkeys((0, 1), range(0, 3 * windows, 3))
    curves.check(workdir, due)
    return sorted((workdir / "curves.parquet").iterdir()), due


def test_a_flipped_bit_in_any_byte_is_noticed_or_changes_no_value(tmp_path):
    (path,), _ = written(tmp_path, 3)
    whole, table, unnoticed = path.read_bytes(), pq.read_table(path), 0
    for place in range(0, len(whole), 3):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << place % 8
        path.write_bytes(damaged)
        try:
            (found,) = curves.read_parts(tmp_path)
        except rr.InputError as error:
            assert f"{path} is damaged" in str(error)
        else:
            assert found.equals(table)
            unnoticed += 1
    assert unnoticed <= 3  # Where the footer says that there is a checksum.


@pytest.mark.parametrize("part", range(3))
def test_a_deleted_part_is_noticed(tmp_path, part):
    paths, due = written(tmp_path, 9000)
    paths[part].unlink()
    with pytest.raises(rr.InputError, match=r"is damaged: run 0 .* should have 9,000"):
        curves.check(tmp_path, due)


def test_results_without_their_curves_say_so(tmp_path):
    results = rr.load(shutil.copytree(RELEASED, tmp_path / "out"))
    results.check_curves()
    shutil.rmtree(tmp_path / "out/curves.parquet")
    for read in (results.check_curves, results.best.curve):
        with pytest.raises(rr.InputError, match="is damaged"):
            read()
