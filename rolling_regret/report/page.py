"""Writes `report.html`, which needs no other file, and its figures as PNG and PDF."""

import base64
import importlib.resources
import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jinja2
import matplotlib.figure

from rolling_regret._core import codec, errors
from rolling_regret.report import blocks, doubts, findings, sections, style, thinning
from rolling_regret.workdir import files, ranking, reader, summaries

# Takes an image as soon as it is drawn, and returns the PNG that the page is to embed.
SaveImage = Callable[[blocks.Image], bytes]


class _Problem(NamedTuple):
    """What the template needs of one comparison. `answer` is its entry in the list of problems."""

    name: str
    answer: str
    sections: Iterator[blocks.ReportSection]


def write(results: reader.StoredResults) -> None:
    """Draws the report into the workdir."""
    folder = results.workdir / files.FIGURES
    mode = files.mode_of(results.workdir / files.SUMMARY)
    saved_names = set()

    def save(image: blocks.Image) -> bytes:
        saved_names.add(image.name)
        png = style.render(image.figure, "png")
        files.write(folder / f"{image.name}.png", png, mode)
        files.write(folder / f"{image.name}.pdf", style.render(image.figure, "pdf"), mode)
        return png

    files.write(results.workdir / files.REPORT, _render_results(results, save).encode(), mode)
    # The figures of an earlier report may show a winner that has since diverged.
    for path in folder.glob("*"):
        if files.FIGURE_FILE.fullmatch(path.name) and path.stem not in saved_names:
            path.unlink()


def all_figures(results: reader.StoredResults) -> dict[str, matplotlib.figure.Figure]:
    """Draws the report's figures without saving them, under their names in the workdir."""
    figures = {}

    def keep(image: blocks.Image) -> bytes:
        style.format_ticks(image.figure)
        figures[image.name] = image.figure
        return b""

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

    with style.apply():
        return _load_template().render(
            title=next((data.name for data in summary.groups if data), ""),
            problems=problems,
            sweep_sections=sections.make_sweep_sections(comparisons, summary),
            status=findings.describe_status(summary),
            to_base64=lambda image: base64.b64encode(save(image)).decode(),
            config=json.dumps(config["config"], indent=2, ensure_ascii=False).split("\n"),
            versions=", ".join(versions),
        )


def _make_problem(
    comparison: ranking.Comparison, summary: summaries.Summary, details: sections.Details
) -> _Problem:
    data = findings.data_of(comparison, summary)
    headline, *_ = findings.describe_answer(comparison, data)
    return _Problem(
        name=comparison.name or "The base config",
        answer=" ".join([*doubts.find_caveats(comparison, data), headline]),
        sections=sections.make_problem_sections(comparison, summary, details),
    )


def _load_template() -> jinja2.Template:
    source = importlib.resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_make_printable,
        trim_blocks=True,
    )
    return environment.from_string(source)


@jinja2.pass_context  # This keeps Jinja from applying it to the template's own text.
def _make_printable(context: object, value: object) -> object:
    """Spells out the control characters in a value that the template inserts."""
    if hasattr(value, "__html__"):  # A macro's result, whose values have been through here.
        return value
    return errors.printable(str(value))
