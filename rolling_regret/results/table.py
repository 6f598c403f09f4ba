"""The report's ranking, as numbers."""

import json
import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rolling_regret.results import ranking, records

if TYPE_CHECKING:
    import pyarrow as pa


def of(runs: Sequence[records.RunSummary]) -> "pa.Table":
    import pyarrow as pa

    rows = [
        {"problem": comparison.name, "rank": rank} | _row(contender)
        for comparison in ranking.comparisons(runs)
        for rank, contender in enumerate(comparison.contenders, 1)
    ]
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        try:
            columns[name] = pa.array(values, from_pandas=True)
        except (pa.ArrowInvalid, pa.ArrowTypeError):  # A swept key may take values of any types.
            columns[name] = pa.array(list(map(json.dumps, values)))
        if pa.types.is_null(columns[name].type):
            columns[name] = columns[name].cast(pa.float64())
    return pa.table(columns)


def _row(contender: ranking.Contender) -> dict[str, Any]:
    first, expected = contender.runs[0], contender.expected_regret
    row: dict[str, Any] = {"learner": contender.learner, "step_size": contender.step_size}
    row |= {"window": first.window} | dict(ranking.varied(first))
    row |= {"status": contender.status, "seeds": len(contender.runs)}
    row |= {"diverged": len(contender.diverged_runs)}
    measures: dict[str, ranking.Measure] = {
        "worst_loss": ranking.worst_loss,
        "mean_loss": lambda scores: scores.mean_loss,
        "worst_regret_lower": ranking.regret_lower,
        "worst_regret_upper": ranking.regret_upper,
        "error": lambda scores: scores.error.mean if first.predicts else math.nan,
        "auc": lambda scores: math.nan if scores.auc is None else scores.auc,
    }
    for name in contender.metric_names:
        column = f"metric_{name}" if name in {*row, *measures, "problem", "rank"} else name
        measures[column] = ranking.metric(name)
        measures |= {f"{column}_{x}": ranking.metric(name, x) for x in ("lowest", "highest")}
    for name, measure in measures.items():
        values = contender.values(measure)
        spread = values[1:] and math.isfinite(sum(values))
        row[name] = statistics.fmean(values)
        row[f"{name}_std"] = statistics.stdev(values) if spread else None
    if expected:
        row |= {"expected_regret_lower": expected.lower, "expected_regret_upper": expected.upper}
    return row
