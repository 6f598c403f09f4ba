"""`report.html`, which needs no other file, and its figures as PNG and PDF."""

import base64
import importlib.resources
import json
from collections.abc import Callable

import jinja2
import matplotlib.figure

from rolling_regret._core import codec, errors
from rolling_regret.report import doubts, findings, sections, style, thinning
from rolling_regret.workdir import files, ranking, records, stored

Save = Callable[[sections.Image], bytes]  # It gives the PNG.


def write(results: stored.Results) -> None:
    """Draws the report into the workdir."""
    folder, saved = results.workdir / files.FIGURES, set()
    mode = files.mode_of(results.workdir / files.SUMMARY)

    def save(image: sections.Image) -> bytes:
        saved.add(image.name)
        files.write(folder / f"{image.name}.png", png := style.rendered(image.drawn, "png"), mode)
        files.write(folder / f"{image.name}.pdf", style.rendered(image.drawn, "pdf"), mode)
        return png

    files.write(results.workdir / files.REPORT, _page(results, save).encode(), mode)
    # Those of an earlier report may show a winner that has since diverged.
    for path in folder.glob("*"):
        if files.FIGURE_FILE.fullmatch(path.name) and path.stem not in saved:
            path.unlink()


def all_figures(results: stored.Results) -> dict[str, matplotlib.figure.Figure]:
    """By their names in the workdir."""
    found = {}

    def keep(image: sections.Image) -> bytes:
        found[image.name] = style.finished(image.drawn)
        return b""

    _page(results, keep)
    return found


def _page(results: stored.Results, save: Save) -> str:
    periods = {x.index: x.periods() for x in results.runs if results.record.runs[x.index].audit}
    return html(
        results.record, results.config, sections.Details(thinning.thinned(results), periods), save
    )


def html(
    summary: records.Summary, config: codec.Json, details: sections.Details, save: Save
) -> str:
    """The page. Each figure is drawn only as its turn comes, and handed to `save`."""
    comparisons = ranking.comparisons(summary.runs)
    problems = [
        {
            "name": each.name or "The base config",
            "answer": " ".join(
                doubts.caveats(each, data := findings.data_of(each, summary))
                + findings.answer(each, data)[:1]
            ),
            "sections": sections.of(
                each, summary, details._replace(suffix=f"-{number}" if comparisons[1:] else "")
            ),
        }
        for number, each in enumerate(comparisons, 1)
    ]

    @jinja2.pass_context
    def shown(_: object, value: object) -> object:
        """A macro's result is markup, whose text has been through here already."""
        return value if hasattr(value, "__html__") else errors.printable(str(value))

    source = importlib.resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=shown, trim_blocks=True
    )
    with style.applied():
        return environment.from_string(source).render(
            title=next((data.name for data in summary.groups if data), ""),
            problems=problems,
            across=sections.across(comparisons, summary),
            status=findings.status(summary),
            encoded=lambda image: base64.b64encode(save(image)).decode(),
            config=json.dumps(config["config"], indent=2, ensure_ascii=False).split("\n"),
            versions=", ".join(f"{name} {x}" for name, x in config["versions"].items() if x),
        )
