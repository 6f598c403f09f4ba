import pytest

from rolling_regret.report import doubts, findings, tables
from rolling_regret.workdir import ranking
from tests.report import made_up


def said(runs, **changes):
    (comparison,), data = ranking.compare_runs(runs), made_up.data(**changes)
    table = tables.make_ranking_table(comparison, bool(data.classes))
    lines = findings.describe_answer(comparison, data) + doubts.find_warnings(comparison, data)
    return "\n".join(lines + [cell for row in table.rows for cell in row])


@pytest.mark.parametrize(
    ("rivals_losses", "warning"),
    [
        ((9, 8, 7), "edge of the grid for ogd at step 3. Try larger"),
        ((7, 8, 9), "edge of the grid for ogd at step 1. Try smaller"),
        ((9, 7, 8), None),
    ],
)
def test_a_rival_whose_best_step_is_at_the_edge(rivals_losses, warning):
    runs = [made_up.run("adam", step, loss) for step, loss in enumerate((2, 1, 3), 1)]
    runs += [made_up.run("ogd", step, loss) for step, loss in enumerate(rivals_losses, 1)]
    assert warning in said(runs) if warning else "edge" not in said(runs)


@pytest.mark.parametrize(
    ("error", "verdict"),
    [(0.039, "is about as good"), (0.03, None)],
)
def test_a_winner_that_nearly_ties_with_the_majority(error, verdict):
    text = said([made_up.run("ogd", 0.1, error=error)], classes=["no", "yes"])
    assert f"{verdict}: the running majority" in text if verdict else "trivial" not in text


def test_diverged_seeds_are_counted():
    statuses = ["pending", "diverged", "diverged"] + ["ok"] * 5
    runs = [made_up.run("ogd", 1, status=x, seed=seed) for seed, x in enumerate(statuses)]
    assert "2 of 8 diverged" in said(runs) and "2 of 8 runs diverged" in said(runs)
    assert "Every run" not in said(runs)
    runs += [made_up.run("ogd", 0.1, seed=seed) for seed in range(8)]
    assert "1, diverged on 2 of 8 seeds" in said(runs)


def test_the_advice_fits_what_diverged():
    stepped, tuned = (made_up.run("a", step, status="diverged") for step in (0.1, None))
    assert "smaller step_sizes, or data.scale=peak" in said([stepped])
    assert "Try" not in said([tuned], scale="robust")
    text = said([stepped], label_warning="The labels reach 1e19.")
    assert "1e19" in text and "data.scale" not in text
    grid = [made_up.run("ogd", step, 0.0) for step in (0.1, 1)]
    assert "edge" in said(grid) and "edge" not in said(grid, label_warning="They are tiny.")


def test_a_coverage_far_from_its_aim_gets_a_warning():
    for coverage, warned in ((0.89, False), (0.6, True), (0.99, True)):
        runs = [made_up.run("ogd", 0.1, error=coverage, measure="coverage", quantile=0.9)]
        lines = doubts.find_warnings(ranking.compare_runs(runs)[0], made_up.data())
        assert any("far from its aim" in line for line in lines) == warned
        assert not any("baseline" in line for line in lines)


@pytest.mark.parametrize("error", [0.04, 0.041])
def test_a_winner_that_does_not_beat_the_majority(error):
    (comparison,) = ranking.compare_runs([made_up.run("ogd", 0.1, error=error)])
    (line,) = doubts.find_caveats(comparison, made_up.data(classes=["no", "yes"]))
    assert "does not beat a naive baseline" in line and "the running majority" in line
