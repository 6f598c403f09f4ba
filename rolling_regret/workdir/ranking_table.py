"""Gives the ranking as an Arrow table."""

import json
import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rolling_regret.workdir import ranking, summaries, swept

if TYPE_CHECKING:
    import pyarrow as pa


def as_table(runs: Sequence[summaries.RunSummary]) -> "pa.Table":
    """Returns the ranking as an Arrow table, with a row for each contender."""
    import pyarrow as pa

    rows = []
    for comparison in ranking.compare_runs(runs):
        for rank, contender in enumerate(comparison.contenders, 1):
            rows.append({"problem": comparison.name, "rank": rank, **_table_row(contender)})

    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        try:
            column = pa.array(values, from_pandas=True)
        except (pa.ArrowInvalid, pa.ArrowTypeError):  # A swept key may take values of any types.
            column = pa.array([json.dumps(value) for value in values])
        if pa.types.is_null(column.type):
            column = column.cast(pa.float64())
        columns[name] = column
    return pa.table(columns)


def _table_row(contender: ranking.Contender) -> dict[str, object]:
    first = contender.runs[0]
    row: dict[str, object] = {
        "learner": contender.learner,
        "step_size": contender.step_size,
        "window": first.window,
        **swept.read_settings(first),
        "status": contender.status,
        "seeds": len(contender.runs),
        "diverged": len(contender.diverged_runs),
    }
    for name, measure in _table_measures(contender, taken={"problem", "rank", *row}).items():
        values = contender.values(measure)
        has_spread = len(values) > 1 and math.isfinite(sum(values))
        row[name] = statistics.fmean(values)
        row[f"{name}_std"] = statistics.stdev(values) if has_spread else None
    if contender.expected_regret:
        row["expected_regret_lower"] = contender.expected_regret.lower
        row["expected_regret_upper"] = contender.expected_regret.upper
    return row


def _table_measures(contender: ranking.Contender, taken: set[str]) -> dict[str, ranking.Measure]:
    """Returns the measures by column. A model's own metric gets a prefix if its name is taken."""
    measures: dict[str, ranking.Measure] = {
        "worst_loss": ranking.worst_loss,
        "mean_loss": ranking.mean_loss,
        "worst_regret_lower": ranking.regret_lower,
        "worst_regret_upper": ranking.regret_upper,
        "error": ranking.mean_error if contender.runs[0].predicts else lambda scores: math.nan,
        "auc": ranking.auc,
    }
    if contender.skips_start:
        measures["worst_loss_after_start"] = ranking.after_start
    if contender.ranks_without_outliers:
        measures[f"{contender.rank_by}_without_outliers"] = contender.ranked
    for name in contender.metric_names:
        column = f"metric_{name}" if name in taken or name in measures else name
        measures[column] = ranking.metric(name)
        measures[f"{column}_lowest"] = ranking.metric(name, "lowest")
        measures[f"{column}_highest"] = ranking.metric(name, "highest")
    return measures
