"""Presents the comparison across streams and seeds: its tables, its verdict and its figure."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rolling_regret._core import errors
from rolling_regret.report import blocks, style, wording
from rolling_regret.workdir import across_streams, ranking
from rolling_regret.workdir.across_streams import Cell, Estimate, Standings

_LEVEL = 1 - across_streams.CONFIDENCE
_INCHES_PER_LEARNER = 0.2


class PaperTable(NamedTuple):
    """A table in both its forms: formatted, and as records that keep every digit.

    Attributes:
        name: The stem of its files, in the workdir's `tables`.
        bold: The row and the column of each cell that stands out.
    """

    name: str
    heading: str
    caption: str
    table: blocks.Table
    records: list[dict[str, object]]
    bold: frozenset[tuple[int, int]] = frozenset()

    def to_section(self) -> blocks.ReportSection:
        """Makes a section of the page."""
        table = self.table._replace(bold=self.bold)
        return blocks.ReportSection(self.heading, [blocks.Line(self.caption, "small"), table])


def make_tables(comparisons: Sequence[ranking.Comparison]) -> Iterator[PaperTable]:
    """Yields the comparison; then the regret and the paired differences, if there are any."""
    standings = across_streams.tabulate(comparisons)
    contenders = [cell.contender for cell in standings.cells]
    measures = dict.fromkeys(map(wording.name_ranking, contenders))
    is_negated = contenders[0].rank_by.startswith("-")
    yield _tabulate_means("comparison", " or ".join(measures), standings, -1 if is_negated else 1)

    regrets = across_streams.tabulate(comparisons, lambda contender: ranking.regret_upper)
    if contenders[0].rank_by != "worst_regret" and any(cell.by_seed for cell in regrets.cells):
        measure = "certified upper bound on the worst regret"
        if any(contender.skips_start for contender in contenders):
            measure += ", the start included"
        yield _tabulate_means("regret", measure, regrets, 1)

    differences = across_streams.pair_with_reference(standings)
    if differences:
        yield _tabulate_differences(standings, differences, -1 if is_negated else 1)


def state_verdict(standings: Standings) -> str:
    """Says who leads across the streams, and where the user's own learners stand."""
    leader, *others = standings.rows
    text = (
        f"Over {len(standings.streams)} problems, {leader.learner} has the best mean rank: "
        f"{leader.mean_rank:.1f} of {len(standings.rows)}."
    )
    own = [f"{row.learner} has {row.mean_rank:.1f}" for row in others if row.is_own]
    if own:
        return f"{text} Your {wording.join_with_and(own)}."
    return text


def plot_ranks(standings: Standings) -> blocks.Plot:
    """Draws each learner's rank on each stream, and their mean."""
    figure, (axes,) = style.new_column_figure(f"Ranks on {len(standings.streams)} problems")
    figure.set_figheight(1.3 + _INCHES_PER_LEARNER * len(standings.rows))
    for place, row in enumerate(standings.rows):
        ranks = [cell.rank for cell in row.cells.values()]
        axes.plot(ranks, [place] * len(ranks), "|", color=style.GREY, label="one problem")
        if row.is_own:
            axes.plot(row.mean_rank, place, "D", color=style.OWN_COLOUR, label="mean, yours")
        else:
            axes.plot(row.mean_rank, place, "o", color=style.COLOURS[0], label="mean")
    names = [style.shorten(errors.printable(row.learner), 26) for row in standings.rows]
    style.name_rows(axes, names)
    for label, row in zip(axes.get_yticklabels(), standings.rows, strict=True):
        label.set_fontweight("bold" if row.is_own else "normal")
    axes.set(xlabel="rank; 1 is best")
    style.add_legend(figure)
    caption = "Each learner's rank on each problem, at its chosen step size."
    return blocks.Plot("ranks", "Ranks", caption, figure)


