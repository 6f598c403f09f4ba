"""Random frames, through pandas' and pyarrow's own writers, give their own features and labels."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import rolling_regret as rr

COUNT = 60


def random_frame(rng, typed):
    """Only a `typed` format can tell digits or NA that are categories from numbers and gaps."""
    words = [["red", "grün", "a,b"], ["1", "2", "10"], [3, 5, 8], ["NA", "EU", "null"]]
    zone, label = (words[rng.integers(4 if typed else 1)] for _ in range(2))
    columns = {
        "x": rng.normal(size=COUNT),
        "n": rng.integers(-9, 9, COUNT),
        "zone": pd.Categorical(rng.permutation(zone * 20)),
        "at": pd.date_range("2022-05-01 09:00", periods=COUNT, freq=rng.choice(["D", "min"])),
        "clock": [x.time() for x in pd.date_range("2022-05-01", periods=COUNT, freq="min")],
        "y": pd.Categorical(rng.permutation(label * 20)),
    }
    frame = pd.DataFrame({name: columns[name] for name in map(str, rng.permutation([*columns]))})
    ids, days = rng.permutation(COUNT) + 500, pd.date_range("2020-01-01", periods=COUNT)
    indexes = [frame.index, pd.Index(ids), pd.MultiIndex.from_arrays([ids, ids % 3])]
    indexes += [days.rename("day")]
    if typed:  # In CSV, a named index of numbers is a column like any other.
        indexes += [
            pd.Index(ids, name="id"),
            pd.MultiIndex.from_arrays([ids, days], names=["i", "d"]),
        ]
    return frame.set_axis(indexes[rng.integers(len(indexes))])


WRITERS = {
    "pandas csv": lambda frame, path: frame.to_csv(path),
    "pandas tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "arrow csv": lambda frame, path: pyarrow.csv.write_csv(
        pa.table(frame.reset_index(drop=True)), path
    ),
    "pandas parquet": lambda frame, path: frame.to_parquet(path),
    "arrow parquet": lambda frame, path: pq.write_table(pa.table(frame), path, row_group_size=7),
    "parquet by zone": lambda frame, path: frame.to_parquet(path, partition_cols=["zone"]),
    "parquet by label and n": lambda frame, path: pq.write_to_dataset(
        pa.table(frame), path, ["y", "n"]
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("trials", [8, pytest.param(32, marks=pytest.mark.exhaustive)])
def test_round_trip(writer, trials, tmp_path):
    rng = np.random.default_rng(0)
    for trial in range(trials // 4 if " by " in writer else trials):
        frame, path = random_frame(rng, "parquet" in writer), tmp_path / str(trial)
        WRITERS[writer](frame, path)
        stream = rr.streams.read(path, target=None if frame.columns[-1] == "y" else "y")
        features, labels = stream.arrays()
        numeric = [name for name in frame if name in ("x", "n")]
        zones = frame["zone"].astype(str)
        kinds = sorted(set(zones), key=lambda x: int(x) if x.isdigit() else x)
        expected = np.column_stack([frame[numeric], *(zones == kind for kind in kinds)])
        found = zip(features.tolist(), (stream.classes[x] for x in labels), strict=True)
        wanted = zip(expected.tolist(), frame["y"].astype(str), strict=True)
        order = sorted if " by " in writer else list
        assert order(found) == order(wanted)
