"""What the metrics find, as typed records. Each field's name is its key in `summary.json`."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from rolling_regret import theory
from rolling_regret._core.codec import Float
from rolling_regret.metrics.monitor_records import AuditTotals
from rolling_regret.metrics.span import Span as Span

ErrorKind = Literal["coverage", "loss"]
Cause = Literal["start", "drift", "noise", "outlier", "none"]
MeanLoss = Literal["half the squared error", "log loss"]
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
    """Names a metric's column in the curves: by its own name, unless that may be another's."""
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
    if taken or name.startswith("metric_"):
        return f"metric_{name}"
    return name


@dataclasses.dataclass(frozen=True)
class WorstLoss:
    """The largest total loss of a window after the burn-in, and that window's first sample."""

    value: Float
    start: int
    span: Span | None = None


@dataclasses.dataclass(frozen=True)
class Explanation:
    """Why a run's worst window was bad. A stored run's `explain` gives it.

    Attributes:
        start: The window's first sample.
        cause: "start" if the learner had not learnt yet; "drift" if the best weights moved; "noise"
            if fixed weights did badly there too; "outlier" if a few rows make most of the excess
            loss; and "none" if the numbers show none of those.
        weights: For drift, the features whose best weights moved, largest first. Each change is
            times the feature's standard deviation.
        text: All this in words.
    """

    start: int
    cause: Cause
    weights: dict[str, Float]
    text: str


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
class CurvePeak:
    """Bounds on the largest regret over the root of its length, and a window that has `lower`."""

    lower: Float
    upper: Float
    window: int
    start: int


@dataclasses.dataclass(frozen=True)
class CurveSummary:
    """A run's regret curve, from the `shortest` length to the `longest`, without its arrays.

    Attributes:
        converged: Whether every length's bounds are as close as was asked. Else `message` says why.
        solves: Those of all the runs that share its comparator.
        domain: The kind of set that the comparator ranged over, of this `radius`. None is all.
        setting: The constants of the theorem's bound, if one covers the run.
    """

    peak: CurvePeak
    shortest: int
    longest: int
    converged: bool
    solves: int
    message: str | None = None
    domain: str | None = None
    radius: float | None = None
    setting: theory.Setting | None = None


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
class SeriesLoss:
    """How one series fared."""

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
        without_outliers: The "worst_loss", "mean_loss" and "error" of the rows whose label and
            weight were not clipped for learning, and each baseline's, as "last_label_error".
            None if none was clipped.
        worst_series: The worst beside their own last value; or else those of the largest loss.
        regret_curve: With `regret.every_length`, once the stream has ended.
        after_start: The worst of the windows that begin after the first has ended, if the burn-in
            is shorter than that and the stream is long enough. `without_outliers` has it too.
        explanation: Of the worst window.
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
    without_outliers: dict[str, Float] | None = None
    regret_curve: CurveSummary | None = None
    after_start: WorstLoss | None = None
    explanation: Explanation | None = None

    @staticmethod
    def of(found: Sequence[Mapping[str, object]]) -> "Scores":
        """Gathers the fields that each metric gives. Those that are dicts by name are merged."""
        fields: dict[str, Any] = {"worst_regret": None, "baselines": {}, "regret_message": None}
        for each in found:
            for name, value in each.items():
                if isinstance(value, dict):
                    value = fields.get(name, {}) | value
                fields[name] = value
        return Scores(**fields)

    @property
    def regret_warning(self) -> str | None:
        """`regret_message`, with the config's keys in place of the library's arguments."""
        return self.regret_message and with_config_keys(self.regret_message)


def with_config_keys(message: str) -> str:
    """Puts the config's keys in place of the library's arguments, in a message about regret."""
    return re.sub(r"\b(max_solves|rtol|every_window)\b", r"regret.\1", message)
