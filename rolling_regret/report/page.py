"""`report.html`, which needs no other file, and its figures as PNG and PDF."""

import base64
import importlib.resources
import json
from typing import Any

from rolling_regret.report import findings, terminal, thinning
from rolling_regret.results import files, ranking, stored


def write(results: stored.Results) -> None:
    """Draws the report into the workdir."""
    import jinja2

    summary, curves = results.summary, thinning.thinned(results)
    comparisons = ranking.comparisons(summary["runs"])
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
    results: stored.Results, comparison: ranking.Comparison, curves: dict[int, Any], suffix: str
) -> dict[str, Any]:
    from rolling_regret.report import figures, style

    data = findings.data_of(comparison, results.summary)
    classifies, pictures = bool(data["classes"]), []
    with style.applied():
        for figure in figures.Painter(comparison, data, curves).all() if comparison.winner else ():
            images = {kind: style.rendered(figure.drawn, kind) for kind in ("png", "pdf")}
            for kind, image in images.items():
                files.write(
                    results.workdir / files.FIGURES / f"{figure.name}{suffix}.{kind}", image
                )
            png = base64.b64encode(images["png"]).decode()
            pictures.append({"heading": figure.heading, "caption": figure.caption, "png": png})
    headings, rows = findings.table(comparison, classifies)
    notes = data.get("notes", [])
    warned = [note.removeprefix("Warning: ") for note in notes if note.startswith("Warning: ")]
    return {
        "name": comparison.name,
        "data": data["name"],
        "answer": findings.answer(comparison, classifies),
        "warnings": findings.warnings(comparison, classifies) + warned,
        "facts": terminal.facts(data) if data["name"] else {},
        "notes": [note for note in notes if not note.startswith("Warning: ")],
        "figures": pictures,
        "headings": headings,
        "rows": rows,
    }
