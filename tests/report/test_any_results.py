"""Whatever the results, the report is made, and it shows or names every contender."""

import html
import itertools
import math
import re
import unicodedata

import numpy as np
import pytest

from rolling_regret._core import errors
from rolling_regret.pipeline import learners
from rolling_regret.report import page, panels, sections, style, terminal, window_length
from rolling_regret.workdir import ranking, window_series
from tests.report import made_up

MANY = [f"rule{letter}" for letter in "ABCDEFGHIJKLMNO"] + ["self_tuning"]
CASES = {
    **{name: {"names": [name], "steps": 2} for name in learners.LEARNERS},
    "all diverged": {"names": list(learners.LEARNERS), "statuses": ["diverged"]},
    "some seeds diverged": {"seeds": 3, "statuses": ["ok"] * 5 + ["diverged"]},
    "all pending": {"statuses": ["pending"]},
    "one run": {"names": ["ogd"], "steps": 1},
    "16 learners": {"names": MANY, "steps": 1},
    "60 runs": {"names": MANY[:10], "steps": 6, "statuses": ["ok", "ok", "diverged", "pending"]},
    "no regret": {"gaps": [None]},
    "loose regret": {"gaps": [None, 5, math.inf]},
    "unbounded regret": {"gaps": [math.inf]},
    "zero losses": {"sizes": [0.0]},
    "negative losses": {"sizes": [-3.0, -1e4, 0.0, 2.0], "predicts": False},
    "extreme losses": {"sizes": [1e-40, 1e38]},
    "one window": {"samples": made_up.WINDOW},
    "one window after the burn-in": {"samples": made_up.WINDOW + 30, "burn_in": 30},
    "a quantile": {"measure": "coverage", "quantile": 0.9, "weighted": True},
    "a portfolio": {"is_portfolio": True, "predicts": False, "sizes": [-2.0, 1e4]},
}
RASTERISED = ("self_tuning", "zero losses", "one window", "16 learners")
# To the report, any other learner differs from these only by its name.
SIMILAR = set(learners.LEARNERS) - {"ogd", "adabound", "self_tuning"}
SEEDS_AND_CASES = [
    pytest.param(seed, case, marks=[pytest.mark.exhaustive] if case in SIMILAR else [])
    for seed, case in enumerate(CASES)
]


def made_runs(
    rng,
    names=("ogd", "adabound", "self_tuning"),
    steps=3,
    seeds=1,
    statuses=("ok",),
    sizes=(1.0, 500.0),
    gaps=(0.001,),
    **changes,
):
    runs = []
    for name in names:
        named, gap = learners.LEARNERS.get(name), gaps[rng.integers(len(gaps))]
        grid = [None] if named and not named.has_step_size else [10.0**-x for x in range(steps)]
        for step, seed in itertools.product(grid, range(seeds)):
            loss, status = float(rng.choice(sizes) * rng.uniform(1, 2)), str(rng.choice(statuses))
            runs.append(made_up.run(name, step, loss, status=status, gap=gap, seed=seed, **changes))
    return runs


def reported(summary, capsys, rasterise=False):
    """The terminal's text, the page, and the text that is drawn in each figure."""
    rng, drawn_texts = np.random.default_rng(0), []
    curves = {i: made_up.curve(run, rng) for i, run in enumerate(summary.runs) if run.scores}

    def save(image):
        drawn = image.figure
        for axes in drawn.axes:
            assert np.isfinite([axes.get_xlim(), axes.get_ylim()]).all()
        texts = [*drawn.texts, *drawn.legends[0].texts]
        drawn_texts.append("\n".join(text.get_text() for text in texts))
        if rasterise:
            assert style.render(panels.for_print(drawn), "png")

    terminal.show(summary)
    config = {"config": {"data.path": summary.groups[0].name}, "versions": {}}
    return (
        capsys.readouterr().out,
        page.render_html(summary, config, sections.Details(curves, {}), save).split("<script>")[0],
        drawn_texts,
    )


@pytest.mark.parametrize(("seed", "case"), SEEDS_AND_CASES)
def test_every_contender_is_shown_or_named_as_left_out(seed, case, capsys):
    runs = made_runs(np.random.default_rng(seed), **CASES[case])
    shown, source, figures = reported(made_up.summary(runs), capsys, case in RASTERISED)
    for run in runs:
        step = "" if run.step_size is None else f"{run.step_size:g}"
        assert f"<td>{run.learner}</td>" + (step and f"<td>{step}</td>") in source
    lines = shown.splitlines()
    assert len(lines) < 20 and max(map(len, lines)) <= 100
    assert re.search(rf"^{ranking.compare_runs(runs)[0].contenders[0].learner} ", shown, re.M)
    words = html.unescape(re.sub("<script.*", "", source))
    assert not re.search(r"\b(nan|inf|None)\b|was \.", shown + words) and "NaN" not in source
    captions = re.findall(r'<p class="small">(.*)</p>\n<div class="chart"', source)
    assert bool(figures) == bool(ranking.compare_runs(runs)[0].winner)
    for caption, drawn in zip(captions, figures, strict=True):
        left_out = caption.partition("Left out")[2]
        for name in {run.learner for run in runs}:
            assert (name in re.findall(r"\w+", drawn)) != (name in re.findall(r"\w+", left_out))


