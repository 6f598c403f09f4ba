import numpy as np
import pytest

import rolling_regret as rr
from experiments import adam_counterexample, common, network_theorems, table1
from rolling_regret import theory
from rolling_regret.report import page


def test_measured_regret_stays_under_the_bounds():
    rng, model, closest = np.random.default_rng(0), rr.Linear("linear", 2), {}
    for _ in range(120):
        radius, size, eta = 10 ** rng.uniform([-1, -1, -3], [0.5, 1.5, 0.5])
        window, (b1, b2) = int(rng.choice([5, 40, 300])), rng.uniform(0, 0.95, 2).tolist()
        signs = np.where(np.arange(900) // rng.choice([1, 7, 60, 450]) % 2, 1.0, -1.0)
        sizes = rng.random((900, 2)) ** rng.choice([0, 1, 20])
        data, box = (size * sizes, signs), rr.Box(radius)
        for name, bound, memory in (
            ("B1", theory.ogd_bound, None),
            ("B2", theory.convg_adam_paper_bound, None),
            ("B3", theory.convg_adam_bound, None),
            ("B3 with memory", theory.convg_adam_bound, int(rng.choice([1, 10, 500]))),
        ):
            rule = rr.ogd(eta, box) if name == "B1" else rr.convg_adam(eta, b1, b2, box, memory)
            losses = np.float64(rr.run(rule, model, data).losses)
            best = -radius * np.abs(rr.window_sums(data[0] * signs[:, None], window, 0)).sum(axis=1)
            setting = theory.Setting(window, 2, 2 * radius, size, 0, b1, b2, memory)
            share = (rr.window_sums(losses, window) - best).max() / bound(setting, eta)
            closest[name] = max(closest.get(name, 0), share)
    assert max(closest.values()) <= 1 + 1e-4
    assert min(closest.values()) > 0.3  # So the streams do test the bounds.


def test_best_step_sizes_match_the_closed_forms():
    setting = theory.Setting(window=400, num_weights=7, diameter=3, gradient_bound=5, b1=0.9)
    assert theory.best_step_size(theory.ogd_bound, setting) == pytest.approx(3 / (5 * 20))
    expected = 3 * np.sqrt(0.1 / (400 * 1.9))
    assert theory.best_step_size(theory.convg_adam_bound, setting) == pytest.approx(expected)


def test_conditions():
    def holding(conditions):
        return [condition.holds for condition in conditions]

    setting = theory.Setting(1000, 10, 2, 1, l2=0.01)
    assert holding(theory.theorem_2_conditions(setting, 0.1)) == [True, True, False]
    assert all(holding(theory.theorem_2_conditions(setting, 401)))
    assert holding(theory.theorem_3_conditions(xi=4, alpha=2, cosine=0.5)) == [True, False]
    assert all(holding(theory.theorem_3_conditions(xi=8, alpha=2, cosine=0.5)))
    fourth = {"alpha": 2, "cosine": 0.5, "gradient_bound": 3, "mu": 0.25}
    assert all(holding(theory.theorem_4_conditions(xi=48, **fourth)))
    assert holding(theory.theorem_4_conditions(xi=47, b11=0.9, **fourth)).count(False) == 2


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """A folder for runs whose report is not drawn."""
    monkeypatch.setattr(page, "write", lambda *arguments: None)
    return tmp_path / "out"


@pytest.mark.exhaustive
def test_table_1(workdir):
    regrets = table1.measure(rr.run_config(table1.CONFIG, workdir))
    assert [list(by_window) for by_window in regrets.values()] == [[32, 64, 128, 256, 512]] * 8
    for (setting, step, _), by_window in regrets.items():
        slope = table1.slope(by_window)
        assert slope >= 0.85 if (setting, step) == ("streaming", "diminishing") else slope <= 0.6


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["dnn_gd", "dnn_adam"])
def test_theorems_3_and_4(name, workdir, tmp_path):
    fewer_seeds = tmp_path / "config.py"
    fewer_seeds.write_text(
        f"{network_theorems.CONFIG.read_text()}\n"
        "import functools\nsweep = functools.partial(sweep, seeds=4)\n"
    )
    results = rr.run_config(fewer_seeds, workdir, overrides={"window": 4096, "learners": name})
    windows, expected, by_seed = network_theorems.measure(results, name)
    assert (windows, by_seed.shape) == ([256, 1024, 4096], (3, 4))
    assert common.slope(windows, expected) <= 0.6


def test_adams_counterexample(workdir):
    results = adam_counterexample.measure(rr.run_config(adam_counterexample.CONFIG, workdir))
    assert results["Adam"][0][-1] > 0.9 and results["ConvgAdam"][0][-1] < -0.9
