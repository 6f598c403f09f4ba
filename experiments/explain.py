"""How often `explain` finds a cause that was planted, and what it says of real streams.

Each stream goes through the command's own code, with its default learners and window.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from absl import app, flags

import rolling_regret as rr
from experiments import common

_STREAMS = flags.DEFINE_integer("streams", 100, "How many streams, of the five causes in turn.")
_FIRST_SEED = flags.DEFINE_integer("first_seed", 0, "That of the first. From 10,000: tuning.")
CAUSES = ("start", "drift", "noise", "outlier", "none")
_ROWS = 8000
_FEATURES = 8
_BURN_IN = 2000  # A stream with no cause must leave out its start.


class Planted(NamedTuple):
    """A table, the keys to run it with, and the feature whose weight moved, with its sign."""

    frame: pd.DataFrame
    keys: dict[str, object]
    moved: tuple[str, float] | None


def plant(cause: str, seed: int, classifies: bool) -> Planted:
    """Draws correlated features of many sizes, and labels with this cause of a bad window."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(_ROWS, _FEATURES)) + rng.uniform(0, 0.7) * rng.normal(
        size=(_ROWS, 1)
    )
    weights = np.tile(rng.normal(size=_FEATURES), (_ROWS, 1))
    noise = np.full(_ROWS, rng.uniform(0.1, 0.5))
    begin = rng.integers(2500, _ROWS - 1500)
    moved = None
    if cause == "drift":
        column = rng.integers(_FEATURES)
        change = rng.choice([-1, 1]) * rng.uniform(2, 4)
        ramp = np.clip((np.arange(_ROWS) - begin) / rng.choice([1, 1, 300]), 0, 1)
        weights[:, column] += change * ramp
        moved = f"x{column}", float(np.sign(change))
    if cause == "noise":
        noise[begin : begin + rng.integers(400, 1500)] *= rng.uniform(3, 6)
    scores = np.sum(features * weights, axis=1)
    labels = scores + noise * rng.normal(size=_ROWS)
    if cause == "outlier":
        rows = begin + rng.integers(500, size=rng.integers(1, 6))
        labels[rows] += rng.choice([-1, 1], len(rows)) * noise[rows] * rng.uniform(30, 300)
    frame = pd.DataFrame(features * 10 ** rng.uniform(-2, 2, _FEATURES)).add_prefix("x")
    frame["y"] = (labels > 0).astype(int) if classifies else labels
    return Planted(frame, {"burn_in": _BURN_IN} if cause == "none" else {}, moved)


def _explain(config: dict[str, object]) -> rr.Explanation:
    with common.scratch() as folder:
        return common.run_without_report(config, folder / "out").best.explain()


def _count_planted() -> Iterator[common.Row]:
    found: dict[str, collections.Counter[str]] = {x: collections.Counter() for x in CAUSES}
    for index in range(_STREAMS.value):
        cause = CAUSES[index % len(CAUSES)]
        # A class cannot be far out, so outliers are always numbers.
        classifies = index // len(CAUSES) % 2 == 1 and cause != "outlier"
        planted = plant(cause, _FIRST_SEED.value + index, classifies)
        # The explanation needs no solves, so none are spent.
        explained = _explain({"data.path": planted.frame, "regret.max_solves": 0, **planted.keys})
        found[cause][explained.cause] += 1
        first = [(name, np.sign(change)) for name, change in explained.weights.items()][:1]
        found[cause]["named"] += first == [planted.moved]
    for cause, counts in found.items():
        yield cause, *(counts[x] for x in CAUSES), counts["named"] if cause == "drift" else ""


def main(_: Sequence[str]) -> None:
    """Prints the planted causes against those found, and with `--data` two real streams."""
    common.print_table(("planted", *CAUSES, "right feature and sign first"), _count_planted())
    if common.DATA.value:
        for name in ("Elec2", "bike"):
            options = common.REAL_STREAMS[name].options
            keys = {f"data.{key}": value for key, value in options.items()}
            print(f"\n{name}: {_explain({'data.path': common.real_path(name), **keys}).text}")


if __name__ == "__main__":
    app.run(main)
