"""A config file's own models, streams, learners and keys."""

import pathlib
import subprocess

import jax
import matplotlib
import numpy as np
import optax
import pytest

import rolling_regret as rr
from experiments import common
from rolling_regret.cli import flags as command_flags
from rolling_regret.config import config_file
from rolling_regret.experiment import plan
from tests import reference
from tests.experiment.test_resume import samples, wait_for

OWN = """
import jax.numpy as jnp, numpy as np, optax, rolling_regret as rr
def get_config():
    own = {"data.generator": "mine", "model.name": "mine", "user.shift": 0.0, "user.gain": 1.0}
    return own | {"learners": "ogd", "step_sizes": 0.1, "window": 20, "stride": 1}
def streams():
    def mine(config):
        x = np.random.default_rng(config.data.seed).normal(size=(90, 2, 2))
        for part in np.split(x, 9):
            yield {"x": part, "on": part[:, 0, 0] > 0}, part.sum((1, 2)) + config.user.shift
    return {"mine": mine}
def models():
    def mine(config, stream):
        def loss(w, sample, label, key):
            error = config.user.gain * jnp.sum(w * sample["x"]) - label
            return error**2 / 2, {"near": abs(error) < 1, "error": error * sample["on"]}
        return rr.Custom(lambda key: stream.example["x"], loss)
    return {"mine": mine}
"""
SWEEP = """
def sweep(add):
    for seed in range(3):
        for shift, gain in ((0.0, 1.0), (0.0, 0.5), (2.0, 1.0)):
            add({"user.shift": shift, "user.gain": gain}, seed=seed)
"""


def written(text):
    pathlib.Path("c.py").write_text(text)
    return "--config=c.py"


def own_errors(seed, shift=0.0, gain=1.0):
    x = np.random.default_rng(seed).normal(size=(90, 4))
    weights, errors = np.zeros(4), []
    for row in x:
        errors.append(gain * weights @ row - row.sum() - shift)
        weights -= 0.1 * errors[-1] * gain * row
    return np.array(errors), x[:, 0] > 0


def test_an_own_model_on_an_own_stream_with_its_metrics(command):
    command(written(OWN), "--config.user.gain=0.5", data__seed=4)
    (errors, on), curve = own_errors(4, gain=0.5), rr.load("out").best.curve()
    for column, values in {
        "window_loss": 20 * errors**2 / 2,
        "near": abs(errors) < 1,
        "metric_error": errors * on,
    }.items():
        np.testing.assert_allclose(curve[column], reference.sums(values, 20) / 20, atol=1e-4)


def test_the_table_averages_seeds_and_ranks_other_streams_apart(command):
    command(written(OWN + SWEEP))
    rows = rr.load("out").table().to_pylist()
    assert [(x["problem"], x["rank"], x["seeds"]) for x in rows] == [
        ("user.shift = 0.0", 1, 3),
        ("user.shift = 0.0", 2, 3),
        ("user.shift = 2.0", 1, 3),
    ]
    for row in rows:
        errors = [own_errors(seed, row["user.shift"], row["user.gain"])[0] for seed in range(3)]
        worst = [reference.sums(x**2 / 2, 20).max() for x in errors]
        assert row["worst_loss"] == pytest.approx(np.mean(worst), rel=1e-4)
        assert row["worst_loss_std"] == pytest.approx(np.std(worst, ddof=1), rel=1e-3)
        assert row["near"] == pytest.approx(np.mean(np.abs(errors) < 1))


def test_one_diverged_seed_counts_against_its_row(command):
    unlucky = OWN.replace("config.user.gain *", "(1 + 99 * config.seed * config.user.gain) *")
    sweep = "def sweep(add): [add({'user.gain': g}, seed=s) for g in (1.0, 0.0) for s in (0, 1)]"
    command(written(unlucky + sweep))
    steady, lost = rr.load("out").table().to_pylist()
    assert (steady["user.gain"], steady["diverged"]) == (0, 0)
    assert (lost["seeds"], lost["diverged"], lost["worst_loss"]) == (2, 1, None)


