"""Compares learners across a sweep's streams and seeds: means, ranks and paired differences."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rolling_regret.workdir import ranking

CONFIDENCE = 0.95
_STREAM_KEYS = ("data.generator", "data.path")


class Estimate(NamedTuple):
    """A mean over seeds, and half the width of Student's interval. That is NaN for one seed."""

    mean: float
    half_width: float


class Cell(NamedTuple):
    """One learner on one stream, at its chosen step.

    Attributes:
        by_seed: Its measure on each seed. It is empty if it has no result, or a seed diverged.
        rank: From 1, by the mean. Ties share their ranks, and those with no result come last.
    """

    contender: ranking.Contender
    by_seed: dict[ranking.Seeds, float]
    estimate: Estimate
    rank: float


class Row(NamedTuple):
    """One learner's cells by stream, and its mean rank on the streams that it was run on."""

    learner: str
    is_own: bool
    cells: dict[str, Cell]
    mean_rank: float


class Standings(NamedTuple):
    """Learners by streams, in order of mean rank."""

    streams: list[str]
    rows: list[Row]

    @property
    def reference(self) -> Row:
        """The learner that the others are paired with: the user's best, or else the best."""
        return next((row for row in self.rows if row.is_own), self.rows[0])

    @property
    def cells(self) -> list[Cell]:
        """Every cell."""
        return [cell for row in self.rows for cell in row.cells.values()]


class Difference(NamedTuple):
    """A learner's measure less the reference's on one stream, paired by seed.

    Attributes:
        p_value: Of a two-sided paired t-test. It is NaN if the seeds' differences do not vary.
        adjusted: That after Holm's correction for all the differences that were tested together.
    """

    learner: str
    stream: str
    estimate: Estimate
    p_value: float
    adjusted: float = math.nan


def tabulate(
    comparisons: Sequence[ranking.Comparison],
    measure_of: Callable[[ranking.Contender], ranking.Measure] = lambda each: each.ranked,
) -> Standings:
    """Tabulates each learner's chosen step, by default in the measure that it is ranked by."""
    streams = _name_streams(comparisons)
    by_learner: dict[str, dict[str, Cell]] = {}
    for stream, comparison in zip(streams, comparisons, strict=True):
        chosen = comparison.first_of_each
        values = [_read_seeds(contender, measure_of(contender)) for contender in chosen]
        estimates = [estimate(list(by_seed.values())) for by_seed in values]
        ranks = _rank([each.mean for each in estimates])
        for cell in map(Cell, chosen, values, estimates, ranks):
            by_learner.setdefault(cell.contender.family, {})[stream] = cell
    rows = [
        Row(
            learner,
            is_own=any(cell.contender.is_own for cell in cells.values()),
            cells=cells,
            mean_rank=statistics.fmean(cell.rank for cell in cells.values()),
        )
        for learner, cells in by_learner.items()
    ]
    return Standings(streams, sorted(rows, key=lambda row: row.mean_rank))


def estimate(values: Sequence[float]) -> Estimate:
    """Gives the values' mean and its interval, with NaN for what too few values cannot give."""
    if len(values) < 2:
        return Estimate(values[0] if values else math.nan, math.nan)
    from scipy import stats  # It is slow to load, and most reports have one seed.

    quantile = stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1)
    half_width = quantile * statistics.stdev(values) / math.sqrt(len(values))
    return Estimate(statistics.fmean(values), float(half_width))


def pair_with_reference(standings: Standings) -> list[Difference]:
    """Compares every other learner with the reference, on each stream where they share seeds."""
    reference = standings.reference
    differences = []
    for row in standings.rows:
        for stream, cell in row.cells.items():
            if row is reference or stream not in reference.cells:
                continue
            theirs = reference.cells[stream].by_seed
            gaps = [value - theirs[seed] for seed, value in cell.by_seed.items() if seed in theirs]
            if len(gaps) > 1:
                differences.append(Difference(row.learner, stream, estimate(gaps), _test(gaps)))
    adjusted = _adjust_by_holm(np.array([each.p_value for each in differences]))
    return [each._replace(adjusted=p) for each, p in zip(differences, adjusted, strict=True)]


def _test(differences: list[float]) -> float:
    from scipy import stats

    if np.ptp(differences) <= 1e-12 * np.abs(differences).max():  # The seeds made no difference.
        return math.nan
    return float(stats.ttest_1samp(differences, 0).pvalue)


def _adjust_by_holm(p_values: np.ndarray) -> list[float]:
    """Multiplies the k-th smallest of m by m - k + 1, and keeps their order. NaN is no test."""
    count = np.count_nonzero(~np.isnan(p_values))
    order = np.argsort(p_values)[:count]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(count, 0, -1)).clip(max=1)
    return adjusted.tolist()


def _read_seeds(
    contender: ranking.Contender, measure: ranking.Measure
) -> dict[ranking.Seeds, float]:
    values = contender.values(measure)
    if contender.status != "ok" or not np.isfinite(values).all():
        return {}
    return dict(zip(map(ranking.seeds_of, contender.runs), values, strict=True))


def _rank(means: Sequence[float]) -> list[float]:
    values = np.nan_to_num(means, nan=np.inf)
    below = np.sum(values[None] < values[:, None], axis=1)
    tied = np.sum(values[None] == values[:, None], axis=1)
    return (below + (tied + 1) / 2).tolist()


def _name_streams(comparisons: Sequence[ranking.Comparison]) -> list[str]:
    """Names each problem by its data if that tells them apart, and else by all its settings."""
    by_data = [comparison.label_by(_STREAM_KEYS) for comparison in comparisons]
    for names in (by_data, [comparison.label for comparison in comparisons]):
        if len(set(names)) == len(names):
            return [name or "the stream" for name in names]
    return [f"{number}: {comparison.label}" for number, comparison in enumerate(comparisons, 1)]
