import pathlib
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest

import rolling_regret as rr
from experiments import common
from rolling_regret._core import machine
from rolling_regret.config import keys
from rolling_regret.pipeline import learners
from tests import reference
from tests.cases import exhaustive

QUICK = {"data__path": "data.csv", "window": 200, "step_sizes": 0.1, "regret__enabled": False}


@pytest.mark.parametrize("delay", [0, 3, exhaustive(700)])
def test_the_summary_and_curves_match_a_float64_loop(command, table, delay):
    settings = QUICK | {"regret__enabled": not delay, "model__loss": "logistic", "model__l2": 0.01}
    summary = command(
        data__scale="maxabs", data__label_delay=delay, burn_in=100, stride=7, **settings
    )
    features, labels = table
    features = np.column_stack([features / np.maximum.accumulate(abs(features)), np.ones(5000)])
    curves = pq.read_table("out/curves.parquet").to_pydict()
    assert (summary["format"], summary["resumed_at"], summary["complete"]) == (3, None, True)
    for index, rule in enumerate([reference.OGD(0.1), reference.ConvgAdam(0.1)]):
        run, rows = summary["runs"][index], np.equal(curves["run"], index)
        losses, _ = reference.run(rule, "logistic", (3, 4), features, labels, 0.01, delay)
        sums = reference.sums(losses, 200)
        assert run["mean_loss"] == pytest.approx(losses.mean(), rel=1e-4)
        worst = {
            "value": pytest.approx(sums[100:].max(), rel=1e-4),
            "start": 100 + sums[100:].argmax(),
        }
        assert run["worst_loss"] == worst
        assert np.array(curves["start"])[rows].tolist() == list(range(0, 4801, 7))
        np.testing.assert_allclose(np.array(curves["window_loss"])[rows], sums[::7], rtol=1e-3)
        late = np.append(np.zeros(delay + 1), labels)[:5000]
        assert run["baselines"]["last_label"]["mean"] == pytest.approx(np.mean(late != labels))
        if not delay:
            regret, model = run["worst_regret"], rr.Linear("logistic", 4, 3, 0.01)
            (best,) = reference.optima(model, (features, labels), 200, None, [regret["start"]])
            assert regret["lower"] - 1e-3 <= sums[regret["start"]] - best <= regret["upper"] + 1e-3


def test_flags_in_every_form_and_order(command, table):
    pathlib.Path("c.py").write_text(
        "import ml_collections as m\ndef get_config():\n    c = m.ConfigDict({'window': 50})\n"
        "    c.burn_in = c.get_ref('window') * 2\n    return c\n"
    )
    flags = "--config.window 1e2 --config=c.py --config.data.shuffle --noconfig.regret.enabled"
    lists = {"learners": "('ogd', 'adam')", "step_sizes": "1e-2,1", "data__limit": "1e3"}
    runs = command(*flags.split(), data__path="data.csv", **lists)["runs"]
    found = [(x["learner"], x["step_size"], x["window"], x["burn_in"], x["samples"]) for x in runs]
    assert found == [(name, step, 100, 200, 1000) for name in ("ogd", "adam") for step in (0.01, 1)]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--config.windw=5", "Did you mean 'window'"),
        ("--config.l2=5", "Did you mean 'model.l2'"),
        ("--window=5", "config.window"),
        ("--config.data.path=nothing.csv", "no file nothing.csv"),
        ("--config=nothing.py", "nothing.py cannot be read"),
        ("--config.window=0", "window must be above 0"),
        ("--config.window=2.5", "whole number"),
        ("--config.window=5001", "fewer than the window"),
        ("--config.step_sizes=0.1,-0.1", "step_sizes must be above 0"),
        ("--config.learners=ogdd", "Did you mean 'ogd'"),
        ("--config.model.loss=hing", "Did you mean 'hinge'"),
        ("--config.data.classes=0,1", "has the class '2'"),
        ("--workdir=data.csv", "cannot be a workdir"),
        ("stray.csv", "Unexpected argument"),
    ],
)
def test_a_mistake_gets_one_paragraph_and_status_2(command, table, flag, cause):
    assert cause in command(flag, status=2, **QUICK)
    assert not pathlib.Path("out/summary.json").exists()


def test_help_lists_every_key():
    shown = subprocess.run(
        common.command("unused", "--help"), capture_output=True, text=True, check=True
    )
    assert all(f"--config.{name} " in shown.stdout for name in keys.KEYS)


def test_a_broken_config_names_its_line(command):
    pathlib.Path("c.py").write_text("def sweep(add):\n    add(seed=1)\n    add(sed=2)\n")
    assert "c.py, line 3: There is no config key 'sed'" in command("--config=c.py", status=2)


