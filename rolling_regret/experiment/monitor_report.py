"""The command's verdict on a deployed model, from Python and without a workdir."""

import dataclasses
import math
from collections.abc import Sequence

from rolling_regret._core import errors
from rolling_regret.config import config_file, keys
from rolling_regret.experiment import plan, runner
from rolling_regret.metrics.monitor_records import GRAVEST_FIRST, AuditTotals, Finding, Verdict

_OTHER_KEYS = {
    "window": "window",
    "burn_in": "burn_in",
    "loss": "model.loss",
    "quantile": "model.quantile",
}


@dataclasses.dataclass(frozen=True)
class MonitorReport:
    """What the monitor says of a logged model. `str` gives it in sentences.

    Attributes:
        name: The model's columns, with commas between.
        verdict: "fine", "miscalibrated", "degraded" or "undecided".
        findings: Where it is wrong, since when and by how much, the strongest first.
        cause: Why the verdict is "undecided".
        audit: All that `summary.json` has under that name.
        notes: What was understood of the data, and what was skipped.
        models: If several were logged, each one's report by its name. This one is then that of the
            first with the gravest verdict: degraded, undecided, miscalibrated, and last fine.
    """

    name: str
    verdict: Verdict
    findings: list[Finding] = dataclasses.field(repr=False)
    cause: str | None
    audit: AuditTotals = dataclasses.field(repr=False)
    notes: list[str] = dataclasses.field(repr=False)
    models: dict[str, "MonitorReport"] = dataclasses.field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        if self.models:
            return "\n\n".join(map(str, self.models.values()))
        from rolling_regret.report import verdicts  # It loads Matplotlib.

        verdict = verdicts.state_verdict(f"The model logged in {self.name!r}", self.audit)
        return "\n".join([verdict, *verdicts.describe_findings(self.audit)])


def monitor(data: object, *, logged: str | Sequence[str], **settings: object) -> MonitorReport:
    """Tells whether a deployed model has gone wrong, where, and since when, as the command does.

    It writes and prints nothing, and reads the whole log at each call.

    Args:
        data: The log, oldest row first: a frame of pandas, polars or Arrow, or a path.
        logged: The columns of the predictions, as for `data.logged`.
        **settings: Other `data` keys by their names, such as `target`, `time` and `label_time`; and
            `window`, `burn_in`, `loss` and its `quantile`.

    >>> import pandas as pd
    >>> noise = np.random.default_rng(0).normal(size=4000) * np.repeat([1, 5], 2000)
    >>> report = rr.monitor(pd.DataFrame({"p": 0.0, "y": noise}), logged="p", window=200)
    >>> report.verdict, report.findings[0].since
    ('degraded', 2000)
    """
    if data is None or "path" in settings:
        raise errors.InputError("Give the log, as a frame or a path, in the first argument.")
    if not logged:
        raise errors.InputError("Name the columns of the model's predictions in logged.")
    given = {_OTHER_KEYS.get(name, f"data.{name}"): value for name, value in settings.items()}
    given |= {"data.path": data, "data.logged": logged, "learners": "", "regret.enabled": False}
    planned = plan.make(config_file.ConfigFile(), keys.parse_settings(given))
    observer = runner.Observer()
    source = runner.open_source(planned.groups[0], None, observer)
    (group,) = plan.fit_to_data(planned, {0: source.schema}).groups
    for snapshot in runner.snapshots(runner.GroupJob(group, source=source), observer, math.inf):
        metadata = snapshot.checkpoint.metadata

    counts = [f"{count:,} {what}." for what, count in metadata.data.counts.items()]
    reports = {}
    for run, model in zip(group.runs, source.schema.deployed, strict=True):
        scores = metadata.runs[run.index].scores
        audit = scores.audit if scores else None
        if not (audit and audit.verdict):
            raise errors.InputError("The log has no whole window after the burn-in. Shorten them.")
        name = ",".join(source.schema.logged[column] for column in model.columns)
        notes = [*metadata.data.notes, *counts]
        reports[name] = MonitorReport(
            name, audit.verdict, audit.findings or [], audit.cause, audit, notes
        )
    gravest = min(reports.values(), key=lambda report: GRAVEST_FIRST.index(report.verdict))
    if len(reports) == 1:
        return gravest
    return dataclasses.replace(gravest, models=reports)
