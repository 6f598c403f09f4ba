"""With an outlying label, runs are compared on the other rows, and the true figures still show."""

import dataclasses

import numpy as np
import pytest

from rolling_regret._core import codec
from rolling_regret.data.readers import batching
from rolling_regret.report import doubts
from rolling_regret.workdir import ranking, ranking_table, summaries
from tests.report import made_up
from tests.report.test_any_results import reported

HUGE = 5e17


def with_outliers(learner, step, loss, noise=0, **changes):
    """A run whose true figures are the outlier's, and differ from another's only by `noise`."""
    true_loss = HUGE * (1 + 1e-7 * noise)
    run = made_up.run(learner, step, true_loss, error=true_loss, **changes)
    others = {"worst_loss": loss, "mean_loss": loss / 100, "error": loss / 50}
    return dataclasses.replace(run, scores=dataclasses.replace(run.scores, without_outliers=others))


def grid(**changes):
    """By the true figures, the smallest step wins. On the other rows, the middle one does."""
    return [
        with_outliers("ogd", 0.01, 9.0, noise=0, **changes),
        with_outliers("ogd", 0.1, 4.0, noise=3, **changes),
        with_outliers("ogd", 1, 7.0, noise=2, **changes),
        with_outliers("auto", None, 5.0, noise=1, **changes),
    ]


@pytest.mark.parametrize("rank_by", ranking.RANKINGS)
def test_the_other_rows_decide_the_ranking(rank_by):
    (comparison,) = ranking.compare_runs(grid(rank_by=rank_by))
    assert [contender.step_size for contender in comparison.contenders] == [0.1, None, 1, 0.01]
    assert not any("edge" in line for line in doubts.find_warnings(comparison, made_up.data()))


@pytest.mark.parametrize("rank_by", ["worst_loss", "worst_regret"])
def test_the_report_says_so_once_and_keeps_the_true_figures(rank_by, capsys):
    summary = made_up.summary(grid(rank_by=rank_by), counts={batching.CLIPPED: 2})
    terminal, page, _ = reported(summary, capsys)
    for text in (terminal, page):
        assert text.count("The ranking leaves out 2 outlying rows") == 1
        assert ("in place of regret" in text) == (rank_by == "worst_regret")
    assert "ogd at step 0.1 wins" in terminal and "20.0% below auto" in terminal
    assert "ogd at step 0.1 had the best worst window: a loss of 5.000e+17" in page
    assert "Without the outliers, its worst loss was 4.000" in page
    assert "That is 1.000 (20.0%) less than auto" in page


def test_the_table_has_both_figures():
    best = ranking_table.as_table(grid()).to_pylist()[0]
    assert best["worst_loss"] == pytest.approx(HUGE)
    assert best["worst_loss_without_outliers"] == 4


def test_seeds_with_and_without_outliers_are_paired_by_one_measure():
    runs = []
    for learner, loss in (("adam", 6.0), ("ogd", 4.0)):
        runs.append(with_outliers(learner, 0.1, loss, seed=0, rank_by="worst_regret"))
        runs.append(made_up.run(learner, 0.1, 2 * loss, seed=1, rank_by="worst_regret"))
    (comparison,) = ranking.compare_runs(runs)
    assert ranking.paired_differences(*comparison.contenders) == [2, 4]


def test_tuning_seeds_choose_the_step_on_the_other_rows():
    judged = [made_up.run("ogd", step, loss, seed=1) for step, loss in ((0.01, 1.0), (0.1, 2.0))]
    (comparison,) = ranking.compare_runs(grid(tunes=True)[:2] + judged)
    assert comparison.winner.step_size == 0.1


def test_a_models_own_metric_leaves_nothing_out():
    (comparison,) = ranking.compare_runs(grid(rank_by="-accuracy"))
    assert not comparison.winner.ranks_without_outliers


def test_the_figures_without_outliers_are_stored_only_if_there_are_some():
    run = grid()[0]
    assert codec.from_json(summaries.RunSummary, codec.to_json(run)) == run
    assert "without_outliers" not in codec.to_json(made_up.run("ogd", 0.1))


@pytest.mark.parametrize("is_learnable", [True, False])
def test_the_baselines_are_compared_on_the_other_rows(is_learnable, command):
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 1000))
    y = 3 * x + noise if is_learnable else noise
    clean = y.copy()
    y[500] = 1e9
    np.savetxt("d.csv", np.column_stack([x, y]), delimiter=",", header="x,y", comments="")
    settings = {"learners": "ogd", "step_sizes": 0.1, "window": 100, "regret__enabled": False}
    (run,) = command(data__path="d.csv", data__target="y", **settings)["runs"]

    clean[500] = clean[:500].max()
    running_mean = np.cumsum(clean)[:-1] / np.arange(1, 1000)
    guesses = {"last_label": clean[:-1], "running_guess": running_mean}
    for name, guess in guesses.items():
        expected = np.delete((guess - clean[1:]) ** 2, 499).mean()
        assert run["without_outliers"][f"{name}_error"] == pytest.approx(expected, rel=0.02)
        assert run["baselines"][name]["mean"] > 1e14
    assert ("does not beat a naive baseline" in command.said) != is_learnable
    assert "Without the outliers, its mean squared error was" in command.read_page()
