"""The trained models that a workdir stores."""

import pathlib
import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse

import rolling_regret as rr
from tests.experiment.test_command import QUICK


@pytest.mark.exhaustive
def test_predict_takes_raw_rows_in_another_process(command):
    rng = np.random.default_rng(0)
    rows = zip(1000 + 50 * rng.normal(size=3000), rng.choice(["red", "blue"], 3000), strict=True)
    lines = (
        f"2024-01-01,{c},{x},{'big' if x > 1000 or c == 'red' else 'small'}\n" for x, c in rows
    )
    pathlib.Path("data.csv").write_text("day,colour,size,y\n" + "".join(lines))
    command(data__scale="standard", **QUICK)
    code = (
        "import rolling_regret as rr; best = rr.load('out').best;"
        "print(*best.predict({'Size': [900, 1100, 950], 'colour': ['blue', 'blue', 'red']}),"
        "*best.predict([['blue', 900]]), *best.predict([{'colour': 'red', 'size': None}]),"
        "best.columns)"
    )
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert shown.stdout == "small big big small big ['colour', 'size']\n"
    with pytest.raises(rr.InputError, match="lack the columns 'size'"):
        rr.load("out").best.predict({"colour": ["red"]})


def test_a_sparse_run_stores_the_librarys_weights(command):
    settings = {"data__generator": "targeting", "data__limit": 3000, "learners": "convg_adam"}
    command(step_sizes=0.05, regret__enabled=False, **settings)
    stream, best = rr.streams.generate("targeting").take(3000), rr.load("out").best
    expected = rr.run(rr.convg_adam(0.05), rr.Linear("hinge", 13_347, 3), stream.scaled("none"))
    np.testing.assert_array_equal(best.params, expected.params)
    rows = stream.take(50).arrays()[0]
    scores = sparse.hstack([rows, np.ones((50, 1))]) @ best.params.T
    np.testing.assert_array_equal(best.predict(rows), scores.argmax(axis=1))


def test_categories_and_truth_values_match_in_any_type(command):
    rows = (f"0{i % 3},{i % 2 == 0},{i % 3 == 1 and i % 2 == 0}\n" for i in range(3000))
    pathlib.Path("data.csv").write_text("store,open,y\n" + "".join(rows))
    command(data__categorical="store", **QUICK)
    best = rr.load("out").best
    assert best.predict([[1.0, 1], [2.0, 1], [1.0, 0]]).tolist() == [True, False, False]
    with pytest.warns(UserWarning, match="category not seen.*: 1"):
        best.predict({"store": [7], "open": [True]})
    with pytest.raises(rr.InputError, match="same length"):
        best.predict({"store": [1, 2], "open": [True]})


@pytest.mark.exhaustive
def test_the_networks_learn_labels_of_any_size_alike(command):
    features, labels = rr.streams.generate("teacher").take(4000).arrays()
    errors = []
    for size in (2.0**-14, 2.0**20):
        np.savez("data.npz", X=features, y=size * labels)
        command(
            data__path="data.npz", learners="dnn_gd,dnn_adam", step_sizes=0.01, workdir=str(size)
        )
        runs = rr.load(str(size)).runs
        errors.append([run.summary["error"]["mean"] / size**2 for run in runs])
        errors[-1] += [np.mean((run.predict(features) / size - labels) ** 2) for run in runs]
    np.testing.assert_allclose(*errors, rtol=1e-4)
    assert max(errors[0]) < labels.var() / 4
