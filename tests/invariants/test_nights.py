"""Night by night equals all at once: however a file grew, its results are a fresh run's."""

import numpy as np
import pandas as pd
import pytest

import rolling_regret as rr
from tests.invariants import runs, tables

FIELDS = ("window", "samples", "status", "mean_loss", "worst_loss", "error", "baselines")


def run_night(command, table, count, workdir, learners):
    """Runs the table's first rows. The command chooses the window, where there are times."""
    table.frame[:count].to_csv("table.csv", index=False)
    keys = table.keys | {"learners": learners, "step_sizes": 0.003, "regret__enabled": False}
    if "t" not in table.frame:
        keys["window"] = runs.WINDOW
    command(data__path="table.csv", workdir=workdir, **keys)
    return rr.load(workdir)


@pytest.mark.parametrize(
    ("kind", "seed", "learners"),
    [
        ("late_orders", 0, "ogd"),
        ("shops", 0, "ogd"),
        *(
            pytest.param(kind, seed, runs.TEAMS["main"]["learners"], marks=runs.EXHAUSTIVE)
            for seed, kind in enumerate(tables.KINDS, start=1)
        ),
    ],
)
def test_a_file_that_grew_gives_a_fresh_runs_results(command, kind, seed, learners):
    table = tables.make_table(kind, seed)
    for count in tables.cut_into_nights(np.random.default_rng(seed), len(table.frame), least=20):
        nightly = run_night(command, table, count, "nightly", learners)
    fresh = run_night(command, table, len(table.frame), "fresh", learners)

    rows = table.frame[-5:]
    if "t" in rows:
        rows = rows.assign(t=rows.t.max() + pd.Timedelta(days=1))
    for grown, whole in zip(nightly.runs, fresh.runs, strict=True):
        for field in FIELDS:
            assert grown.summary[field] == whole.summary[field], (whole.learner, field)
        np.testing.assert_equal(grown.curve(), whole.curve())
        np.testing.assert_array_equal(grown.predict(rows), whole.predict(rows))


@pytest.mark.parametrize("kind", ["late_orders", "shops"])
def test_a_night_that_changes_no_choice_learns_only_its_rows(command, kind):
    table = tables.make_table(kind, seed=0)
    head = table._replace(frame=table.frame[:-4])
    for grown in (head, table):
        runs.run_table(command, grown, "main", learners="ogd")
    assert rr.load("out").summary["resumed_at"] == len(head.samples)


@pytest.mark.parametrize(
    ("fault", "has_classes", "seed"),
    [
        ("new_region", False, 0),
        pytest.param("new_region", True, 1, marks=runs.EXHAUSTIVE),
        pytest.param("bias", True, 2, marks=runs.EXHAUSTIVE),
        pytest.param("large_errors", False, 3, marks=runs.EXHAUSTIVE),
        pytest.param(None, False, 4, marks=runs.EXHAUSTIVE),
    ],
)
def test_a_log_that_grew_gets_a_fresh_runs_verdict(command, fault, has_classes, seed):
    log = tables.make_log(fault, seed, has_classes)
    for count in tables.cut_into_nights(np.random.default_rng(seed), len(log), least=300):
        nightly = runs.run_log(command, tables.cut_log(log, count))
    fresh = runs.run_log(command, log, workdir="fresh")
    assert nightly["audit"]["verdict"] == fresh["audit"]["verdict"]
    for field in FIELDS:
        assert nightly[field] == fresh[field], field
    assert nightly["audit"]["findings"] == fresh["audit"]["findings"]
