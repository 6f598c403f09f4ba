"""Each column that a key names reaches its own field of `Batch`, by every route."""

import numpy as np
import pandas as pd
import pytest

from rolling_regret._core import codec
from rolling_regret.config import keys
from rolling_regret.data import batch, columns
from rolling_regret.data.readers import cache, files, parsed_rows, shuffle
from rolling_regret.data.schema import Schema

COUNT = 200
RNG = np.random.default_rng(0)
TIMES = 1.7e9 + 3600.0 * np.arange(COUNT)
FRAME = pd.DataFrame(
    {
        "id": np.arange(COUNT),
        "at": TIMES,
        "shop": ["a", "b"] * (COUNT // 2),
        "x": RNG.random(COUNT).round(3),
        "w": RNG.random(COUNT).round(3),
        "p": RNG.random(COUNT).round(3),
        "known": TIMES + 60,
        "y": RNG.random(COUNT).round(3),
    }
)
KEYS = {
    "target": "y",
    "id": "id",
    "time": ("at",),
    "series": ("shop",),
    "weight": "w",
    "logged": ("p",),
    "label_time": "known",
}


def test_the_table_of_roles_names_real_keys_and_fields():
    for spec in columns.ROLE_TABLE.values():
        assert spec.key in keys.DataConfig.model_fields
        assert spec.field in (None, *batch.Batch._fields)


@pytest.mark.parametrize("route", ["one file", "cache", "sorted on disk", "joined"])
def test_each_column_reaches_its_field(route, tmp_path, monkeypatch):
    frame = FRAME
    options = KEYS | {"path": str(tmp_path / "rows.csv")}
    if route == "cache":
        monkeypatch.setattr(cache, "MIN_BYTES", 0)
    elif route == "sorted on disk":
        monkeypatch.setattr(shuffle, "PILE_BYTES", 4000)
        frame = FRAME.sort_values(["shop", "at"])
    elif route == "joined":
        options["labels"] = str(tmp_path / "labels.csv")
        FRAME[["id", "known", "y"]][::-1].to_csv(options["labels"], index=False)
        frame = FRAME.drop(columns=["known", "y"])
    frame.to_csv(options["path"], index=False)

    source = files.open_files(parsed_rows.ReadOptions(**options))
    rows = batch.concatenate(list(source))
    np.testing.assert_array_equal(rows.features[:, 0], FRAME["x"])
    np.testing.assert_array_equal(rows.labels, FRAME["y"])
    np.testing.assert_array_equal(rows.weights, FRAME["w"])
    np.testing.assert_array_equal(rows.time, FRAME["at"])
    np.testing.assert_array_equal(rows.logged, FRAME[["p"]])
    np.testing.assert_array_equal(rows.label_time, FRAME["known"])
    assert [source.series_names[number] for number in rows.series] == list(FRAME["shop"])
    assert codec.from_json(Schema, codec.to_json(source.schema)) == source.schema
