"""The monitor as one metric: two detectors for each logged model, and their verdict."""

import dataclasses
from typing import Any

from rolling_regret.metrics import base
from rolling_regret.monitoring import audit_totals, verdict, watching


def metric(scope: base.Scope) -> base.Metric | None:
    """Monitors each logged model, whose outputs' `aux` are its scores."""
    audit = audit_totals.metric(scope)
    sums = watching.metric(scope)
    if audit is None or sums is None:
        return None

    def update(state: Any, samples: base.Samples) -> tuple[Any, list[base.Series]]:
        audited, series = audit.update(state["audit"], samples)
        return {"audit": audited, "monitor": sums.update(state["monitor"], samples)[0]}, series

    def result(state: Any, effort: base.Effort) -> tuple[list[base.Fields], list[base.Series]]:
        fields = audit.result(state["audit"], effort)[0]
        for run, slices in zip(fields, sums.result(state["monitor"], effort)[0], strict=True):
            if run["audit"]:
                drift = next(iter(run["audit"].findings), None)
                totals = dataclasses.replace(run["audit"], cause=None)
                run["audit"] = verdict.decide(totals, drift, slices["watched"])
        return fields, []

    return base.Metric(lambda: {"audit": audit.init(), "monitor": sums.init()}, update, result)