@pytest.mark.exhaustive
def test_every_named_learner_learns_within_a_box(command):
    names = [x for x in learners.LEARNERS if x not in ("ensemble", "hedge")]  # These take no box.
    settings = {
        "data__generator": "teacher",
        "data__limit": 3000,
        "window": 500,
        "step_sizes": 0.03,
    }
    box = {"domain__kind": "box", "domain__radius": 3, "optimizer__memory": 100}
    box |= {"optimizer__gradient_bound": 30, "optimizer__smoothness": 10}
    runs = command(learners=",".join(names), **settings, **box)["runs"]
    assert [run["learner"] for run in runs] == names
    for run in runs:
        assert run["error"]["mean"] < run["baselines"]["running_guess"]["mean"] / 3
        assert run["worst_regret"]["converged"]
    assert all(run["worst_regret"]["upper"] < run["bound"] for run in runs[:2])
    assert " bound " in command.read_page()


def test_a_sweep_shares_work_and_takes_ones_own_optimizers(command, table, compilations):
    pathlib.Path("c.py").write_text(
        "import math, optax\n"
        "def learners():\n"
        "    return {'mine': optax.sgd, 'eager': lambda s: optax.sgd(math.sqrt(s * s))}\n"
        "def sweep(add):\n"
        "    for window in (100, 300):\n"
        "        for seed in (0, 1):\n"
        "            add({'optimizer.clip': 0.5}, seed=seed, window=window)\n"
    )
    settings = QUICK | {"model__loss": "logistic", "domain__kind": "ball"}
    summary = command("--config=c.py", learners="ogd,mine,eager", **settings)
    assert len(summary["groups"]) == 1 and "seeds give identical runs" in command.err
    assert [run["window"] for run in summary["runs"]] == [100] * 6 + [300] * 6
    np.testing.assert_allclose(
        [run["mean_loss"] for run in summary["runs"]], summary["runs"][0]["mean_loss"], rtol=1e-5
    )
    assert "Paired by seed" in command.read_page() and summary["runs"][3]["overrides"]["seed"] == 1
    compilations.clear()
    many = settings | {"step_sizes": ",".join(map(str, range(1, 11)))}
    command("--config=c.py", workdir="many", learners="ogd,mine", **many)
    assert len(compilations) <= 2


def test_a_diverging_run_is_marked_and_harms_no_other(command):
    settings = {"data__generator": "abrupt_regression", "data__limit": 5000, "learners": "ogd"}
    (alone,) = command(step_sizes=0.03, workdir="alone", **settings)["runs"]
    good, bad = command(step_sizes="0.03,3", **settings)["runs"]
    assert good == alone and "3, diverged" in command.read_page()
    data = rr.streams.generate("abrupt_regression").take(30).scaled("none").arrays()
    totals = reference.run(reference.OGD(3), "squared", (1, 11), *data)[0].cumsum()
    assert (bad["status"], bad["worst_loss"]) == ("diverged", None)
    assert bad["diverged_at"] == np.argmax(totals > 1e6 * np.cumsum(data[1] ** 2 / 2))


def test_every_format_gives_the_same_losses_and_reports_missing_values(command, table):
    features, labels = table
    features[5, 0] = np.nan
    np.savez("data.npz", X=features, y=labels)
    rows = [
        f"{y} 1:{a!r} 2:{b!r} 3:{c!r}\n"
        for (a, b, c), y in zip(features.tolist(), labels, strict=True)
    ]
    pathlib.Path("data.svm").write_text("".join(rows) + "? 1:1\n")
    settings = QUICK | {"model__loss": "logistic", "data__scale": "standard"}
    first, second = (
        command(workdir=x, **settings | {"data__path": f"data.{x}"}) for x in ("npz", "svm")
    )
    assert first["runs"] == second["runs"]
    assert "1 missing feature values" in command.said and "1 rows skipped" in command.said


def test_a_run_that_cannot_fit_is_refused(command, monkeypatch):
    monkeypatch.setattr(machine, "available_bytes", lambda: 8e9)
    pathlib.Path("wide.svm").write_text("".join(f"{i} 60000000:1\n" for i in range(40)))
    assert "40 x 60,000,001 weights" in command(
        "--config.model.loss=hinge", data__path="wide.svm", window=5, status=2
    )


def test_tiny_first_labels_are_no_divergence(command):
    labels = [1e-5, 1e-5, *np.random.default_rng(0).normal(size=200)]
    np.savez("data.npz", X=np.ones((202, 1)), y=labels)
    runs = command(data__path="data.npz", learners="convg_adam", step_sizes=0.3, window=50)["runs"]
    assert runs[0]["status"] == "ok"