@pytest.mark.parametrize(("seed", "case"), SEEDS_AND_CASES)
def test_across_windows_every_learner_is_drawn_or_named_at_every_window(seed, case):
    rng, windows = np.random.default_rng(seed), (10, 30, 100)
    runs = [
        run
        for n in windows
        for run in made_runs(rng, window=n, overrides={"window": n, "stride": n}, **CASES[case])
    ]
    comparisons = ranking.compare_runs(runs)
    ((name, series),) = window_series.find_series(comparisons).items()
    certified = [x for c in comparisons for x in c.contenders if x.status == "ok"]
    certified = [x for x in certified if x.runs[0].scores.worst_regret]
    with style.apply():
        figure = window_length.plot(name, series, made_up.summary(runs))
        assert bool(figure) == bool(certified)
        if not figure:
            return
        (axes,) = figure.figure.axes
        assert case not in RASTERISED or style.render(figure.figure, "png")
    assert np.isfinite([axes.get_xlim(), axes.get_ylim()]).all()
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    assert not re.search(r"\b(nan|inf|None)\b", figure.caption)
    lines = {line.get_label(): dict(line.get_xydata()) for line in axes.lines}
    for learner, n in itertools.product({run.learner for run in runs}, windows):
        own = [x for x in certified if (x.learner, x.runs[0].window) == (learner, n)]
        bounds = [(x.mean(ranking.regret_upper), x.mean(ranking.regret_lower)) for x in own]
        if learner not in lines:
            assert learner in re.findall(r"\w+", figure.caption.partition("Left out")[2])
        elif bounds and min(bounds)[1] > 0:
            assert min(bounds)[1] <= lines[learner][n] <= min(bounds)[0]
        else:
            assert f"{learner} at {n} (" in figure.caption
    for root in (points for label, points in lines.items() if "root" in label):
        assert root[100] / root[10] == pytest.approx(10**0.5)


def test_a_sweep_of_windows_has_one_overview_for_each_problem(capsys):
    runs = [
        made_up.run("ogd", 0.1, window=n, overrides={"window": n, "burn_in": n, "model.l2": l2})
        for n, l2 in ((10, 0), (100, 0), (10, 1))
    ]
    _, source, _ = reported(made_up.summary(runs), capsys)
    assert source.count("<h3>Worst regret against window length") == 1


def test_a_learner_without_steps_that_diverged_beside_a_winner(capsys):
    runs = [made_up.run("ogd", 0.1), made_up.run("self_tuning", None, status="diverged")]
    _, source, figures = reported(made_up.summary(runs), capsys, rasterise=True)
    assert "self_tuning diverged" in figures[1]
    assert "Left out, having diverged: self_tuning." in source


def test_a_control_of_direction_is_spelt_out_everywhere(capsys):
    name = "a\u202eb"
    runs = [made_up.run(name, 0.1)]
    summary = made_up.summary(runs, name=name, target=name, classes=[name, "c"], notes=[name])
    shown, source, figures = reported(summary, capsys)
    for text in (shown, source, *figures):
        assert "\u202e" not in text and r"a\u202eb" in text


def test_every_invisible_format_character_is_spelt_out():
    controls = [chr(x) for x in range(0xF0000) if unicodedata.category(chr(x)) == "Cf"]
    kept = [x for x in controls if x in errors.printable(f"a{x}b")]
    # These are signs that one can see, such as the Arabic number sign.
    assert all(re.match("ARABIC|SYRIAC|KAITHI", unicodedata.name(x)) for x in kept)
    assert "\u061c" not in kept


@pytest.mark.parametrize(
    "text",
    [
        "\u05de\u05d7\u05d9\u05e8 \u0627\u0644\u0633\u0639\u0631",
        "\u0645\u06cc\u200c\u0631\u0648\u0645",
        "\U0001f469\u200d\U0001f52c \u2764\ufe0f\u200d\U0001f525",
        "\U0001f3f4\U000e0067\U000e0062\U000e0077\U000e006c\U000e0073\U000e007f",
    ],
)
def test_right_to_left_text_and_emoji_stay(text):
    assert errors.printable(text) == text


def test_a_pdf_embeds_its_font_once():
    drawn, (axes,) = style.new_figure("fixed")
    axes.set_xlabel("first sample")
    assert style.render(drawn, "pdf").count(b"/FontFile2") == 1