def _tabulate_means(name: str, measure: str, standings: Standings, sign: int) -> PaperTable:
    rows = []
    records: list[dict[str, object]] = []
    bold = set()
    for number, row in enumerate(standings.rows):
        cells = [_format_cell(row.cells.get(stream), sign) for stream in standings.streams]
        rows.append([wording.mark_own(row.learner, row.is_own), *cells, f"{row.mean_rank:.1f}"])
        for stream, cell in row.cells.items():
            if cell.by_seed and cell.rank < 2:
                bold.add((number, 1 + standings.streams.index(stream)))
            records.append(
                {
                    "learner": row.learner,
                    "stream": stream,
                    "step_size": cell.contender.step_size,
                    "seeds": len(cell.by_seed),
                    **_record_estimate(cell.estimate, sign),
                    "rank": cell.rank,
                    "mean_rank": row.mean_rank,
                }
            )
    contender = standings.cells[0].contender
    caption = f"The {measure}; {'higher' if sign < 0 else 'lower'} is better."
    seeds = sorted({len(cell.by_seed) for cell in standings.cells} - {0, 1})
    if seeds:
        counts = " or ".join(map(str, seeds))
        caption += f" Each is the mean of {counts} seeds, with Student's 95% interval."
    if any(cell.contender.step_size for cell in standings.cells):
        caption += f" {wording.explain_choice_of_steps(contender)}"
    table = blocks.Table(["learner", *standings.streams, "mean rank"], rows)
    heading = "Worst regret" if name == "regret" else "The comparison"
    return PaperTable(name, heading, caption, table, records, frozenset(bold))


def _tabulate_differences(
    standings: Standings, differences: list[across_streams.Difference], sign: int
) -> PaperTable:
    reference = standings.reference.learner
    by_learner: dict[str, dict[str, str]] = {}
    records: list[dict[str, object]] = []
    for each in differences:
        star = "*" if each.adjusted < _LEVEL else ""
        by_learner.setdefault(each.learner, {})[each.stream] = _format(each.estimate, sign) + star
        records.append(
            {
                "learner": each.learner,
                "reference": reference,
                "stream": each.stream,
                **_record_estimate(each.estimate, sign),
                "p_value": each.p_value,
                "p_holm": each.adjusted,
            }
        )
    rows = [
        [learner, *(cells.get(stream, "") for stream in standings.streams)]
        for learner, cells in by_learner.items()
    ]
    tests = sum(not math.isnan(each.p_value) for each in differences)
    caption = (
        f"Each learner's result less that of {reference}, paired by seed, with Student's 95% "
        f"interval; {'negative' if sign < 0 else 'positive'} is in favour of {reference}. A star "
        f"marks a paired t-test with p < 0.05 after Holm's correction for {tests} tests. A "
        "difference that is the same on every seed is not tested."
    )
    table = blocks.Table(["learner", *standings.streams], rows)
    return PaperTable("differences", "Paired differences", caption, table, records)


def _record_estimate(estimate: Estimate, sign: int) -> dict[str, object]:
    mean = sign * estimate.mean
    return {"mean": mean, "low": mean - estimate.half_width, "high": mean + estimate.half_width}


def _format_cell(cell: Cell | None, sign: int) -> str:
    if cell is None:
        return ""
    if not cell.by_seed:
        if cell.contender.status == "ok":
            return ""
        return cell.contender.status
    return _format(cell.estimate, sign)


def _format(estimate: Estimate, sign: int) -> str:
    """Gives the interval the decimals of the mean, or two digits if it is the larger."""
    mean = wording.format_number(sign * estimate.mean)
    if not estimate.half_width > 0:
        return mean
    if "e" in mean:
        return f"{mean} ± {estimate.half_width:.1e}"
    size = max(abs(estimate.mean), estimate.half_width)
    decimals = max(2 - math.floor(math.log10(size)), 0)
    return f"{sign * estimate.mean:,.{decimals}f} ± {estimate.half_width:,.{decimals}f}"
