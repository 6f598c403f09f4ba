"""Each kind of problem through the command, against plain loops in NumPy."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import rolling_regret as rr
from rolling_regret.config import config_file, keys
from rolling_regret.experiment import group, plan, setup, sources

RNG = np.random.default_rng(0)
X, Y, W = RNG.uniform(0.5, 1.5, (120, 2)), RNG.uniform(0, 3, (120, 2)), RNG.uniform(0, 2, 120)
STEP, WINDOW = 0.05, 30
PLAIN = {"data__path": "d.csv", "data__scale": "none", "model__intercept": False}
PLAIN |= {"learners": "ogd", "step_sizes": STEP, "window": WINDOW}
SINGLE = PLAIN | {"data__target": "a", "data__ignore": "b,w", "regret__enabled": False}
OWN = "import jax.numpy as jnp\nK = {}\ndef losses():\n    return dict(mine=lambda s, y: K * {})\n"


@pytest.fixture(autouse=True)
def file(tmp_path):
    rows = np.column_stack([X, Y, W])
    np.savetxt(tmp_path / "d.csv", rows, delimiter=",", header="p,q,a,b,w", comments="")


def descended(slope, labels, weights=None, delay=0):
    """Gradient descent's scores `(n, outputs)`, and its last weights."""
    params, scores = np.zeros((labels.shape[1], 2)), []
    for t, row in enumerate(X):
        scores.append(params @ row)
        if (s := t - delay) >= 0:
            weight = 1 if weights is None else weights[s]
            params = params - STEP * weight * np.outer(slope(params @ X[s], labels[s]), X[s])
    return np.array(scores), params


def windows(values):
    return sliding_window_view(values, WINDOW).sum(axis=1)


def huber(residual):
    return np.where(abs(residual) < 0.5, residual**2 / 2, 0.5 * abs(residual) - 0.125)


def test_weights_and_two_outputs_with_late_labels_and_a_resume(command):
    settings = PLAIN | {"data__target": "a,b", "data__weight": "w", "data__label_delay": 3}
    command(data__limit=50, **settings)
    (run,) = command(**settings)["runs"]
    scores, params = descended(np.subtract, Y, W, delay=3)
    squares = np.square(scores - Y)
    losses = windows(W * squares.sum(axis=1) / 2)
    root = np.sqrt(W)[:, None]
    fits = [np.linalg.lstsq((root * X)[t:][:WINDOW], (root * Y)[t:][:WINDOW]) for t in range(91)]
    regret = (losses - [fit[1].sum() / 2 for fit in fits]).max()
    assert run["worst_loss"]["value"] == pytest.approx(losses.max(), rel=1e-5)
    assert run["worst_regret"]["upper"] == pytest.approx(regret, rel=1e-4)
    errors = squares.mean(axis=1)
    expected = {"mean": W @ errors / W.sum(), "worst": (windows(W * errors) / windows(W)).max()}
    assert run["error"] == pytest.approx(expected, rel=1e-5)
    means = [np.average(Y[: t - 3], 0, W[: t - 3]) if t > 3 else [0, 0] for t in range(120)]
    baseline = np.average(np.square(means - Y).mean(axis=1), weights=W)
    assert run["baselines"]["running_guess"]["mean"] == pytest.approx(baseline)
    assert "weighted mean squared error" in command.read_page() and "a, b, 2 numbers" in command.err
    np.testing.assert_allclose(rr.load("out").best.predict(X), X @ params.T, rtol=1e-4)


def test_a_pipe_must_replay_the_same_weights(command, tmp_path):
    def piped(**more):
        code = "print(open('d.csv').read())"
        with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as source:
            path = f"/dev/fd/{source.stdout.fileno()}"
            return command(**SINGLE | {"data__path": path, "data__weight": "w"} | more)

    piped(data__limit=50)
    (run,) = piped()["runs"]
    scores, _ = descended(np.subtract, Y[:, :1], W)
    assert run["mean_loss"] == pytest.approx(np.mean(W * (scores - Y)[:, 0] ** 2) / 2, rel=1e-5)
    text = (tmp_path / "d.csv").read_text()
    (tmp_path / "d.csv").write_text(text.replace(f"{W[3]:.18e}", "7"))
    assert "does not begin with the samples" in piped(status=2)


def test_the_bound_allows_for_the_weights(command):
    settings = SINGLE | {"data__weight": "w", "domain__kind": "box", "model__loss": "huber"}
    (run,) = command(**settings)["runs"]
    gradient = (W * X.max(axis=1)).max()
    assert run["bound"] == pytest.approx(2 * 2**2 / (2 * STEP) + STEP * WINDOW * gradient**2)


def test_a_quantile_is_judged_by_its_coverage(command):
    (run,) = command(model__loss="pinball", model__quantile=0.3, burn_in=20, **SINGLE)["runs"]
    scores, _ = descended(lambda s, y: np.where(s < y, -0.3, 0.7), Y[:, :1])
    covered = Y[:, 0] <= scores[:, 0]
    shares = windows(covered) / WINDOW
    assert run["error"]["mean"] == pytest.approx(covered.mean())
    assert run["error"]["worst"] == pytest.approx(shares[run["error"]["start"]])
    assert abs(run["error"]["worst"] - 0.3) == pytest.approx(abs(shares[20:] - 0.3).max())
    assert f"{covered.mean():.1%}, for an aim of 30%" in command.read_page()
    assert "running mean" not in command.read_page() and not run["baselines"]


