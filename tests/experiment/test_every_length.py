"""`regret.every_length`: the command's regret curves, and what the report makes of them."""

import pathlib
import shutil

import numpy as np
import pytest

import rolling_regret as rr
from rolling_regret.config import config_file, keys
from rolling_regret.experiment import checkpointing, plan, runner
from rolling_regret.metrics import every_length
from rolling_regret.regret.curve import certify
from tests.experiment.test_resume import content

SETTINGS = {
    "data.path": "data.csv",
    "data.scale": "none",
    "data.clip_labels": False,
    "learners": "ogd",
    "step_sizes": "0.03,0.3",
    "window": 40,
    "regret.every_length": True,
}
FLAGS = [f"--config.{key}={value}" for key, value in SETTINGS.items()]


def write_table(rows):
    """Writes the first rows of a stream whose weights turn round. Its features get a constant."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(120, 2)).astype(np.float32).astype(float)
    signs = np.where(np.arange(120) < 60, 1, -1)
    labels = (signs * features.sum(axis=1) + 0.1 * rng.normal(size=120)).astype(np.float32)
    table = np.c_[features, labels][:rows]
    np.savetxt("data.csv", table, delimiter=",", header="a,b,y", comments="")
    return np.c_[features, np.ones(120)][:rows], table[:, -1]


def ogd_losses(features, labels, step, radius=np.inf):
    weights = np.zeros(features.shape[1])
    losses = []
    for row, label in zip(features, labels, strict=True):
        residual = row @ weights - label
        losses.append(residual**2 / 2)
        weights = np.clip(weights - step * residual * row, -radius, radius)
    return np.array(losses)


def worst_regret(losses, features, labels, length, burn_in):
    """Solves every window of one length by least squares."""
    regrets = []
    for start in range(burn_in, len(labels) - length + 1):
        rows = slice(start, start + length)
        _, (squares,), *_ = np.linalg.lstsq(features[rows], labels[rows])
        regrets.append(losses[rows].sum() - squares / 2)
    return max(regrets)


def stored_curves(workdir):
    curves = [vars(run.regret_curve()) for run in rr.load(workdir).runs]
    return [{name: np.asarray(value).tolist() for name, value in each.items()} for each in curves]


@pytest.fixture
def calls(monkeypatch):
    """The shape of the losses in each call of `regret_curve`."""
    shapes = []
    original = certify.regret_curve

    def record(losses, *arguments, **options):
        shapes.append(losses.shape)
        return original(losses, *arguments, **options)

    monkeypatch.setattr(certify, "regret_curve", record)
    return shapes


@pytest.mark.parametrize(
    ("rows", "window", "burn_in", "shortest"),
    [(120, 40, 7, 32), pytest.param(20, 5, 0, 5, marks=pytest.mark.exhaustive)],
)
def test_one_call_gives_the_curves_of_brute_force(command, calls, rows, window, burn_in, shortest):
    features, labels = write_table(rows)
    command(*FLAGS, f"--config.window={window}", "--save_seconds=0", burn_in=burn_in)
    assert calls == [(2, rows)]
    lengths = np.arange(shortest, rows - burn_in + 1)
    for run in rr.load("out").runs:
        losses = ogd_losses(features, labels, run.step_size)
        exact = np.array([worst_regret(losses, features, labels, n, burn_in) for n in lengths])
        curve = run.regret_curve()
        np.testing.assert_array_equal(curve.window, lengths)
        assert curve.converged.all() and curve.domain is None and curve.start.min() >= burn_in
        # The command learns in float32.
        assert (curve.lower - 1e-3 <= exact).all() and (exact <= curve.upper + 1e-3).all()
        peak = run.summary["regret_curve"]["peak"]
        assert peak == curve.peak()._asdict()
        assert peak["lower"] - 1e-3 <= max(exact / np.sqrt(lengths)) <= peak["upper"] + 1e-3
    assert f"(N = {rr.load('out').best.regret_curve().peak().window})" in command.said


class Stopper(runner.Observer):
    """Asks to stop after the first rows, or once the search for the curves has begun."""

    def __init__(self, in_curve):
        self.in_curve = in_curve
        self.stopped = False

    def on_progress(self, position):
        self.stopped = not self.in_curve

    def on_lengths(self, share):
        self.stopped = True

    def stopping(self):
        return self.stopped


@pytest.mark.parametrize("in_curve", [False, True])
def test_a_stop_keeps_the_other_results_and_resumes_exactly(command, calls, tmp_path, in_curve):
    write_table(120)
    planned = plan.make(config_file.ConfigFile(), keys.parse_settings(SETTINGS))
    (snapshot,) = runner.snapshots(runner.GroupJob(planned.groups[0]), Stopper(in_curve), 1e9)
    assert len(calls) == in_curve and not snapshot.checkpoint.metadata.complete
    checkpointing.Store(tmp_path / "out", planned).save(snapshot)
    assert rr.load("out").best.summary["worst_regret"]["converged"]
    with pytest.raises(rr.InputError, match="no regret curve"):
        rr.load("out").best.regret_curve()
    assert command(*FLAGS)["complete"]
    command(*FLAGS, workdir="whole")
    assert content("out") == content("whole") and stored_curves("out") == stored_curves("whole")


@pytest.mark.exhaustive
def test_the_curves_are_found_again_only_for_more_rows_or_a_lost_file(command, calls):
    write_table(90)
    before = command(*FLAGS)
    assert command(*FLAGS)["runs"] == before["runs"] and calls == [(2, 90)]
    write_table(120)
    assert command(*FLAGS)["resumed_at"] == 90
    command(*FLAGS, workdir="whole")
    assert content("out") == content("whole") and stored_curves("out") == stored_curves("whole")
    shutil.rmtree("out/regret_curves")
    command(*FLAGS)
    assert stored_curves("out") == stored_curves("whole")


@pytest.mark.exhaustive
def test_the_page_draws_the_bound_and_marks_no_regret(command, calls):
    features, labels = write_table(120)
    box = {"domain__kind": "box", "domain__radius": 2}
    command(*FLAGS, "--config.step_sizes=0.3", **box)
    command("--report_only", draw=True)
    assert len(calls) == 1 and pathlib.Path("out/figures/every_length.png").exists()
    assert "largest regret over root N" in pathlib.Path("out/report.html").read_text()
    results = rr.load("out")
    curve = results.best.regret_curve()
    assert curve.domain == rr.Box(2.0)
    (axes,) = results.figures()["every_length"].axes
    lines = {line.get_label(): line.get_data() for line in axes.lines}

    sizes = np.abs(features)
    gradient = 2 * max(sizes.max(1) * sizes.sum(1)) + max(sizes.max(1) * np.abs(labels))
    lengths, bound = lines["bound for ogd"]
    np.testing.assert_allclose(bound, 3 * (4**2 / 0.6 + 0.15 * lengths * gradient**2), rtol=1e-5)
    has_none = curve.upper <= 0
    assert has_none.any() and not has_none.all()
    np.testing.assert_array_equal(lines["ogd: 0 or less"][0], curve.window[has_none])
    _, drawn = lines["ogd at step 0.3"]
    np.testing.assert_array_equal(drawn, np.where(curve.lower > 0, curve.lower, np.nan))


def test_a_small_budget_is_told_in_the_configs_words(command):
    write_table(120)
    summary = command(*FLAGS, regret__max_solves=0)
    assert not summary["runs"][0]["regret_curve"]["converged"]
    assert "Raise regret.max_solves" in command.said


def test_a_diverged_run_has_no_curve_and_spoils_no_other(command):
    write_table(120)
    command(*FLAGS, "--config.step_sizes=0.03,1000")
    sound, diverged = rr.load("out").runs
    assert sound.regret_curve().converged.all()
    with pytest.raises(rr.InputError, match="diverged"):
        diverged.regret_curve()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data__limit": 0}, "not known to end"),
        ({"data__limit": every_length.MAX_SAMPLES + 1}, "at most 200,000 samples"),
        # With the constant, the label and the loss, a row holds 200 numbers.
        ({"data__limit": 200_000, "data__num_features": 197}, "to at most 100,000"),
        ({"regret__enabled": False}, "needs regret.enabled"),
        ({"learners": "ensemble"}, "model of ensemble"),
    ],
)
def test_what_cannot_have_a_curve_is_refused_before_any_save(command, settings, message):
    base = {"data__generator": "abrupt_regression", "learners": "ogd", "step_sizes": 0.001}
    assert message in command(status=2, regret__every_length=True, **base | settings)
    assert not pathlib.Path("out/summary.json").exists()
