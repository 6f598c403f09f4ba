"""One verdict on a logged model, from the findings of both detectors."""

import dataclasses
from typing import NamedTuple

from rolling_regret.metrics import monitor_records
from rolling_regret.metrics.monitor_records import AuditTotals, Finding, Verdict


class SliceReport(NamedTuple):
    """What the cumulative sums have found.

    Attributes:
        findings: The strongest first.
        doubt: Why they may not be able to tell, if so.
        degraded_until: The sample up to which they last saw a change.
    """

    findings: list[Finding]
    doubt: str | None = None
    degraded_until: int | None = None


def decide(totals: AuditTotals, drift: Finding | None, slices: SliceReport) -> AuditTotals:
    """Returns the audit's totals with the verdict, its findings and its cause filled in.

    Args:
        totals: Of the challenger's periods.
        drift: The challenger's finding. It names no slice, so it counts only if no slice's mean has
            changed, and the errors' size says nothing of the same kind.
        slices: What the cumulative sums have found.
    """
    findings = list(slices.findings)
    changes = [finding for finding in findings if finding.kind != "miscalibrated"]
    if drift is not None and all(x.is_limit and x.kind != drift.kind for x in changes):
        findings.insert(0, drift)
    findings.sort(key=lambda finding: finding.kind != "degraded")
    totals = dataclasses.replace(totals, findings=findings)

    kinds = {finding.kind for finding in findings}
    if "degraded" in kinds:
        return dataclasses.replace(totals, verdict="degraded")
    if slices.doubt or "suspected" in kinds:
        cause = slices.doubt or monitor_records.TOO_NEW
        return dataclasses.replace(totals, verdict="undecided", cause=cause)
    verdict: Verdict = "miscalibrated" if findings else "fine"
    return dataclasses.replace(totals, verdict=verdict, degraded_until=slices.degraded_until)


def with_unchecked(audit: AuditTotals, cause: str) -> AuditTotals:
    """Notes why the latest rows could not be checked. Only "degraded" stands in spite of that."""
    audit = dataclasses.replace(audit, unchecked=cause)
    if audit.verdict == "degraded":
        return audit
    return dataclasses.replace(audit, verdict="undecided", cause=cause, degraded_until=None)


def with_backlog(audit: AuditTotals, checked: int, waiting: int) -> AuditTotals:
    """Notes the labelled rows that wait. If they outnumber the rest, little is known."""
    audit = dataclasses.replace(audit, waiting=waiting)
    if waiting <= checked:
        return audit
    return with_unchecked(audit, monitor_records.MOSTLY_WAITING)
