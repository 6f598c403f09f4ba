"""The public tables on which `defaults.py` and `ensemble.py` compare learners."""

from typing import NamedTuple

import pandas as pd

from experiments import common

ROWS = 10_000  # The most that are taken from any table.


class TableSource(NamedTuple):
    """A file in `--data` or one of River's data sets, its label, and the columns to leave out."""

    name: str
    target: str | None = None
    left_out: tuple[str, ...] = ()

    def load(self) -> pd.DataFrame:
        """Returns the first rows that have a label, with the label last."""
        frame = self._read().drop(columns=list(self.left_out))
        target = self.target or frame.columns[-1]
        features = frame.columns.drop(target)
        frame = frame[[*features, target]].dropna(subset=target)[:ROWS]
        # A table with no features keeps its row number as one.
        return frame.reset_index(drop=not features.empty)

    def _read(self) -> pd.DataFrame:
        if self.name.endswith(".parquet"):
            return pd.read_parquet(common.data_file(self.name))
        if self.name.endswith((".csv", ".csv.gz")):
            return pd.read_csv(common.data_file(self.name))
        from river import datasets

        dataset = getattr(datasets, self.name)()
        return pd.DataFrame([row | {"label": label} for row, label in dataset])


BIKE = TableSource("bike_hourly.csv", "cnt", ("instant", "dteday", "casual", "registered"))
CENSUS = TableSource(
    "census_log.parquet", "employed", ("id", "year", "prediction", "predicted_probability")
)
