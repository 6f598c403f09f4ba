"""The files in configs/: each is sound, and the paper's keep to the paper."""

import math

import pytest

import rolling_regret as rr
from experiments import common
from rolling_regret.config import config_file
from rolling_regret.experiment import plan
from rolling_regret.pipeline import problems
from rolling_regret.report import page
from tests.cases import exhaustive

NAMES = sorted(x.relative_to(common.CONFIGS).as_posix() for x in common.CONFIGS.rglob("[!_]*.py"))
# Section 6 gives these: each data set's size, and the best step of OGD and of ConvgAdam.
SECTION_6 = {
    "targeting.py": (1_589_113, 1e-4, 3 / 1000**0.5),
    "figures_1_to_3.py": (1_589_113, 1e-4, 3 / 1000**0.5),
    "learning_to_rank.py": (None, 2 / 1000**0.5, 3 / 1000**0.5),
    "figure_4.py": (None, 2 / 1000**0.5, 3 / 1000**0.5),
    "mnist8m.py": (8_100_000, 1e-3, 2 / 1000**0.5),
    "figure_5.py": (8_100_000, 1e-3, 2 / 1000**0.5),
}


def planned(name, **overrides):
    return plan.make(config_file.ConfigFile.read(str(common.CONFIGS / name)), overrides)


@pytest.mark.parametrize("name", NAMES)
def test_no_setting_of_a_config_is_idle_or_makes_nonsense(name):
    made = planned(name)
    assert made.runs and not plan.warnings(made)
    assert not [line for run in made.runs for line in problems.list_warnings(run.config)]


@pytest.mark.parametrize("name", SECTION_6)
def test_the_papers_experiments_have_its_loss_its_decays_and_its_best_steps(name):
    (limit, ogd, adam), runs = SECTION_6[name], planned(name).runs
    for config in {run.config for run in runs}:
        assert (config.model.loss, config.model.intercept, config.data.limit) == (
            "hinge",
            False,
            limit,
        )
        assert (config.optimizer.b1, config.optimizer.b2) == (0.8, 0.81)
        assert config.data.scale == ("maxabs" if config.data.path else "none")
    for window in {run.config.window for run in runs}:
        steps = {(run.learner, run.step_size) for run in runs if run.config.window == window}
        assert {("ogd", ogd), ("convg_adam", adam)} <= steps
        assert {learner for learner, _ in steps} == {"ogd", "convg_adam"}


def test_a_limit_takes_the_longer_windows_out_of_a_figure():
    runs = planned("figures_1_to_3.py", **{"data.limit": 5000}).runs
    assert {run.config.window for run in runs} == {10, 100, 1000}


# tests/test_theory.py runs those of the theorems, and tests/test_project.py those in the docs.
@pytest.mark.parametrize(
    ("name", "count"),
    [exhaustive("digits.py", 3), ("own_optimizer.py", 15), ("targeting.py", 2)],
)
def test_a_config_runs(name, count, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "write", lambda *arguments: None)
    few = {"data.limit": 40, "window": 20, "step_sizes": 0.01, "regret.enabled": False}
    results = rr.run_config(common.CONFIGS / name, tmp_path / "out", overrides=few)
    summaries = [run.summary for run in results.runs]
    assert [(x["status"], x["samples"]) for x in summaries] == [("ok", 40)] * count
    assert all(0 < x["mean_loss"] < math.inf for x in summaries)
