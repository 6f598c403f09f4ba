"""`report.html`, which needs no other file, and its figures as PNG and PDF."""

import base64
import functools
import importlib.resources
import json
import operator
import pathlib
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from rolling_regret._core import errors
from rolling_regret.report import audits, findings, opening, terminal, thinning
from rolling_regret.results import codec, files, ranking, records, stored

if TYPE_CHECKING:
    import matplotlib.figure

    from rolling_regret.report import figures

Png = Callable[[], bytes]  # Called only once all the figures have been handed over.
Save = Callable[[str, "matplotlib.figure.Figure"], Png]
Run = Callable[[Callable[[], None]], Callable[[], None] | None]

_FIGURE_FILE = re.compile(
    r"(regret|step_size|error|running_max|effective_step|window_length|audit|metric_\w*)"
    r"(-\d+)*\.(png|pdf)"
)


class _Picture(NamedTuple):
    heading: str
    caption: str
    png: Png

    @property
    def encoded(self) -> str:
        return base64.b64encode(self.png()).decode()


class _Audit(NamedTuple):
    figure: _Picture
    cadences: audits.Table
    periods: audits.Table
    all_periods: int


class _Section(NamedTuple):
    """What the page shows of one comparison."""

    name: str
    data: str
    opening: list[list[str]]
    audits: list[_Audit]
    answer: list[str]
    warnings: list[str]
    facts: dict[str, str]
    notes: list[str]
    figures: list[_Picture]
    headings: list[str]
    rows: list[list[str]]


def write(results: stored.Results, run: Run = operator.call) -> None:
    """Draws the report into the workdir.

    `run` does the job of saving one figure, or starts it and gives a function that waits for it.
    """
    folder, saved = results.workdir / files.FIGURES, set()

    def save(name: str, drawn: "matplotlib.figure.Figure") -> Png:
        saved.add(name)
        wait = run(functools.partial(_store, folder, name, drawn))

        def png() -> bytes:
            if wait:
                wait()
            return (folder / f"{name}.png").read_bytes()

        return png

    files.write(results.workdir / files.REPORT, _page(results, save).encode())
    # Those of an earlier report may show a winner that has since diverged.
    for path in folder.glob("*"):
        if _FIGURE_FILE.fullmatch(path.name) and path.stem not in saved:
            path.unlink()


def _store(folder: pathlib.Path, name: str, drawn: "matplotlib.figure.Figure") -> None:
    from rolling_regret.report import style

    for kind in ("png", "pdf"):
        files.write(folder / f"{name}.{kind}", style.rendered(drawn, kind))


def all_figures(results: stored.Results) -> dict[str, "matplotlib.figure.Figure"]:
    """By their names in the workdir."""
    from rolling_regret.report import style

    found = {}

    def keep(name: str, drawn: "matplotlib.figure.Figure") -> Png:
        found[name] = style.finished(drawn)
        return bytes

    _page(results, keep)
    return found


def _page(results: stored.Results, save: Save) -> str:
    periods = {x.index: x.periods() for x in results.runs if results.record.runs[x.index].audit}
    return html(results.record, results.config, thinning.thinned(results), save, periods)


def html(
    summary: records.Summary,
    config: codec.Json,
    curves: dict[int, thinning.Curve],
    save: Save,
    periods: dict[int, thinning.Curve] | None = None,
) -> str:
    """The page. Each figure is handed to `save` with its name."""
    import jinja2

    comparisons = ranking.comparisons(summary.runs)
    sections = [
        _section(
            summary,
            comparison,
            curves,
            periods or {},
            save,
            f"-{place + 1}" if comparisons[1:] else "",
        )
        for place, comparison in enumerate(comparisons)
    ]
    source = importlib.resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")

    @jinja2.pass_context
    def shown(_: object, value: object) -> object:
        """A macro's result is markup, whose text has been through here already."""
        return value if hasattr(value, "__html__") else errors.printable(str(value))

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=shown
    )
    return environment.from_string(source).render(
        sections=sections,
        overviews=_overviews(summary, comparisons, save),
        status=findings.status(summary),
        config=json.dumps(config["config"], indent=2, ensure_ascii=False).split("\n"),
        versions=", ".join(f"{name} {x}" for name, x in config["versions"].items() if x),
    )


def _section(
    summary: records.Summary,
    comparison: ranking.Comparison,
    curves: dict[int, thinning.Curve],
    periods: dict[int, thinning.Curve],
    save: Save,
    suffix: str,
) -> _Section:
    data = findings.data_of(comparison, summary)
    headings, rows = findings.table(comparison, bool(data and data.classes))
    return _Section(
        name=comparison.name,
        data=data.name if data else "",
        opening=opening.paragraphs(comparison, data),
        audits=_audits(comparison, data, periods, save, suffix) if data else [],
        answer=findings.answer(comparison, data),
        warnings=findings.warnings(comparison, data) + (data.warnings if data else []),
        facts=terminal.facts(data) if data else {},
        notes=data.remarks if data else [],
        figures=_saved_figures(comparison, data, curves, save, suffix) if data else [],
        headings=headings,
        rows=rows,
    )


def _audits(
    comparison: ranking.Comparison,
    data: records.DataDescription,
    periods: dict[int, thinning.Curve],
    save: Save,
    suffix: str,
) -> list[_Audit]:
    from rolling_regret.report import audit_figure, style

    found: list[_Audit] = []
    for each in comparison.contenders:
        if (totals := (run := each.runs[0]).audit) and (own := periods.get(each.index)):
            with style.applied():
                name = suffix + f"-{len(found) + 1}" * bool(found)
                picture = _saved(audit_figure.figure(each, own, data), save, name)
            tables = audits.cadence_table(run, totals, data), audits.period_table(run, own, data)
            found.append(_Audit(picture, *tables, len(own["start"])))
    return found


def _saved_figures(
    comparison: ranking.Comparison,
    data: records.DataDescription,
    curves: dict[int, thinning.Curve],
    save: Save,
    suffix: str,
) -> list[_Picture]:
    from rolling_regret.report import figures, style

    with style.applied():
        drawn = figures.Painter(comparison, data, curves).all() if comparison.winner else ()
        return [_saved(figure, save, suffix) for figure in drawn]


def _overviews(
    summary: records.Summary, comparisons: list[ranking.Comparison], save: Save
) -> list[_Picture]:
    """The figures that span several comparisons."""
    from rolling_regret.report import style, window_length

    series = ranking.window_series(comparisons)
    with style.applied():
        found = (window_length.figure(name, members, summary) for name, members in series.items())
        return [
            _saved(figure, save, f"-{place + 1}" if len(series) > 1 else "")
            for place, figure in enumerate(found)
            if figure
        ]


def _saved(figure: "figures.Figure", save: Save, suffix: str) -> _Picture:
    return _Picture(figure.heading, figure.caption, save(figure.name + suffix, figure.drawn))
