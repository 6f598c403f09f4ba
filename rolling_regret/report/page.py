"""Writes `report.html`, which needs no other file; its figures as PDF and PNG; and its tables."""

import importlib.resources
import json
import pathlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jinja2
import matplotlib.figure
import plotly.offline

from rolling_regret._core import codec, errors
from rolling_regret.report import (
    blocks,
    charts,
    doubts,
    findings,
    interactive,
    panels,
    sections,
    style,
    table_files,
    thinning,
)
from rolling_regret.report import comparison as comparison_lib
from rolling_regret.workdir import across_streams, files, ranking, reader, summaries

SaveImage = Callable[[blocks.Image], None]  # It gets each image as soon as that is drawn.


class _Problem(NamedTuple):
    """What the template needs of one comparison. `answer` is its entry in the list of problems."""

    name: str
    answer: str
    sections: Iterator[blocks.ReportSection]


def write(results: reader.StoredResults) -> None:
    """Draws the report into the workdir."""
    workdir = results.workdir
    mode = files.mode_of(workdir / files.SUMMARY)
    written: set[pathlib.Path] = set()

    def save(folder: str, name: str, content: bytes) -> None:
        written.add(workdir / folder / name)
        files.write(workdir / folder / name, content, mode)

    def save_image(image: blocks.Image) -> None:
        figure = panels.for_print(image.figure)
        for kind in ("png", "pdf"):
            save(files.FIGURES, f"{image.name}.{kind}", style.render(figure, kind))

    for table in comparison_lib.make_tables(ranking.compare_runs(results.record.runs)):
        save(files.TABLES, f"{table.name}.tex", table_files.to_latex(table).encode())
        save(files.TABLES, f"{table.name}.csv", table_files.to_csv(table).encode())
    files.write(workdir / files.REPORT, _render_results(results, save_image).encode(), mode)
    # The figures of an earlier report may show a winner that has since diverged.
    for path in (*(workdir / files.FIGURES).glob("*"), *(workdir / files.TABLES).glob("*")):
        if files.REPORT_FILE.fullmatch(path.name) and path not in written:
            path.unlink()


def all_figures(results: reader.StoredResults) -> dict[str, matplotlib.figure.Figure]:
    """Draws the report's figures without saving them, under their names in the workdir."""
    figures = {}

    def keep(image: blocks.Image) -> None:
        figures[image.name] = panels.for_print(image.figure)
        style.format_ticks(figures[image.name])

    _render_results(results, keep)
    return figures


def _render_results(results: reader.StoredResults, save: SaveImage) -> str:
    summary = results.record
    periods = {run.index: run.periods() for run in results.runs if summary.runs[run.index].audit}
    details = sections.Details(
        thinning.thin_curves(results),
        periods,
        read_regret_curve=lambda run: results.runs[run].regret_curve(),
    )
    return render_html(summary, results.config, details, save)


def render_html(
    summary: summaries.Summary, config: codec.Json, details: sections.Details, save: SaveImage
) -> str:
    """Returns the page. Each figure is drawn only as its turn comes, and handed to `save`."""
    comparisons = ranking.compare_runs(summary.runs)
    problems = []
    for number, comparison in enumerate(comparisons, 1):
        suffix = f"-{number}" if len(comparisons) > 1 else ""
        problems.append(_make_problem(comparison, summary, details._replace(suffix=suffix)))
    versions = [f"{name} {version}" for name, version in config["versions"].items() if version]

    def to_chart(image: blocks.Image) -> codec.Json:
        described = interactive.describe(charts.read(image.figure))
        save(image)
        return described

    with style.apply():
        return _load_template().render(
            title=", ".join(dict.fromkeys(data.name for data in summary.groups if data)),
            problems=problems,
            sweep_sections=sections.make_sweep_sections(comparisons, summary),
            status=findings.describe_status(summary),
            verdict=comparison_lib.state_verdict(across_streams.tabulate(comparisons)),
            to_chart=to_chart,
            scripts=[plotly.offline.get_plotlyjs(), _read_resource("charts.js")],
            config=json.dumps(config["config"], indent=2, ensure_ascii=False).split("\n"),
            versions=", ".join(versions),
        )


def _make_problem(
    comparison: ranking.Comparison, summary: summaries.Summary, details: sections.Details
) -> _Problem:
    data = findings.data_of(comparison, summary)
    headline, *_ = findings.describe_answer(comparison, data)
    return _Problem(
        name=comparison.label or "The base config",
        answer=" ".join([*doubts.find_caveats(comparison, data), headline]),
        sections=sections.make_problem_sections(comparison, summary, details),
    )


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_make_printable,
        trim_blocks=True,
    )
    return environment.from_string(_read_resource("report.html.jinja"))


def _read_resource(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text("utf-8")


@jinja2.pass_context  # This keeps Jinja from applying it to the template's own text.
def _make_printable(context: object, value: object) -> object:
    """Spells out the control characters in a value that the template inserts."""
    if hasattr(value, "__html__"):  # A macro's result, whose values have been through here.
        return value
    return errors.printable(str(value))
