"""What the metrics find, as typed records. Each field's name is its key in `summary.json`."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from rolling_regret._core import durations
from rolling_regret._core.codec import Float

ErrorKind = Literal["coverage", "loss"]
MeanLoss = Literal["half the squared error", "log loss"]
FALSE_ALARMS = 0.01  # Of an audit's verdicts on a model that is right.
TOO_NEW = "it looks wrong, but only for as long as a burst may last. Wait, or shorten the window"
UNWATCHED = "this workdir was begun without the monitor. Use a new one"
PREDICTION = "the prediction"  # As a finding's column.
CURVE_COLUMNS = (
    "window_loss",
    "regret_lower",
    "regret_upper",
    "running_max",
    "error",
    "last_label_error",
    "running_guess_error",
)


INTERVAL_COLUMNS = ("covered", "interval_width", "label", "lower", "upper")


def metric_column(name: str) -> str:
    """A metric's own name, unless that may be another column's."""
    taken = name in (
        *CURVE_COLUMNS,
        "run",
        "start",
        "time",
        "period_ago_error",
        "peak",
        "count",
        *INTERVAL_COLUMNS,
    )
    return f"metric_{name}" if taken or name.startswith("metric_") else name


@dataclasses.dataclass(frozen=True)
class Span:
    """The times of a window's first and last samples, and the seconds between them."""

    first: str
    last: str
    seconds: Float

    @staticmethod
    def of(first: float, last: float) -> "Span | None":
        """From Unix seconds, which are NaN in a stream without times."""
        if math.isnan(first):
            return None
        dates = durations.dates(first, last)
        return Span(dates[0], dates[1], float(last - first))


@dataclasses.dataclass(frozen=True)
class WorstLoss:
    """The largest total loss of a window after the burn-in, and that window's first sample."""

    value: Float
    start: int
    span: Span | None = None


@dataclasses.dataclass(frozen=True)
class WorstRegret:
    """Bounds on the largest regret of a window, and whether they are as close as was asked.

    `noise` is about what the true model's regret would be there, if the loss has a rule for that.
    """

    lower: Float
    upper: Float
    start: int
    converged: bool
    span: Span | None = None
    noise: Float | None = None


@dataclasses.dataclass(frozen=True)
class Error:
    """A run's measure of error: over the stream, and in its worst window.

    The worst coverage is the one furthest from the quantile, and has its window's `start`.
    """

    mean: Float
    worst: Float
    start: int | None = None
    span: Span | None = None


@dataclasses.dataclass(frozen=True)
class MetricSummary:
    """One of a model's own metrics: its mean over the stream, and its extreme means in a window."""

    mean: Float
    lowest: Float
    highest: Float


@dataclasses.dataclass(frozen=True)
class ExpectedRegret:
    """Equation 3: the worst window of the mean regret of so many seeds, on one stream."""

    seeds: int
    worst: WorstRegret


@dataclasses.dataclass(frozen=True)
class Period:
    """One period of an audit, as `rr.audit` gives it. `weight` is its samples' total."""

    start: int
    span: Span | None
    weight: Float
    loss: Float
    recoverable: Float
    standard_error: Float
    stale: bool


@dataclasses.dataclass(frozen=True)
class Condition:
    """The rows whose column has a value, or is over the range's first end and up to its second.

    No column is all rows, and an end that is None is open.
    """

    column: str | None
    range: tuple[Float | None, Float | None] | None = None
    value: str | None = None


