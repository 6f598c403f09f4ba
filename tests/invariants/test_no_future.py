"""No prediction depends on a label that was not yet known, or on a later row's features."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from tests.invariants import runs, tables


class Change(NamedTuple):
    """A changed frame, and flags for the samples whose predictions could not have known of it."""

    name: str
    frame: pd.DataFrame
    is_blind: np.ndarray


def change_cell(table, sample, column, amount):
    frame = table.frame.copy()
    frame.loc[table.samples.index[sample], column] += amount
    is_blind = np.arange(len(table.samples)) < sample
    if column == "y":
        is_blind = ~table.find_known()[:, sample]
    return Change(f"{column} of sample {sample} by {amount:g}", frame, is_blind)


def shrink_late_shop(table):
    frame = table.frame.copy()
    frame.loc[frame.shop == "late", "y"] /= 100
    is_late = (table.samples.shop == "late").to_numpy()
    return Change("the late shop's size", frame, ~table.find_known()[:, is_late].any(axis=1))


def draw_changes(table, rng):
    count = len(table.samples)
    places = {
        "first": rng.integers(1, 6),
        "early": rng.integers(20, 100),
        "later": rng.integers(100, count - 2 * runs.WINDOW),
        "last": count - 1,
    }
    for place in places.values():
        yield change_cell(table, place, "y", 1e6)
    yield change_cell(table, places["early"], "y", -0.25)
    yield change_cell(table, places["first"], "z", 1e6)
    yield change_cell(table, places["early"], "z", 30)
    yield change_cell(table, places["later"], "z", 0.25)
    if "shop" in table.frame:
        yield shrink_late_shop(table)


def read_intervals(run):
    """Gives `(samples, 2)` ends. They are equal only if the prediction and the width both are."""
    curve = run.curve()
    return np.column_stack([curve["lower"], curve["upper"]])


@runs.on_every_learner
def test_a_change_moves_no_prediction_that_could_not_know_of_it(command, team, kind, seed):
    table = tables.make_table(kind, seed)
    before = {run.learner: read_intervals(run) for run in runs.run_table(command, table, team)}
    leaks = []
    moved = set()
    for number, change in enumerate(draw_changes(table, np.random.default_rng(seed))):
        changed = table._replace(frame=change.frame)
        for run in runs.run_table(command, changed, team, f"change{number}"):
            old = before[run.learner]
            new = read_intervals(run)
            differs = ~np.isclose(new, old, rtol=0, atol=0, equal_nan=True).all(axis=1)
            if differs.any():
                moved.add(run.learner)
            leaked = differs & change.is_blind[: len(old)]
            if leaked.any():
                size = np.abs(new - old)[leaked].max()
                leaks.append(f"{change.name}: {leaked.sum()} of {run.learner}'s, by {size:.3g}")
    assert not leaks, "\n".join(leaks)
    assert moved == set(before)  # Or the test would pass on predictions that ignore the data.
