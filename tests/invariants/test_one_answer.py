"""The command, a stored run, and `Live` by row, batch or id agree. Predicting teaches nothing."""

import jax
import numpy as np

from tests.invariants import runs, tables


def split_steps(table, first, stop):
    """Splits some samples into those that are predicted together: one time's, or a single row."""
    samples = table.samples.reset_index(drop=True)
    steps = samples.t if "shop" in samples else samples.index.to_series()
    # The ends may cut a step in two, so those steps are left out.
    return [samples[steps == step] for step in steps[first:stop].unique()][1:-1]


def assert_agree(predictions, expected, name):
    np.testing.assert_allclose(predictions, expected, rtol=1e-4, atol=1e-3, err_msg=name)


def check_next_step(stored, step, expected):
    """Every way to ask about the next rows gives the command's answer, and moves no weight."""
    live = stored.live()
    weights = live.params
    rows = step.drop(columns="y")
    records = rows.to_dict("records")
    answers = {
        "stored": stored.predict(rows),
        "batch": live.predict(rows),
        "row": [live.predict_one(row) for row in records],
        "id": [live.predict_one(row, id=number) for number, row in enumerate(records)],
    }
    for way, predictions in answers.items():
        assert_agree(predictions, expected[step.index], f"{stored.learner}, {way}")
    jax.tree.map(np.testing.assert_array_equal, live.params, weights)


def check_replay(stored, steps, expected):
    """Learning by row and by batch both follow the command, whatever is predicted meanwhile."""
    by_row = stored.live()
    by_batch = stored.live()
    unasked = stored.live()
    for step in steps:
        rows = step.drop(columns="y")
        assert_agree(by_batch.predict(rows), expected[step.index], f"{stored.learner}, batches")
        by_batch.learn(rows, step.y)
        for number, row in rows.to_dict("index").items():
            assert_agree(by_row.predict_one(row), expected[number], f"{stored.learner}, rows")
            by_row.learn_one(row, step.y[number])
            unasked.learn_one(row, step.y[number])
    jax.tree.map(np.testing.assert_array_equal, by_row.params, unasked.params)


def check_labels_by_id(stored, steps, expected):
    """Labels that come by id, as soon as their step is over, teach what the command learnt."""
    live = stored.live()
    for step in steps:
        records = step.drop(columns="y").to_dict("index")
        predictions = [live.predict_one(row, id=number) for number, row in records.items()]
        assert_agree(predictions, expected[step.index], f"{stored.learner}, ids")
        for number, label in step.y.items():
            live.label(number, label)


@runs.on_every_learner
def test_every_way_to_predict_gives_the_commands_answer(command, team, kind, seed):
    table = tables.make_table(kind, seed)
    stop = len(table.samples) - runs.WINDOW
    steps = split_steps(table, stop - np.random.default_rng(seed).integers(18, 26), stop)
    head = table._replace(frame=table.frame[: table.samples.index[steps[0].index[0]]])

    wholes = runs.run_table(command, table, team, "whole")
    for whole, stored in zip(wholes, runs.run_table(command, head, team, "head"), strict=True):
        expected = runs.read_predictions(whole)
        check_next_step(stored, steps[0], expected)
        check_replay(stored, steps, expected)
        if "data__label_delay" not in table.keys:
            check_labels_by_id(stored, steps, expected)