def test_figures_heed_matplotlibrc_and_embed_truetype(command):
    command(written(OWN))
    style = {"figure.figsize": (5, 2), "font.size": 7, "axes.prop_cycle": "cycler(color=['r'])"}
    with matplotlib.rc_context(style):
        figure = rr.load("out").figures()["metric_near"]
    (line,) = figure.axes[0].lines
    assert (figure.get_figwidth(), figure.axes[0].yaxis.label.get_fontsize()) == (5, 7)
    assert matplotlib.colors.same_color(line.get_color(), "r")
    near = abs(own_errors(0)[0]) < 1
    np.testing.assert_allclose(line.get_ydata(), reference.sums(near, 20) / 20)
    figure.savefig("near.pdf")
    saved = pathlib.Path("near.pdf").read_bytes()
    assert b"/FontFile2" in saved and b"/Type3" not in saved


@pytest.mark.exhaustive
def test_a_flax_sweep_is_killed_and_resumed(command):
    path = common.CONFIGS / "flax_mlp.py"
    assert len(path.read_text().splitlines()) < 40
    shorter = path.read_text().replace("(0, 1), (8, 32), (0.0, 0.3)", "[1], (7, 32), [0.3]")
    flags = [written(shorter), "--config.step_sizes=0.003", "--config.data.limit=14000"]
    whole = command(*flags, workdir="whole")
    with subprocess.Popen(common.command("out", *flags, "--save_seconds=0")) as process:
        wait_for(lambda: samples("out"), process)
        process.kill()
    resumed = command(*flags, draw=True)
    assert resumed["resumed_at"] < 14_000 and resumed["runs"] == whole["runs"]
    for ours, unbroken in zip(rr.load("out").runs, rr.load("whole").runs, strict=True):
        np.testing.assert_equal(ours.curve(), unbroken.curve())
        assert ours.curve()["accuracy"].max() > 0.7
    assert "Window accuracy" in pathlib.Path("out/report.html").read_text()


@pytest.mark.exhaustive
def test_learners_of_every_signature(command):
    config = """
import optax, rolling_regret as rr
def get_config(): return {"user.b1": 0.5, "learners": "two,none,net", "model.intercept": False}
def learners():
    return {"two": lambda step, config: rr.convg_adam(step, config.user.b1),
            "none": lambda: optax.sgd(0.02),
            "net": lambda step: optax.chain(optax.clip(1e9), rr.dnn_adam(step, xi=2.0))}
"""
    common_keys = {"data__generator": "teacher", "data__limit": 60, "window": 20}
    common_keys |= {"step_sizes": 0.05, "model__intercept": False}
    two, none, net = command(written(config), **common_keys)["runs"]
    data = rr.streams.generate("teacher").take(60).arrays()
    for run, rule in ((two, reference.ConvgAdam(0.05, 0.5)), (none, reference.OGD(0.02))):
        losses, _ = reference.run(rule, "squared", (1, 4), *data)
        assert run["mean_loss"] == pytest.approx(losses.mean(), rel=1e-4)
    (named,) = command(workdir="named", learners="dnn_adam", optimizer__xi=2, **common_keys)["runs"]
    assert none["step_size"] is None
    assert net["mean_loss"] == pytest.approx(named["mean_loss"], rel=1e-4)


def test_the_rest_of_the_papers_settings_reach_their_rules(command):
    betas = {"b11": 0.5, "b12": 0.6, "b21": 0.7, "b22": 0.9, "gamma1": 0.95, "gamma2": 0.8}
    settings = {f"optimizer__{name}": x for name, x in (betas | {"alpha": 0.3}).items()}
    settings |= {"data__generator": "teacher", "data__limit": 60, "window": 20, "step_sizes": 0.3}
    settings |= {"learners": "dnn_adam,convg_adam_diminishing,amsgrad_diminishing"}
    settings |= {"domain__kind": "ball", "domain__radius": 0.5, "model__intercept": False}
    runs = command(regret__enabled=False, **settings)["runs"]
    data, ball = rr.streams.generate("teacher").take(60).arrays(), rr.Ball(0.5)
    project = optax.stateless(lambda x, w: optax.projections.projection_l2_ball(w + x, 0.5) - w)

    def diminishing(count):
        return 0.3 / jax.numpy.sqrt(count + 1)

    pairs = [
        (rr.dnn_adam(0.3, **betas, domain=ball, alpha=0.3), None),
        (rr.convg_adam(diminishing, domain=ball), rr.Linear("squared", 4)),
        (optax.chain(optax.amsgrad(diminishing, 0.8, 0.81), project), rr.Linear("squared", 4)),
    ]
    for run, (optimizer, model) in zip(runs, pairs, strict=True):
        model = model or rr.Network(4, "dnn_adam", radius=(1.5 / 0.4) ** 0.5)
        losses = rr.run(optimizer, model, data).losses
        assert run["mean_loss"] == pytest.approx(losses.mean(), rel=1e-4)


