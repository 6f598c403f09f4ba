"""`report.html`, which needs no other file, and its figures as PNG and PDF."""

import base64
import importlib.resources
import json
import pathlib
from typing import NamedTuple

from rolling_regret.report import findings, terminal, thinning
from rolling_regret.results import files, ranking, records, stored


class _Picture(NamedTuple):
    heading: str
    caption: str
    png: str  # In base 64.


class _Section(NamedTuple):
    """What the page shows of one comparison."""

    name: str
    data: str
    answer: list[str]
    warnings: list[str]
    facts: dict[str, str]
    notes: list[str]
    figures: list[_Picture]
    headings: list[str]
    rows: list[list[str]]


def write(results: stored.Results) -> None:
    """Draws the report into the workdir."""
    import jinja2

    summary, curves = results.record, thinning.thinned(results)
    comparisons = ranking.comparisons(summary.runs)
    sections = [
        _section(results, comparison, curves, f"-{place + 1}" if len(comparisons) > 1 else "")
        for place, comparison in enumerate(comparisons)
    ]
    source = importlib.resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    html = environment.from_string(source).render(
        sections=sections,
        status=findings.status(summary),
        config=json.dumps(results.config["config"], indent=2, ensure_ascii=False),
        versions=", ".join(f"{name} {x}" for name, x in results.config["versions"].items() if x),
    )
    files.write(results.workdir / files.REPORT, html.encode(errors="backslashreplace"))


def _section(
    results: stored.Results,
    comparison: ranking.Comparison,
    curves: dict[int, thinning.Curve],
    suffix: str,
) -> _Section:
    data = findings.data_of(comparison, results.record)
    classifies, folder = bool(data and data.classes), results.workdir / files.FIGURES
    headings, rows = findings.table(comparison, classifies)
    return _Section(
        name=comparison.name,
        data=data.name if data else "",
        answer=findings.answer(comparison, classifies),
        warnings=findings.warnings(comparison, classifies) + (data.warnings if data else []),
        facts=terminal.facts(data) if data else {},
        notes=data.remarks if data else [],
        figures=_saved_figures(comparison, data, curves, folder, suffix) if data else [],
        headings=headings,
        rows=rows,
    )


def _saved_figures(
    comparison: ranking.Comparison,
    data: records.DataDescription,
    curves: dict[int, thinning.Curve],
    folder: pathlib.Path,
    suffix: str,
) -> list[_Picture]:
    from rolling_regret.report import figures, style

    pictures = []
    with style.applied():
        for figure in figures.Painter(comparison, data, curves).all() if comparison.winner else ():
            images = {kind: style.rendered(figure.drawn, kind) for kind in ("png", "pdf")}
            for kind, image in images.items():
                files.write(folder / f"{figure.name}{suffix}.{kind}", image)
            png = base64.b64encode(images["png"]).decode()
            pictures.append(_Picture(figure.heading, figure.caption, png))
    return pictures
