"""The interface of a metric: `(init, update, result)`, pure functions over a stream's batches.

Each is made for a `Scope`, the runs that share a window and a comparator. It gives fields for
their summaries, and named series for the stored curves. `windows.py` makes one of any value per
row. The table of them is `experiment/catalogue.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from rolling_regret._core import chunks
from rolling_regret._core.pytrees import PyTree
from rolling_regret.config.keys import Config
from rolling_regret.data.batch import Batch
from rolling_regret.data.schema import Schema
from rolling_regret.models import base as models
from rolling_regret.regret import streaming
from rolling_regret.scan import step

Fields: TypeAlias = dict[str, object]  # Some of those of `scores.Scores`.
# The solves to spend on the latest windows. "final" is "full", and what needs the whole stream.
Effort: TypeAlias = Literal["final", "full", "quick", "none"]


class ScoredRun(NamedTuple):
    """One run of a scope.

    Attributes:
        index: Its number in the workdir.
        learner: Its learner's name, and `rule` the same if that learner is one of ours.
        logged: Whether it is a deployed model's log.
    """

    index: int  # type: ignore[assignment]
    learner: str
    rule: str | None
    step_size: float | None
    config: Config
    model: models.Model
    logged: bool = False


class Scope(NamedTuple):
    """Runs that are scored together.

    Attributes:
        regret: How to certify their regret, if at all.
        aux: The names of their model's own metrics.
        has_scores: Their outputs' `aux` are their scores instead.
        period: How long ago the seasonal baseline looks, if the samples have dates.
        series_names: By the numbers that stand for them.
        length: The stream's, if it is known to end.
        on_progress: Hears which share of a long result is done. It may raise, to abandon that.
    """

    runs: Sequence[ScoredRun]
    schema: Schema
    regret: streaming.Options | None = None
    aux: tuple[str, ...] = ()
    has_scores: bool = False
    period: str | None = None
    series_names: Mapping[float, str] = {}
    length: int | None = None
    on_progress: Callable[[float], None] = lambda share: None

    @property
    def config(self) -> Config:
        """A config that is right for all its runs in the keys of the data and the windows."""
        return self.runs[0].config

    @property
    def window(self) -> int:
        """The window's length, in rows."""
        return int(self.config.window)

    def series(self, first: int, columns: Mapping[str, np.ndarray]) -> "Series":
        """Keeps every `stride`-th of the windows from `first`. One row stands for all the runs."""
        stride = self.config.stride or 1
        count = next(iter(columns.values())).shape[-1]
        kept = np.arange(-first % stride, count, stride)
        shape = (len(self.runs), len(kept))
        columns = {name: np.broadcast_to(x[..., kept], shape) for name, x in columns.items()}
        return Series(tuple(run.index for run in self.runs), stride, first + kept, columns)


class Samples(NamedTuple):
    """What a metric sees of a batch. Labels, predictions and losses are in the user's units.

    Attributes:
        batch: The rows, with their scaled features and their true labels and weights.
        outputs: Each run's outputs.
        clock: Each row's local time, if the rows have dates.
        outstanding: `(n + 1,)`: how many earlier labels had not arrived at each row, and after all.
        raw: The features before scaling, of the rows whose weight is not 0.
        first: The first row's number in the stream.
        comparator_rows: The rows on which regret is measured, if they are not the batch's.
        clipped: Which rows' label or weight was clipped for learning, if any may have been.
        clipped_batch: The rows after that clipping, to learn from. No score is of them.
        learnt: The rows as the learners saw them. No score is of them either.
    """

    batch: Batch
    outputs: Sequence[step.Outputs]
    clock: np.ndarray | None
    outstanding: np.ndarray
    raw: chunks.Rows
    first: int = 0
    comparator_rows: Batch | None = None
    clipped: np.ndarray | None = None
    clipped_batch: Batch | None = None
    learnt: Batch | None = None

    @property
    def has_outliers(self) -> bool:
        """Whether any row was clipped for learning."""
        return self.clipped is not None and bool(self.clipped.any())


class Series(NamedTuple):
    """Named columns of `(runs, starts)`, for the "curves", an audit's "periods" or "lengths"."""

    runs: tuple[int, ...]
    stride: int
    starts: np.ndarray
    columns: dict[str, np.ndarray]
    table: str = "curves"


class Metric(NamedTuple):
    """Three pure functions of a state, which is a pytree that a checkpoint holds.

    Attributes:
        init: `() -> state`.
        update: `(state, samples) -> (state, series)`, with the windows that are now final.
        result: `(state, effort) -> (each run's fields, series)`, with the windows that are not. It
            is called only once there is a whole window after the burn-in.
    """

    init: Callable[[], PyTree]
    update: Callable[[PyTree, Samples], tuple[PyTree, list[Series]]]
    result: Callable[[PyTree, Effort], tuple[list[Fields], list[Series]]]


def merge_series(series: Sequence[Series]) -> list[Series]:
    """Merges the series of several metrics and updates into one for each table and set of runs."""
    groups: dict[tuple[str, tuple[int, ...]], list[Series]] = {}
    for each in series:
        groups.setdefault((each.table, each.runs), []).append(each)
    merged = []
    for parts in groups.values():
        starts = np.unique(np.concatenate([part.starts for part in parts]))
        columns: dict[str, np.ndarray] = {}
        for part in parts:
            for name, values in part.columns.items():
                if name not in columns:
                    columns[name] = np.full((len(part.runs), len(starts)), np.nan)
                columns[name][:, starts.searchsorted(part.starts)] = values
        merged.append(parts[0]._replace(starts=starts, columns=columns))
    return merged
