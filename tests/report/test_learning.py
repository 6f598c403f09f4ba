"""A run that has not learnt never wins by its worst window, and the advice follows."""

import dataclasses
import json

import pytest

from rolling_regret._core import codec
from rolling_regret.metrics import scores
from rolling_regret.report import doubts, terminal
from rolling_regret.workdir import migrate, ranking, summaries
from tests.report import made_up


def hinged(step, worst, mean, error=0.1, learner="ogd", **changes):
    """A run whose initial weights lose 1 a sample, where the running majority errs on 60%."""
    fields = {"loss_ratio": mean} | changes
    run = made_up.run(learner, step, worst * made_up.WINDOW, error=error, **fields)
    baselines = dict.fromkeys(run.scores.baselines, scores.Error(0.6, 0.7))
    found = dataclasses.replace(run.scores, mean_loss=mean, baselines=baselines)
    return dataclasses.replace(run, scores=found, loss="hinge")


def grid(**changes):
    figures = [(0.001, 1.0, 0.99), (0.01, 1.1, 0.8), (0.1, 1.3, 0.25), (1, 2.0, 0.2)]
    return [hinged(*each, **changes) for each in figures]


def rank(runs):
    (comparison,) = ranking.compare_runs(runs)
    return [contender.step_size for contender in comparison.contenders]


def warn(runs):
    (comparison,) = ranking.compare_runs(runs)
    return " ".join(doubts.find_warnings(comparison, made_up.data()))


@pytest.mark.parametrize("rank_by", ["worst_loss", "worst_regret"])
def test_those_near_their_initial_weights_come_last(rank_by, capsys):
    runs = grid(rank_by=rank_by)
    assert rank([*runs, made_up.run("ogd", 10, status="diverged")]) == [0.1, 1, 0.01, 0.001, 10]
    terminal.show(made_up.summary(runs))
    text = capsys.readouterr().out
    assert text.count("ogd at step 0.001 had a better worst window, but is passed over") == 1
    assert "step_sizes" not in text


def test_any_other_measure_ranks_as_it_is_asked_to():
    runs = [hinged(0.001, 1.0, 0.99, 0.05, rank_by="error"), hinged(1, 2, 0.2, rank_by="error")]
    assert rank(runs) == [0.001, 1]


def test_a_steady_learner_still_beats_one_with_a_better_mean():
    assert rank([hinged(0.1, 0.6, 0.5), hinged(1, 2.0, 0.2)]) == [0.1, 1]


def test_a_slow_starter_is_judged_after_the_burn_in():
    assert rank([hinged(0.1, 0.3, 0.8, burn_in=800), hinged(1, 0.4, 0.2, burn_in=800)]) == [0.1, 1]


def test_a_rivals_bad_start_makes_nobody_look_idle():
    assert rank([hinged(0.1, 0.9, 0.8), hinged(1, 2.0, 0.8, loss_ratio=0.01)]) == [0.1, 1]


def test_an_error_near_the_baselines_is_enough():
    runs = [hinged(0.1, 1.0, 0.9, 0.5, loss_ratio=None), hinged(1, 2, 0.2, loss_ratio=None)]
    assert rank(runs) == [1, 0.1]


def test_the_advice_is_for_larger_steps_where_all_are_too_small():
    idle = [hinged(1e-4, 1.0, 0.999), hinged(1e-3, 1.01, 0.98)]
    assert "Try larger" in warn(idle) and "Try smaller" not in warn(idle)
    rival = hinged(None, 1.5, 0.2, learner="auto")
    assert rank([*idle, rival]) == [None, 1e-3, 1e-4]


def test_no_smaller_step_is_advised_for_a_learner_that_learns_at_none():
    runs = [hinged(0.001, 1.0, 1.001), hinged(1, 3, 1.4), hinged(None, 4, 0.3, learner="auto")]
    assert rank(runs)[0] is None and "step_sizes" not in warn(runs)


def test_tuning_seeds_pass_it_over_without_a_look_at_the_others():
    judged = [hinged(step, 1.0, 0.5, seed=1) for step in (0.001, 0.01, 0.1, 1)]
    assert rank(grid(tunes=True) + judged)[0] == 0.1


def test_a_released_summary_is_ranked_alike(tmp_path):
    content = codec.to_json(made_up.summary(grid(loss_ratio=None)))
    (tmp_path / "summary.json").write_text(json.dumps(content | {"format": 2}))
    summary = codec.from_json(summaries.Summary, migrate.read_summary(tmp_path / "summary.json"))
    assert rank(summary.runs) == [0.1, 1, 0.01, 0.001]


def test_the_command_passes_over_a_step_that_is_too_small(command):
    summary = command(
        data__generator="abrupt_classes",
        data__limit=3000,
        data__period=500,
        learners="ogd",
        step_sizes="0.00001,0.1,3",
        window=50,
        regret__enabled=False,
    )
    idle, good, _ = summary["runs"]
    assert idle["worst_loss"]["value"] < good["worst_loss"]["value"]
    assert good["loss_ratio"] == pytest.approx(good["mean_loss"], rel=1e-3)
    assert "The safest run, ogd at step 0.1," in command.read_page()
    assert "passed over" in command.read_page() and "Try smaller" not in command.read_page()
