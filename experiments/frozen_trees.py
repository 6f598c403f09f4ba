"""Writes the log of a model that goes stale: boosted trees, fitted to 2011's bike rentals."""

import pathlib
from collections.abc import Sequence

from absl import app

from experiments import common

_LEFT_OUT = ["instant", "dteday", "yr", "casual", "registered", "cnt"]


def write_log(source: pathlib.Path, log: pathlib.Path) -> None:
    """Writes 2012's hours, each with its features, the trees' forecast and the true count."""
    import pandas as pd
    from sklearn import ensemble

    hours = pd.read_csv(source)
    features = hours.drop(columns=_LEFT_OUT)
    in_2011 = hours["yr"] == 0
    trees = ensemble.HistGradientBoostingRegressor(random_state=0)
    trees.fit(features[in_2011], hours["cnt"][in_2011])
    time = pd.to_datetime(hours["dteday"]) + pd.to_timedelta(hours["hr"], "h")
    logged = features.assign(
        time=time, forecast=trees.predict(features).round(1), rentals=hours["cnt"]
    )
    logged[~in_2011].to_csv(log, index=False)


def main(_: Sequence[str]) -> None:
    """Writes the log into the current folder."""
    write_log(common.real_path("bike"), pathlib.Path("bike_log.csv"))
    print("Wrote bike_log.csv.")


if __name__ == "__main__":
    app.run(main)
