"""What a run found, as typed records. `codec` stores them, with each field's name as its key."""

import dataclasses
import math
import re
from typing import Literal

from rolling_regret._core import durations
from rolling_regret.results import codec
from rolling_regret.streams import asides, blocks
from rolling_regret.streams import base as streams

Status = Literal["ok", "pending", "diverged"]
Measure = Literal["coverage", "loss"]
MeanLoss = Literal["half the squared error", "log loss"]

WARNING = "Warning: "  # A stream's note begins so if it calls for action.
NO_TARGET = blocks.NO_TARGET
FALSE_ALARMS = 0.01  # Of an audit's verdicts on a model that is right.


@dataclasses.dataclass(frozen=True)
class Span:
    """The times of a window's first and last samples, and the seconds between them."""

    first: str
    last: str
    seconds: float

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

    value: float
    start: int
    span: Span | None = None


@dataclasses.dataclass(frozen=True)
class WorstRegret:
    """Bounds on the largest regret of a window, and whether they are as close as was asked.

    `noise` is about what the true model's regret would be there, if the loss has a rule for that.
    """

    lower: float
    upper: float
    start: int
    converged: bool
    span: Span | None = None
    noise: float | None = None


@dataclasses.dataclass(frozen=True)
class Error:
    """A run's measure of error: over the stream, and in its worst window.

    The worst coverage is the one furthest from the quantile, and has its window's `start`.
    """

    mean: float
    worst: float
    start: int | None = None
    span: Span | None = None


@dataclasses.dataclass(frozen=True)
class Metric:
    """One of a model's own metrics: its mean over the stream, and its extreme means in a window."""

    mean: float
    lowest: float
    highest: float


@dataclasses.dataclass(frozen=True)
class ExpectedRegret:
    """Equation 3: the worst window of the mean regret of so many seeds, on one stream."""

    seeds: int
    worst: WorstRegret


@dataclasses.dataclass(frozen=True)
class Scores:
    """How a run did, once it has seen a whole window.

    Attributes:
        worst_regret: None if regret is turned off, or the model has no certified comparator.
        baselines: The errors of the predictors that ignore the features, by name.
        regret_message: Why the regret is looser than asked for, in the library's words.
        auc: For two classes, the area under the ROC curve of all the samples' scores.
        mean_weight: Of the samples.
    """

    mean_loss: float
    worst_loss: WorstLoss
    worst_regret: WorstRegret | None
    error: Error
    baselines: dict[str, Error]
    regret_message: str | None
    auc: float | None = None
    mean_weight: float = 1.0
    metrics: dict[str, Metric] | None = None
    expected_regret: ExpectedRegret | None = None

    @property
    def regret_warning(self) -> str | None:
        """`regret_message`, with the config's keys in place of the library's arguments."""
        return self.regret_message and with_config_keys(self.regret_message)


def with_config_keys(message: str) -> str:
    """A message of the library's about regret, with the config's keys for its arguments."""
    return re.sub(r"\b(max_solves|rtol|every_window)\b", r"regret.\1", message)


@dataclasses.dataclass(frozen=True)
class Period:
    """One period of an audit, as `rr.audit` gives it. `weight` is its samples' total."""

    start: int
    span: Span | None
    weight: float
    loss: float
    recoverable: float
    standard_error: float
    stale: bool


@dataclasses.dataclass(frozen=True)
class AuditTotals:
    """An audit's periods after the burn-in, together.

    Attributes:
        periods: Their number, of which `stale` were called so.
        refitted: The total loss with a correction that is refitted every so many periods.
        worst: The period with the largest mean loss.
        first_stale: The first that was called stale, if any.
    """

    periods: int
    stale: int
    weight: float
    loss: float
    recoverable: float
    refitted: dict[int, float]
    worst: Period
    latest: Period
    first_stale: Period | None


