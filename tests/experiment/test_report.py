import html.parser
import pathlib

import numpy as np
import pytest

import rolling_regret as rr
from rolling_regret.report import thinning, wording

NAMES = ("<script>", "$x^$", "[red]")


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(pathlib.Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        if self.lasttag != "script":
            self.text += data


def test_the_page_is_whole_redrawable_and_shows_names_as_typed(command):
    rng, name = np.random.default_rng(0), "<b>$x^$[red].csv"
    rows = (f"{rng.normal()},{NAMES[i // 100 % 3]}\n" for i in range(1500))
    pathlib.Path(name).write_text("x,\x1b[31mlabel\n" + "".join(rows))
    settings = {"data__path": name.replace("[", "[[]"), "window": 100, "step_sizes": "1e-4,1e-3"}
    command(regret__max_solves=0, draw=True, learners="ogd,convg_adam", **settings)
    page = Page("out/report.html")
    assert all(text in page.text and text in command.err for text in (*NAMES, name))
    assert "b" not in page.tags and "\x1b" not in command.err and page.links == ["data:,"]
    for warning in (
        "does not beat a naive baseline",
        "edge of the grid",
        "regret.max_solves",
    ):
        assert warning in page.text and warning in command.said
    assert "(not tight)" in page.text
    before = {path: path.read_bytes() for path in pathlib.Path("out/figures").iterdir()}
    assert sorted(path.suffix for path in before) == [".pdf"] * 5 + [".png"] * 5
    for path in (*before, pathlib.Path(name)):
        path.unlink()
    command("--report_only", draw=True)
    assert all(path.read_bytes() == image for path, image in before.items())


def test_where_the_start_decides_the_windows_after_it_are_ranked(command):
    settings = {"data__generator": "stationary_regression", "data__limit": 4000, "window": 200}
    settings |= {"learners": "ogd", "step_sizes": "0.01,0.05", "stride": 1}
    runs = command(**settings)["runs"]
    results = rr.load("out")
    losses = np.array([run.curve()["window_loss"] for run in results.runs])
    # The larger step starts faster, and the smaller is steadier.
    assert losses.max(axis=1).argmin() == 1 and losses[:, 200:].max(axis=1).argmin() == 0
    assert [run["after_start"]["value"] for run in runs] == losses[:, 200:].max(axis=1).tolist()
    assert results.best.step_size == 0.01 and "ogd at step 0.01 wins" in command.said
    assert "with the start" in command.said and "Warning: The worst window" not in command.said
    command(workdir="later", burn_in=200, **settings)
    assert rr.load("later").best.step_size == 0.01 and "the start" not in command.said


@pytest.mark.exhaustive
def test_a_report_of_a_single_window(command):
    settings = {"data__generator": "teacher", "data__limit": 1500, "window": 1500}
    command(learners="ogd", step_sizes=0.01, draw=True, **settings)
    assert "Every run diverged" not in Page("out/report.html").text


def test_thinning_keeps_the_peaks(command):
    settings = {"data__generator": "heavy_tails", "learners": "ogd", "step_sizes": 0.01}
    command(stride=1, regret__enabled=False, **settings)
    results = rr.load("out")
    curve, worst = thinning.thin_curves(results)[0], results.runs[0].summary["worst_loss"]["value"]
    assert len(curve["start"]) <= 500 and curve["count"].sum() == 49_001
    assert curve["peak"].max() == curve["running_max"][-1] == worst


def test_intervals_are_rounded_outwards():
    assert wording.format_interval(32.8699, 33.0001) == "32.86 to 33.01"
    assert wording.format_interval(-12345.5, -12001.5) == "-12,346 to -12,001"


def test_a_report_with_no_winner_says_so_and_removes_the_old_figures(command):
    stale, own = (pathlib.Path("out/figures", name) for name in ("regret.png", "mine.png"))
    command(data__generator="teacher", data__limit=1500, learners="ogd", step_sizes=100)
    stale.parent.mkdir(exist_ok=True)
    stale.touch()
    own.touch()
    command("--report_only", draw=True)
    assert "Every run diverged" in Page("out/report.html").text
    assert own.exists() and not stale.exists()
