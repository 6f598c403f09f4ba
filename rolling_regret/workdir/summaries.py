"""What a workdir says of its runs and their data, as typed records.

Each field's name is its key in `summary.json` or in a checkpoint's metadata.
"""

import dataclasses
import pathlib
from typing import Literal, NamedTuple

import numpy as np
import pydantic

from rolling_regret._core import codec
from rolling_regret._core.codec import Float
from rolling_regret.data.digests import Digests
from rolling_regret.data.readers import batching, parsed_rows
from rolling_regret.data.rotation import Ends
from rolling_regret.data.schema import Schema
from rolling_regret.metrics.monitor_records import AuditTotals
from rolling_regret.metrics.scores import ErrorKind, MeanLoss, Scores

Status = Literal["ok", "pending", "diverged"]

WARNING = "Warning: "  # A stream's note begins so if it calls for action.
NO_TARGET = parsed_rows.NO_TARGET
# Every run has these keys in the file, even one that has no scores.
_NULL_WITHOUT_SCORES = ("mean_loss", "worst_loss", "worst_regret", "bound")


@dataclasses.dataclass(frozen=True)
class EffectiveStep:
    """The median weight's step size after so many samples. NaN where the learner has none."""

    samples: list[int]
    values: list[Float]


@dataclasses.dataclass(frozen=True)
class GradientCheck:
    """The bound on the gradients' norms that a learner was given, and the largest that it met."""

    bound: Float
    largest: Float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Heading:
    """The part of a run's summary that is known in advance.

    Attributes:
        overrides: The settings that the sweep gives this run.
        group: The number of the group of runs that read the data together with it.
        data_keys: Those of the `overrides` that a config file's stream depends on.
        tunes: Whether its seed is one of the `tune_seeds`.
        is_own: Whether its learner is the config file's own.
    """

    learner: str
    step_size: float | None
    window: int
    burn_in: int
    seed: int
    overrides: codec.Json
    group: int
    data_keys: list[str] | None = None
    rank_by: str = "worst_loss"
    tune_until: int = 0
    tunes: bool = False
    is_own: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outcome:
    """The part of a run's summary that comes from the data.

    Attributes:
        scores: None unless the status is "ok".
        loss: The loss's name, for people.
        comparator: What regret is measured against, for people.
        predicts: Whether the model predicts the label, so that errors and baselines apply.
        penalised: Whether the loss includes a penalty on the weights.
        measure: What the errors are, if not the error rate or the mean squared error.
        quantile: What a coverage should be.
        weighted: Whether the samples have weights.
        is_portfolio: Whether a window's loss is minus the logarithm of the growth of wealth.
        logged: Whether it is a deployed model's log, and no learner.
        mean_is: What its mean loss amounts to, if that has a usual name.
        diverged_on: The time of `diverged_at`.
        loss_ratio: Its total loss over that of its initial weights, on the rows as learnt.
        gradients: Only for a learner that takes a bound on them.
    """

    scores: Scores | None = None
    samples: int
    loss: str = ""
    comparator: str = ""
    status: Status
    diverged_at: int | None = None
    effective_step: EffectiveStep | None = None
    predicts: bool
    penalised: bool
    measure: ErrorKind | None = None
    quantile: float | None = None
    weighted: bool = False
    is_portfolio: bool = False
    logged: bool = False
    mean_is: MeanLoss | None = None
    diverged_on: str | None = None
    loss_ratio: Float | None = None
    gradients: GradientCheck | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _nest_scores(cls, content: object) -> object:
        """Finds the scores on reading: in the file, their keys lie among the outcome's own."""
        if isinstance(content, dict) and content.get("worst_loss"):
            return content | {"scores": content}
        return content

    @pydantic.model_serializer(mode="wrap")
    def _flatten_scores(self, serialise: pydantic.SerializerFunctionWrapHandler) -> codec.Json:
        """Puts the scores' keys among the outcome's own, on writing."""
        content = serialise(self)
        scores = content.pop("scores", {})
        return content | dict.fromkeys(_NULL_WITHOUT_SCORES) | scores


NOT_STARTED = Outcome(samples=0, status="pending", predicts=True, penalised=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSummary(Outcome, Heading):
    """One entry of the summary's runs."""

    @property
    def scored(self) -> Scores:
        """The scores of a run whose status is "ok"."""
        if self.scores is None:
            raise ValueError(f"A run that is {self.status} has no scores.")
        return self.scores

    @property
    def audit(self) -> AuditTotals | None:
        """The audit of a logged model, once it has one."""
        return self.scores.audit if self.scores else None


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
        label_note: Says whether whole numbers were taken as classes.
        leak: Names the columns that give the label away.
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
    label_note: str | None = None
    leak: str | None = None
    outputs: int | None = None
    spacing: float | None = None
    reads: list[str] | None = None

    @property
    def short_name(self) -> str:
        """The name without what the format already says."""
        if self.format == "generated":
            return self.name.removeprefix("generated ")
        return self.name

    @property
    def label(self) -> str:
        """The name without a file's folders, for a figure that may be published."""
        return pathlib.PurePath(self.name).name

    @property
    def num_outliers(self) -> int:
        """The number of labels and weights that were clipped for learning."""
        return self.counts.get(batching.CLIPPED, 0)

    @property
    def warnings(self) -> list[str]:
        """The notes that call for action."""
        return [note.removeprefix(WARNING) for note in self.notes if note.startswith(WARNING)]

    @property
    def remarks(self) -> list[str]:
        """The notes that call for no action."""
        return [note for note in self.notes if not note.startswith(WARNING)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summary:
    """The content of `summary.json`. A group that has not started has no description."""

    resumed_at: int | None
    complete: bool
    groups: list[DataDescription | None]
    runs: list[RunSummary]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckpointMetadata:
    """What a group's checkpoint holds beside its arrays.

    Attributes:
        runs: The outcomes so far, by the runs' indices in the plan.
        learners: The number under which each of those runs' learner is stored.
        schema: None if it has to be inferred again.
        checksums: Of the samples so far; of only the first, for a config file's stream.
        batches: The checksums of each batch that was piped. None for other data.
        files: The size of each of the data's files, by its path.
        digests: The checksums of the files' bytes, if the files hold the whole stream.
        ends: What finds the last sample again in a log that has lost its first rows.
        identity: Each run's settings in the whole plan, which must be the same to resume.
    """

    group: int
    runs: dict[int, Outcome]
    learners: dict[int, int]
    data: DataDescription
    schema: Schema | None
    samples: int
    complete: bool
    checksums: dict[int, int]
    batches: list[dict[int, int]] | None
    files: dict[str, int] = dataclasses.field(default_factory=dict)
    digests: Digests = dataclasses.field(default_factory=dict)
    ends: Ends | None = None
    identity: list[codec.Json] = dataclasses.field(default_factory=list)


class Checkpoint(NamedTuple):
    """All that a group needs to go on."""

    metadata: CheckpointMetadata
    arrays: dict[str, np.ndarray]
