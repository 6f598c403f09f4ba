"""The comparison across streams, against pandas and SciPy; and its tables and figures for print."""

import io
import pathlib
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from matplotlib import text
from scipy import stats

import rolling_regret as rr
from rolling_regret.config import config_file
from rolling_regret.experiment import plan
from rolling_regret.report import comparison, page, panels, sections, style, table_files, terminal
from rolling_regret.workdir import ranking
from tests.report import made_up

CONFIG = """
import optax

def get_config():
    return {"learners": "ogd,adam,mine", "step_sizes": (0.01, 0.1), "data.limit": 600,
            "data.period": 250, "window": 100, "burn_in": 100, "tune_seeds": 0,
            "regret.enabled": False}

def learners():
    return {"mine": optax.rmsprop}

def sweep(add):
    for name in ("abrupt_regression", "gradual_regression"):
        for seed in range(4):
            add({"data.generator": name}, seed=seed)
"""
AWKWARD = ["=1+1", "[a]_b & 50% $x^2$ #~ \\end{table}", "*é<|>"]


def test_the_tables_match_pandas_and_scipy_on_the_stored_curves(command):
    pathlib.Path("config.py").write_text(CONFIG)
    command("--config=config.py")
    results = rr.load("out")
    runs = pd.DataFrame(
        {
            "learner": run.learner,
            "step_size": run.step_size,
            "stream": run.summary["overrides"]["data.generator"],
            "seed": run.summary["seed"],
            "worst": run.curve()["running_max"][-1],
        }
        for run in results.runs
    )
    tuning = runs[runs.seed == 0]
    chosen = tuning.loc[tuning.groupby(["learner", "stream"]).worst.idxmin()]
    judged = runs[runs.seed > 0].merge(chosen[["learner", "stream", "step_size"]])
    by_seed = judged.pivot(index=["learner", "stream"], columns="seed", values="worst")

    means, differences = comparison.make_tables(ranking.compare_runs(results.record.runs))
    table = pd.read_csv(io.StringIO(table_files.to_csv(means)), index_col=["learner", "stream"])
    table = table.sort_index()
    expected = by_seed.mean(axis=1)
    np.testing.assert_allclose(table["mean"], expected)
    interval = stats.t.interval(0.95, 2, expected, by_seed.sem(axis=1))
    np.testing.assert_allclose(table[["low", "high"]].T, interval)
    ranks = expected.groupby("stream").rank().groupby("learner").transform("mean")
    np.testing.assert_allclose(table.mean_rank, ranks)

    paired = pd.read_csv(io.StringIO(table_files.to_csv(differences))).sort_values("p_value")
    assert len(paired) == 4 and set(paired.reference) == {"mine"}
    for row in paired.itertuples():
        test = stats.ttest_rel(
            by_seed.loc[row.learner, row.stream], by_seed.loc["mine", row.stream]
        )
        np.testing.assert_allclose([row.low, row.high], test.confidence_interval())
        assert row.p_value == pytest.approx(test.pvalue)
    np.testing.assert_allclose(
        paired.p_holm, (paired.p_value * [4, 3, 2, 1]).cummax().clip(upper=1)
    )
    assert "chosen on other seeds" in results.to_latex() and "mine (yours)" in command.said


def make_awkward_tables():
    rng = np.random.default_rng(0)
    runs = [
        made_up.run(
            name, 0.1, rng.uniform(1, 2), seed=seed, overrides={"data.path": f"/home/a/{x}"}
        )
        for name in AWKWARD
        for x in AWKWARD
        for seed in range(3)
    ]
    return list(comparison.make_tables(ranking.compare_runs(runs)))


def test_a_name_is_no_formula_in_a_spreadsheet_and_has_no_folder():
    for table in make_awkward_tables():
        written = table_files.to_csv(table)
        assert "'=1+1" in written and ",=" not in written and "\n=" not in written
        assert "/home" not in written + table_files.to_latex(table)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_the_tables_compile_whatever_the_names(tmp_path):
    body = "".join(map(table_files.to_latex, make_awkward_tables()))
    source = rf"\documentclass[twocolumn]{{article}}\begin{{document}}Text.{body}\end{{document}}"
    (tmp_path / "paper.tex").write_text(source)
    call = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(call, cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout.decode(errors="replace")


def test_each_of_many_learners_has_a_panel_and_the_users_own_stands_out(capsys):
    names = [f"rule{number}" for number in range(14)]
    runs = [made_up.run(name, 0.1, loss=1 + number) for number, name in enumerate(names)]
    runs.append(made_up.run("mine", 0.1, loss=99, is_own=True))
    summary = made_up.summary(runs, name="/home/someone/d.csv")
    rng = np.random.default_rng(0)
    curves = {index: made_up.curve(run, rng) for index, run in enumerate(runs)}
    figures = {}

    def keep(image):
        if image.name in ("regret", "step_size"):
            figures[image.name] = panels.for_print(image.figure)

    page.render_html(summary, {"config": {}, "versions": {}}, sections.Details(curves, {}), keep)
    assert len(figures) == 2
    for figure in figures.values():
        titles = {axes.get_title(loc="left"): axes for axes in figure.axes}
        assert set(titles) == {*names, "mine (yours)"}
        assert titles["mine (yours)"].get_facecolor() != titles["rule0"].get_facecolor()
        assert b"/Image" not in style.render(figure, "pdf").replace(b"/ImageB /ImageC /ImageI", b"")
        texts = [each for each in figure.findobj(text.Text) if each.get_text()]
        assert not any("someone" in each.get_text() for each in texts)
        # In a column of 3.3 inches, no text is below 6 points.
        assert min(each.get_fontsize() for each in texts) * 3.3 / figure.get_figwidth() >= 6
    terminal.show(summary)
    shown = capsys.readouterr().out
    assert "mine (yours)" in shown and len(shown.splitlines()) < 20


def test_the_benchmark_plans_an_own_optimizer_on_every_stream(tmp_path):
    path = tmp_path / "mine.py"
    lines = ["import optax", "import rolling_regret as rr"]
    path.write_text(
        "\n".join([*lines, "get_config, learners, sweep = rr.benchmark(lion=optax.lion)"])
    )
    planned = plan.make(config_file.ConfigFile.read(str(path)), {"step_sizes": (0.1,)})
    assert len(planned.groups) == 30
    assert all(
        {"lion", "ogd", "saol"} < {x.learner for x in group.runs} for group in planned.groups
    )
    with pytest.raises(rr.InputError, match="function of the step size"):
        rr.benchmark(lion=rr.ogd(0.1))
