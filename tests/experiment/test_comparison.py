"""What wins, and on which data its step was chosen."""

import pathlib

import numpy as np
import pytest

import rolling_regret as rr
from tests import reference

STEPS = (0.003, 0.03, 0.1)
KEYS = {
    "data__generator": "abrupt_regression",
    "data__limit": 3000,
    "data__period": 1500,
    "window": 200,
}
KEYS |= {"learners": "ogd", "step_sizes": ",".join(map(str, STEPS)), "regret__enabled": False}


def losses(step, seed=0):
    features, labels = (
        rr.streams.generate("abrupt_regression", seed=seed, period=1500).take(3000).arrays()
    )
    return reference.run(
        reference.OGD(step), "squared", (1, 11), np.c_[features, np.ones(3000)], labels
    )[0]


def test_another_ranking_needs_no_new_run(command):
    command(burn_in=1900, **KEYS)
    assert "Step sizes were chosen on the data that they are judged on" in command.read_page()
    late = min(STEPS, key=lambda x: reference.sums(losses(x)[1900:], 200).max())
    whole = min(STEPS, key=lambda x: losses(x).mean())
    assert rr.load("out").best.step_size == late
    command(burn_in=1900, rank_by="mean_loss", **KEYS)
    assert (
        rr.load("out").best.step_size == whole and "had the best mean loss" in command.read_page()
    )


def test_a_step_is_chosen_before_tune_until_and_judged_after(command):
    command(tune_until=1000, rank_by="mean_loss", **KEYS)
    best, chosen = rr.load("out").best, min(STEPS, key=lambda x: losses(x)[:1000].mean())
    assert best.step_size == chosen and "chosen on the first 1,000 samples" in command.read_page()
    assert best.summary["tuning"]["mean_loss"] == pytest.approx(
        losses(chosen)[:1000].mean(), rel=1e-4
    )
    assert best.summary["mean_loss"] == pytest.approx(losses(chosen)[1000:].mean(), rel=1e-4)


def test_tuning_seeds_are_left_out_and_differences_have_intervals(command):
    pathlib.Path("c.py").write_text(
        "def get_config(): return {}\ndef sweep(add):\n    for seed in range(4): add(seed=seed)"
    )
    command("--config=c.py", tune_seeds=0, **KEYS | {"learners": "ogd,convg_adam"})
    row = next(x for x in rr.load("out").table().to_pylist() if x["learner"] == "ogd")
    chosen = min(STEPS, key=lambda x: reference.sums(losses(x), 200).max())
    worst = np.mean([reference.sums(losses(chosen, seed), 200).max() for seed in (1, 2, 3)])
    assert (row["step_size"], row["seeds"], row["worst_loss"]) == (
        chosen,
        3,
        pytest.approx(worst, rel=1e-4),
    )
    assert "The 95% interval is" in command.read_page()


def test_a_swept_key_that_a_learner_ignores_gives_it_one_run(command):
    pathlib.Path("c.py").write_text(
        "def get_config(): return {}\n"
        "def sweep(add):\n    for b1 in (0.0, 0.5, 0.8): add(**{'optimizer.b1': b1})"
    )
    runs = command("--config=c.py", **KEYS | {"learners": "ogd,convg_adam", "step_sizes": 0.01})[
        "runs"
    ]
    assert sorted(x["learner"] for x in runs) == ["convg_adam"] * 3 + ["ogd"]
