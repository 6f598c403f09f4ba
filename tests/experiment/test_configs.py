"""Every file in configs/ plans the runs that it says, and the quick ones run."""

import collections
import itertools
import math

import pytest

import rolling_regret as rr
from experiments import common
from rolling_regret.config import config_file, keys
from rolling_regret.experiment import plan
from rolling_regret.report import page

PAIR = ("ogd", "convg_adam")
ROOT = 1000**0.5
PAPER_STEPS = (5e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.1)
WINDOWS = [{"window": x} for x in (10, 100, 10_000, 100_000)]


def runs(learners, steps, *settings):
    """Every learner at every step, under each of the settings."""
    return list(itertools.product(learners, steps, settings))


def section6(settings, ogd_step, adam_step, changes=()):
    paper = {"model.loss": "hinge", "model.intercept": False, "regret.enabled": False} | settings
    varied = [paper | change for change in changes]
    return (
        runs(PAIR, {*PAPER_STEPS, ogd_step, adam_step}, paper)
        + runs(["ogd"], [ogd_step], *varied)
        + runs(["convg_adam"], [adam_step], *varied)
    )


def table1(window):
    box = {"model.loss": "linear", "model.intercept": False, "domain.kind": "box"}
    box |= {"window": window, "stride": window // 10}
    flip = {"data.generator": "flip", "data.period": window**2, "data.limit": window * (window + 4)}
    both = (box | {"data.generator": "alternating", "data.limit": window}, box | flip)
    diminishing = ("ogd_diminishing", "convg_adam_diminishing")
    return runs(PAIR, [1 / window**0.5], *both) + runs(diminishing, [1.0], *both)


def network_theorems(window):
    settings = TEACHER | {
        "data.limit": 2 * window,
        "window": window,
        "model.unit": 1,
        "data.seed": 0,
    }
    settings["stride"] = window // 10
    seeds = [settings | {"seed": seed} for seed in range(16)]
    step = 1 / window**0.5
    return runs(["dnn_gd"], [step], *seeds) + runs(["dnn_adam"], [step / 4], *seeds)


TEACHER = {"data.generator": "teacher", "model.loss": "squared", "model.intercept": False}
DRIFT = {"data.generator": "abrupt_classes", "data.limit": 20_000, "model.loss": "logistic"}
CYCLE = {"data.generator": "cycle", "data.limit": 21_000, "model.loss": "linear", "stride": 1}
CYCLE |= {"model.intercept": False, "domain.kind": "box"}
TARGETING = {"data.generator": "targeting", "data.limit": 1_589_113, "data.num_features": 13_346}
TARGETING |= {"data.target": "1", "data.shuffle": True}
RANKING = {"data.path": "set1.train.txt", "data.shuffle": True, "data.scale": "maxabs"}
MNIST = {"data.limit": 8_100_000, "data.num_features": 784}
LABELS = [{"data.target": x, "window": n} for x in "2345" for n in (100, 1000, 10_000)]
SHARES = {"domain.kind": "simplex", "model.intercept": False}
EXPERTS = SHARES | {"data.path": "experts.csv", "data.labels": "targets.csv", "window": 26}
EXPERTS |= {"model.loss": "squared", "stride": 1}
BIKES = {"data.path": "bike_hourly.csv", "data.target": "cnt", "data.scale": "maxabs"}
BIKES |= {"data.ignore": ("instant", "dteday", "casual", "registered"), "data.categorical": ("hr",)}
BIKES |= {"model.loss": "pinball", "model.quantile": 0.9, "burn_in": 1000, "regret.radius": 10_000}
PRICES = SHARES | {"data.generator": "prices", "data.limit": 20_000, "model.loss": "log_wealth"}
MLP = {"data.generator": "turning", "data.limit": 20_000, "model.name": "mlp"}
MLP |= {"model.intercept": False}
PERMUTED = {"data.generator": "permuted", "data.period": 3000, "data.limit": 600_000}
PERMUTED |= {"model.name": "network", "model.loss": "logistic", "model.hidden": 32}
PERMUTED |= {"model.intercept": False, "batch_size": 16, "user.memory": 100}
EXPECTED = {
    "flax_mlp.py": runs(
        ["convg_adam"],
        (1e-3, 3e-3, 0.01),
        *(
            MLP | {"seed": seed, "batch_size": size, "user.dropout": rate}
            for seed, size, rate in itertools.product((0, 1), (8, 32), (0.0, 0.3))
        ),
    ),
    "permuted_digits.py": runs(
        ("dnn_gd", "dnn_adam", *PAIR, "ogd_diminishing", "optax_adam", "convg_adam_memory"),
        (3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0),
        *(PERMUTED | {"seed": seed} for seed in range(3)),
    ),
    "forecast_combination.py": runs(["ogd"], (1e-9, 1e-8, 1e-7, 1e-6), EXPERTS)
    + runs(["convg_adam"], (1.0, 10.0, 100.0, 1000.0), EXPERTS),
    "quantile.py": runs(PAIR, (0.3, 1.0, 3.0, 10.0, 30.0, 100.0), BIKES),
    "portfolio.py": runs(
        PAIR,
        (0.003, 0.03, 0.3, 3.0, 30.0),
        *(PRICES | {"window": n, "stride": n // 10} for n in (30, 300, 3000)),
    ),
    "digits.py": runs(
        PAIR,
        (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0),
        {"data.limit": 10_000, "model.loss": "hinge", "model.l2": 0.01},
    ),
    "network.py": runs(
        ("dnn_gd", "dnn_adam"),
        (0.003, 0.01, 0.03, 0.1, 0.3),
        *(TEACHER | {"data.limit": 10_000, "data.seed": 0, "seed": seed} for seed in range(8)),
    ),
    "own_optimizer.py": runs(
        (*PAIR, "clipped_momentum", "rmsprop"),
        (0.003, 0.01, 0.03, 0.1, 0.3, 1.0),
        *(DRIFT | {"seed": seed} for seed in range(3)),
    )
    + runs(["self_tuning"], [None], *(DRIFT | {"seed": seed} for seed in range(3))),
    "targeting.py": section6(TARGETING, 1e-4, 3 / ROOT),
    "learning_to_rank.py": section6(RANKING, 2 / ROOT, 3 / ROOT),
    "mnist8m.py": section6(MNIST, 1e-3, 2 / ROOT),
    "figures_1_to_3.py": section6(
        TARGETING | {"stride": 317}, 1e-4, 3 / ROOT, [*WINDOWS, {"seed": 1}, {"seed": 2}, *LABELS]
    ),
    "figure_4.py": section6(
        RANKING, 2 / ROOT, 3 / ROOT, [x | {"stride": x["window"] // 10} for x in WINDOWS]
    ),
    "figure_5.py": section6(MNIST | {"stride": 1620}, 1e-3, 2 / ROOT, WINDOWS),
    "theorems/table1.py": [run for n in (32, 64, 128, 256, 512) for run in table1(n)],
    "theorems/network.py": [
        run for n in (256, 1024, 4096, 16_384, 65_536) for run in network_theorems(n)
    ],
    "theorems/counterexample.py": runs(
        ("adam", "convg_adam"),
        [0.01],
        CYCLE | {"window": 2100},
        CYCLE | {"window": 1, "regret.enabled": False},
    ),
}
# What a run has where the tables above say nothing.
USUAL = keys.defaults() | {"data.scale": "none", "model.l2": 0.0, "stride": 100}


def counted(triples):
    """Learner, step and the settings that are not the usual ones, regardless of the runs' order."""
    return collections.Counter(
        (learner, step, frozenset(settings.items() - USUAL.items()))
        for learner, step, settings in triples
    )


def test_no_config_is_left_out():
    found = common.CONFIGS.rglob("[!_]*.py")
    assert {path.relative_to(common.CONFIGS).as_posix() for path in found} == set(EXPECTED)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_config_plans_exactly_its_runs(name):
    planned = plan.make(config_file.ConfigFile.read(str(common.CONFIGS / name)), {})
    found = [(run.learner, run.step_size, run.settings) for run in planned.runs]
    assert counted(found) == counted(EXPECTED[name])


def test_a_limit_takes_the_longer_windows_out_of_a_figure():
    file = config_file.ConfigFile.read(str(common.CONFIGS / "figures_1_to_3.py"))
    planned = plan.make(file, {"data.limit": 5000})
    assert {run.settings["window"] for run in planned.runs} == {10, 100, 1000}


# tests/test_theory.py runs those of the theorems.
@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize(
    ("name", "count"),
    [("digits.py", 2), ("network.py", 16), ("own_optimizer.py", 15), ("targeting.py", 2)],
)
def test_a_config_runs(name, count, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "write", lambda *arguments: None)
    few = {"data.limit": 40, "window": 20, "step_sizes": 0.01, "regret.enabled": False}
    results = rr.run_config(common.CONFIGS / name, tmp_path / "out", overrides=few)
    summaries = [run.summary for run in results.runs]
    assert [(x["status"], x["samples"]) for x in summaries] == [("ok", 40)] * count
    assert all(0 < x["mean_loss"] < math.inf for x in summaries)