@pytest.mark.exhaustive
def test_a_comparators_ball_that_is_too_small_is_named(command):
    command(model__loss="huber", regret__radius=1e-3, **SINGLE | {"regret__enabled": True})
    assert "Raise regret.radius" in command.said


def test_huber_judges_the_baselines_by_its_own_loss(command):
    (run,) = command(model__loss="huber", model__delta=0.5, **SINGLE)["runs"]
    scores, _ = descended(lambda s, y: np.clip(s - y, -0.5, 0.5), Y[:, :1])
    assert run["error"]["mean"] == pytest.approx(huber(scores - Y)[:, 0].mean(), rel=1e-5)
    repeated = huber(np.diff(Y[:, 0], prepend=0)).mean()
    assert run["baselines"]["last_label"]["mean"] == pytest.approx(repeated)


def test_poisson_predicts_a_count(command):
    command(model__loss="poisson", **SINGLE)
    _, params = descended(lambda s, y: np.exp(s) - y, Y[:, :1])
    np.testing.assert_allclose(rr.load("out").best.predict(X), np.exp(X @ params[0]), rtol=1e-4)


def test_a_config_files_loss_is_used_checked_and_fingerprinted(command, tmp_path):
    def run(factor, body, **more):
        (tmp_path / "c.py").write_text(OWN.format(factor, body))
        return command("--config=c.py", model__loss="mine", **SINGLE, **more)

    assert "c.py, line 4: NameError" in run(1, "oops", status=2)
    (found,) = run(1, "jnp.log(jnp.cosh(s[0] - y))")["runs"]
    scores, _ = descended(lambda s, y: np.tanh(s - y), Y[:, :1])
    assert found["loss"] == "mine"
    assert found["mean_loss"] == pytest.approx(np.log(np.cosh(scores - Y))[:, 0].mean(), rel=1e-5)
    assert "losses() has changed" in run(2, "jnp.log(jnp.cosh(s[0] - y))", status=2)


@pytest.mark.parametrize("source", ["losses = ['hinge']", "def losses(): return ['hinge']"])
def test_a_config_file_may_mean_something_else_by_losses(source):
    assert plan.make(config_file.ConfigFile("c.py", source), {}).runs


@pytest.mark.exhaustive
def test_a_portfolio_needs_no_label_and_every_learner_starts_on_the_simplex(command, tmp_path):
    np.savetxt("r.csv", X[:WINDOW], delimiter=",", header="p,q", comments="")
    (tmp_path / "c.py").write_text("import optax\ndef learners(): return {'own': optax.sgd}")
    settings = {"data__path": "r.csv", "model__loss": "log_wealth", "domain__kind": "simplex"}
    settings |= {"model__intercept": False, "step_sizes": 1e-12, "window": WINDOW}
    runs = command("--config=c.py", learners="own,ogd", regret__rtol=1e-4, **settings)["runs"]
    shares = np.linspace([0, 1], [1, 0], 10_001)
    wealth = (X[:WINDOW] @ shares.T).prod(axis=0)
    for run in runs:
        assert run["worst_loss"]["value"] == pytest.approx(-np.log(wealth[5000]), abs=1e-4)
        lead = np.exp(run["worst_regret"]["upper"])
        assert lead == pytest.approx(wealth.max() / wealth[5000], rel=1e-3)
    assert f"ended with {lead:.3f}"[:-1] in command.read_page() and "Warning" not in command.err


def test_a_simplex_starts_inside_and_warns_of_the_intercept(command):
    settings = SINGLE | {"model__intercept": True, "data__scale": None, "step_sizes": 1e-12}
    (run,) = command(**settings | {"domain__kind": "simplex", "learners": "adam"})["runs"]
    residuals = (X.sum(axis=1) + 1) / 3 - Y[:, 0]
    assert run["mean_loss"] == pytest.approx(np.mean(residuals**2) / 2, rel=1e-5)
    assert "model.intercept=False" in command.err


def test_returns_are_not_taken_for_price_ratios(command):
    np.savetxt("r.csv", X - 1, delimiter=",")
    message = command(data__path="r.csv", model__loss="log_wealth", window=WINDOW, status=2)
    assert f"Sample {(X < 1).any(axis=1).argmax()} " in message and "not a return" in message


def test_a_long_certification_is_announced_with_the_keys_to_set():
    settings = keys.parse_settings({"window": 100_000, "learners": "ogd", "step_sizes": 0.1})
    (planned,) = plan.make(config_file.ConfigFile(), settings).groups
    running = group.RunningGroup(
        setup.make(planned, sources.open_source(planned, None, print)), None
    )
    assert any("regret.rtol" in note for note in running.describe().notes)