@dataclasses.dataclass(frozen=True)
class Course:
    """A segment's means over stretches of the log, by their first samples and times."""

    start: list[int]
    time: list[Float]
    predicted: list[Float]
    observed: list[Float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding(Condition):
    """Where a logged model is wrong, since when, and by how much.

    Attributes:
        kind: A change is only "suspected" while it could still be a burst.
        within: A second column's condition, which those rows also meet.
        since: A sample's number, and `date` its time.
        measure: What is `predicted` and `observed` over the `rows` since then. Without a `course`,
            those are the challenger's mean loss and the model's.
    """

    kind: Literal["degraded", "suspected", "miscalibrated"]
    within: Condition | None = None
    since: int
    date: str | None
    measure: str
    rows: int
    predicted: Float
    observed: Float
    course: Course | None = None


class Watched(NamedTuple):
    """The monitor's findings; why it may not be able to tell; and where it last saw a change."""

    findings: list[Finding]
    doubt: str | None
    degraded_until: int | None = None


@dataclasses.dataclass(frozen=True)
class SeriesLoss:
    name: str
    mean_loss: Float
    weight: Float
    over_last_value: Float | None = None  # A ratio of RMSEs, after the burn-in.


@dataclasses.dataclass(frozen=True)
class Intervals:
    """The share of labels within the prediction intervals, and those intervals' mean width.

    `worst` is the least share in a window, and `start` is that window's.
    """

    aim: Float
    coverage: Float
    worst: Float
    start: int
    span: Span | None
    width: Float


@dataclasses.dataclass(frozen=True)
class AuditTotals:
    """An audit's periods after the burn-in, together.

    Attributes:
        periods: Their number, of which `stale` were called so.
        refitted: The total loss with a correction that is refitted every so many periods.
        worst: The period with the largest mean loss.
        first_stale: The first that was called stale, if any.
        findings: The strongest first, with the changes before the lasting errors.
        cause: Why the verdict is "undecided".
        degraded_until: If the model has recovered, about the sample by which it had.
    """

    periods: int
    stale: int
    weight: Float
    loss: Float
    recoverable: Float
    refitted: dict[int, Float]
    worst: Period
    latest: Period
    first_stale: Period | None
    verdict: Literal["fine", "degraded", "miscalibrated", "undecided"] | None = None
    findings: list[Finding] | None = None
    cause: str | None = None
    degraded_until: int | None = None

    def judged(self, watched: Watched) -> "AuditTotals":
        """With the one verdict. The challenger's finding counts only if no segment has changed."""
        has_changed = any(x.kind != "miscalibrated" for x in watched.findings)
        findings = (self.findings or []) * (not has_changed) + watched.findings
        findings.sort(key=lambda x: x.kind != "degraded")
        kind: Any = findings[0].kind if findings else "fine"
        if kind == "degraded":
            return dataclasses.replace(self, verdict=kind, findings=findings, cause=None)
        if watched.doubt or any(x.kind == "suspected" for x in findings):
            cause = watched.doubt or TOO_NEW
            return dataclasses.replace(self, verdict="undecided", findings=findings, cause=cause)
        return dataclasses.replace(
            self, verdict=kind, findings=findings, cause=None, degraded_until=watched.degraded_until
        )


@dataclasses.dataclass(frozen=True)
class Scores:
    """How a run did, once it has seen a whole window.

    Attributes:
        worst_regret: None if regret is turned off, or the model has no certified comparator.
        baselines: The errors of the predictors that ignore the features, by name.
        regret_message: Why the regret is looser than asked for, in the library's words.
        auc: For two classes, the area under the ROC curve of all the samples' scores.
        mean_weight: Of the samples.
        metrics: Any others by name, which the report shows by itself.
        bound: The theorems' bound on every window's regret, if one covers the run.
        beats_ball: It is free of the comparator's ball, and beat all of it in every window.
        audit: A logged model's.
        tuning: Each measure on the samples before `tune_until`, which all the rest leave out.
        worst_series: The worst beside their own last value; or else those of the largest loss.
    """

    mean_loss: Float
    worst_loss: WorstLoss
    worst_regret: WorstRegret | None
    error: Error
    baselines: dict[str, Error]
    regret_message: str | None
    auc: Float | None = None
    mean_weight: Float = 1.0
    metrics: dict[str, MetricSummary] | None = None
    expected_regret: ExpectedRegret | None = None
    bound: Float | None = None
    beats_ball: bool = False
    audit: AuditTotals | None = None
    tuning: dict[str, Float] | None = None
    intervals: Intervals | None = None
    worst_series: list[SeriesLoss] | None = None

    @staticmethod
    def of(found: Sequence[Mapping[str, Any]]) -> "Scores":
        """From the fields that each metric gives."""
        fields: dict[str, Any] = {"worst_regret": None, "baselines": {}, "regret_message": None}
        fields |= {name: value for each in found for name, value in each.items()}
        named = {name: x for each in found for name, x in each.get("metrics", {}).items()}
        fields["metrics"] = named or None
        if (watched := fields.pop("watched", None)) and fields["audit"]:
            fields["audit"] = fields["audit"].judged(watched)
        return Scores(**fields)

    @property
    def regret_warning(self) -> str | None:
        """`regret_message`, with the config's keys in place of the library's arguments."""
        return self.regret_message and with_config_keys(self.regret_message)


def with_config_keys(message: str) -> str:
    """A message of the library's about regret, with the config's keys for its arguments."""
    return re.sub(r"\b(max_solves|rtol|every_window)\b", r"regret.\1", message)