@dataclasses.dataclass(frozen=True)
class EffectiveStep:
    """The median weight's step size after so many samples. NaN where the learner has none."""

    samples: list[int]
    values: list[float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Heading:
    """The part of a run's summary that is known in advance. `overrides` are the sweep's.

    `data_keys` are those of them that a config file's stream depends on.
    """

    learner: str
    step_size: float | None
    window: int
    burn_in: int
    seed: int
    overrides: dict[str, object]
    group: int
    data_keys: list[str] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outcome:
    """The part of a run's summary that comes from the data.

    Attributes:
        scores: None unless the status is "ok".
        loss: The loss's name, for people.
        comparator: What regret is measured against, for people.
        bound: The theorems' bound on every window's regret, if one covers the run.
        predicts: Whether the model predicts the label, so that errors and baselines apply.
        penalised: Whether the loss includes a penalty on the weights.
        measure: What the errors are, if not the error rate or the mean squared error.
        quantile: What a coverage should be.
        weighted: Whether the samples have weights.
        is_portfolio: Whether a window's loss is minus the logarithm of the growth of wealth.
        beats_ball: It is free of the comparator's ball, and beat all of it in every window.
        logged: It is a deployed model's log, with an `audit` once a period has ended.
        mean_is: What its mean loss amounts to, if that has a usual name.
        diverged_on: The time of `diverged_at`.
    """

    scores: Scores | None = dataclasses.field(
        default=None, metadata=codec.inline("mean_loss", "worst_loss", "worst_regret")
    )
    samples: int
    loss: str = ""
    comparator: str = ""
    status: Status
    diverged_at: int | None = None
    bound: float | None
    effective_step: EffectiveStep | None = None
    predicts: bool
    penalised: bool
    measure: Measure | None = None
    quantile: float | None = None
    weighted: bool = False
    is_portfolio: bool = False
    beats_ball: bool = False
    logged: bool = False
    audit: AuditTotals | None = None
    mean_is: MeanLoss | None = None
    diverged_on: str | None = None

    @staticmethod
    def upgraded(content: codec.Json) -> codec.Json:
        """Release 0.1 told of these properties only in the loss's name."""
        loss = content.get("loss", "")
        traits = {"predicts": not loss.startswith("linear"), "penalised": " with l2 = " in loss}
        return traits | {"bound": None} | content


NOT_STARTED = Outcome(samples=0, status="pending", bound=None, predicts=True, penalised=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSummary(Outcome, Heading):
    """One entry of the summary's runs."""

    @property
    def scored(self) -> Scores:
        """The scores of a run whose status is "ok"."""
        if self.scores is None:
            raise ValueError(f"A run that is {self.status} has no scores.")
        return self.scores


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataDescription:
    """What was understood of a group's data, and what is compared with what.

    Attributes:
        rows: None for a stream whose length is not known.
        loss: The distinct losses of the group's runs, and likewise `comparator`.
        notes: What a person should know of the data, as it is printed at the start.
        counts: How many values or rows were skipped or replaced, by cause.
        column_warnings: Of features that the scaling has served badly so far.
        label_warning: Names the labels' size, if it makes the losses underflow or overflow.
        outputs: The number of labels of each sample, if it has several.
        spacing: The usual seconds between samples, if they have times.
        reads: The keys that a config file's stream has read.
    """

    name: str
    format: str
    rows: int | None
    features: int
    target: str
    classes: list[str] | None
    loss: list[str]
    scale: str
    comparator: list[str]
    notes: list[str]
    counts: dict[str, int]
    column_warnings: list[str] | None = None
    label_warning: str | None = None
    outputs: int | None = None
    spacing: float | None = None
    reads: list[str] | None = None

    @property
    def short_name(self) -> str:
        """The name without what the format already says."""
        return self.name.removeprefix("generated ") if self.format == "generated" else self.name

    @property
    def warnings(self) -> list[str]:
        """The notes that call for action."""
        return [note.removeprefix(WARNING) for note in self.notes if note.startswith(WARNING)]

    @property
    def remarks(self) -> list[str]:
        """The other notes."""
        return [note for note in self.notes if not note.startswith(WARNING)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summary:
    """`summary.json`. A group that has not started has no description."""

    resumed_at: int | None
    complete: bool
    groups: list[DataDescription | None]
    runs: list[RunSummary]


@dataclasses.dataclass(frozen=True, kw_only=True)
class About:
    """What a group's checkpoint holds beside its arrays.

    Attributes:
        runs: The outcomes so far, by the runs' places in the plan.
        content: Identifies the data, and how it was understood.
        checksum: Of the samples so far, if they came through a pipe or the origin has one.
        pipe: What a pipe's first rows decided, as they may not come again.
        identity: Each run's settings in the whole plan, which must be the same to resume.
        batches: For each batch that was piped, the checksums of its first so many rows.
        reading: The version of the rules by which its files are read.
        asides: What the first rows showed of the times and the logged predictions.
        origin: How its files were understood, and what they held.
    """

    runs: dict[int, Outcome]
    data: DataDescription
    samples: int
    complete: bool
    content: str
    checksum: int
    pipe: codec.Json | None
    group: int
    identity: list[codec.Json] | None = None
    batches: list[dict[int, int]] | None = None
    reading: int = 1
    asides: asides.Asides | None = None
    origin: streams.Origin | None = None