def test_equation_3_is_the_worst_window_of_the_mean_over_seeds(command):
    sweep = written("def sweep(add): [add(seed=seed) for seed in range(3)]")
    settings = {"data__generator": "teacher", "data__limit": 200, "model__intercept": False}
    command(sweep, data__seed=5, learners="dnn_gd", step_sizes=0.1, window=20, stride=1, **settings)
    results, (x, y) = rr.load("out"), rr.streams.generate("teacher", seed=5).take(200).arrays()
    fits = (np.linalg.lstsq(x[p : p + 20], y[p : p + 20])[1][0] / 2 for p in range(181))
    regrets = np.array([run.curve()["window_loss"] for run in results.runs]) - list(fits)
    (row,) = results.table().to_pylist()
    assert row["expected_regret_upper"] == pytest.approx(regrets.mean(axis=0).max(), rel=1e-4)
    assert row["expected_regret_upper"] < 0.999 * regrets.max(axis=1).mean()


def test_a_network_for_classes_predicts_and_goes_on_within_a_batch(command, table):
    settings = {"data__path": "data.csv", "learners": "dnn_adam", "step_sizes": 0.03}
    settings |= {"model__loss": "logistic", "batch_size": 7}
    command(workdir="whole", **settings)
    command(data__limit=4990, **settings)
    whole, live = rr.load("whole").best, rr.load("out").best.live()
    rows = [dict(zip("abc", row, strict=True)) for row in table[0][-10:].tolist()]
    for row, label in zip(rows, table[1][-10:].tolist(), strict=True):
        live.learn_one(row, label)
    np.testing.assert_allclose(live.predict_proba(rows), whole.predict_proba(rows), atol=1e-5)
    assert whole.curve()["error"][15] < 0.45  # Before the concept turns. A guess errs in 0.67.


@pytest.mark.parametrize(
    ("name", "hook"),
    [("model", "models"), ("stream", "streams"), ("get_models", "models"), ("sweeps", "sweep")],
)
def test_a_function_that_is_nearly_a_hook_gets_a_warning(name, hook):
    source = f"def get_config(): return {{}}\ndef {name}(): pass\ndef helper(): pass"
    (line,) = plan.warnings(plan.make(config_file.ConfigFile("c.py", source), {}))
    assert f"{name}()" in line and f"Did you mean {hook!r}?" in line


@pytest.mark.parametrize(
    ("text", "value"), [("7", 7.0), ("1e-3", 0.001), ("None", None), ("x", "kind of 0.0")]
)
def test_a_flag_for_a_users_key_is_read_like_its_value(text, value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ["command", f"--config.user.shift={text}", written(OWN)]
    if isinstance(value, str):
        with pytest.raises(rr.InputError, match=value):
            command_flags.split(arguments)
    else:
        assert command_flags.split(arguments).overrides == {"user.shift": value}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"model.name": "mine"', '"model.name": "mien"', "Did you mean 'mine'?"),
        ('return rr.Custom(lambda key: stream.example["x"], loss)', "return loss", "must return a"),
        ('sample["on"]', 'sample["off"]', "c.py, line 16: KeyError"),
        ('sample["on"]', 'sample["x"]', "one number per sample"),
        ("part.sum((1, 2))", "part.sum((0, 2))", "one label per row"),
        ("np.split(x, 9)", "[]", "has no samples"),
    ],
)
def test_a_mistake_in_a_hook_is_one_line(command, old, new, message):
    assert message in command(written(OWN.replace(old, new)), status=2)


@pytest.mark.parametrize(
    ("old", "new"), [("error**2 / 2", "error**2"), ("size=(90, 2, 2)", "1, size=(90, 2, 2)")]
)
def test_changed_code_is_not_resumed(command, old, new):
    command(written(OWN), data__limit=40)
    assert "has changed" in command(written(OWN.replace(old, new)), status=2)
