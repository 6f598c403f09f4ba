"""What the monitor says of a logged model. Each field's name is its key in `summary.json`."""

import dataclasses
from typing import Literal, TypeAlias

from rolling_regret._core.codec import Float
from rolling_regret.metrics.span import Span

FindingKind: TypeAlias = Literal["degraded", "suspected", "miscalibrated"]
Verdict: TypeAlias = Literal["fine", "degraded", "miscalibrated", "undecided"]

GRAVEST_FIRST = ("degraded", "undecided", "miscalibrated", "fine")
FALSE_ALARMS = 0.01  # The share of a right model's periods that an audit may call stale.
PREDICTION = "the prediction"  # Stands for the logged prediction, as a finding's column.
PART_OF_TIME = "the time's {}"  # Stands for its hour, say, likewise. Monday is weekday 0.
MISSING = "(missing)"  # Stands for a blank, as a finding's value.
MOSTLY_WAITING = "most of its labelled rows still wait for earlier rows' labels"
TOO_NEW = "it looks wrong, but only for as long as a burst may last. Wait, or shorten the window"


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
class RowCondition:
    """A test of one column, which selects rows.

    Attributes:
        column: None selects all rows.
        range: The rows have `low < value <= high`. An end that is None is open.
        value: The rows have this category.
    """

    column: str | None
    range: tuple[Float | None, Float | None] | None = None
    value: str | None = None


@dataclasses.dataclass(frozen=True)
class Course:
    """A slice's means over stretches of the log, by their first samples and times."""

    start: list[int]
    time: list[Float]
    predicted: list[Float]
    observed: list[Float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding(RowCondition):
    """Where a logged model is wrong, since when, and by how much.

    Attributes:
        kind: A change is only "suspected" while it could still be a burst.
        within: A second column's condition, which those rows also meet.
        since: A sample's number, and `date` its time.
        measure: What is `predicted` and `observed` over the `rows` since then. Without a `course`,
            those are the challenger's mean loss and the model's.
        is_limit: The finding is of the errors' size, and `predicted` is the most that is allowed.
    """

    kind: FindingKind
    within: RowCondition | None = None
    since: int
    date: str | None
    measure: str
    rows: int
    predicted: Float
    observed: Float
    course: Course | None = None
    is_limit: bool = False


@dataclasses.dataclass(frozen=True)
class AuditTotals:
    """The totals of an audit's periods after the burn-in, and the monitor's verdict.

    Attributes:
        periods: Their number, of which `stale` were called so.
        refitted: The total loss with a correction that is refitted every so many periods.
        worst: The period with the largest mean loss.
        first_stale: The first that was called stale, if any.
        findings: The strongest first, with the changes before the lasting errors.
        cause: Why the verdict is "undecided".
        degraded_until: If the model has recovered, about the sample by which it had.
        unchecked: Why the latest rows could not be checked, if so, whatever the verdict.
        waiting: The labelled rows that are not checked yet, as they wait for earlier rows' labels.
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
    verdict: Verdict | None = None
    findings: list[Finding] | None = None
    cause: str | None = None
    degraded_until: int | None = None
    unchecked: str | None = None
    waiting: int = 0
