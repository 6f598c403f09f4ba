"""Gathers what the rows around a bad window show, and decides from that what made it bad."""

import functools
import math
from typing import NamedTuple

import numpy as np

from rolling_regret._core import chunks, serialise
from rolling_regret.metrics import weight_change
from rolling_regret.metrics.scores import Cause

MAX_MOVED = 5
NO_FEATURE = -2
INTERCEPT = -1

_MAX_ROWS = 6000  # Of a longer stretch, evenly spaced rows are fitted.
_MIN_ROWS = 18
_TESTS_PER_WEIGHT = 1000  # It covers the spells, the choice of the worst window, and a 5% level.
_MOVED_SCORE = 3.0  # Once some weight has changed, another is named from so many standard errors.
_MIN_STALENESS = 1.05
_NOISE_SCORE = 3.0
_CORRELATED = 0.8
_TYPICAL_QUANTILE = 0.35  # It is below the median, as half of a stream may be bad.
_CHANCE_MARGIN = 1.0  # Standard deviations. Sums of losses are skewed.


@serialise.stored(
    "loss",
    "start",
    "few",
    "drift",
    "staleness",
    "noise",
    "features",
    "changes",
    "output",
    "partner",
)
class Evidence(NamedTuple):
    """What is known of one window. A state has these for many windows, on leading axes.

    Attributes:
        loss: The learner's total, or -inf if there is no such window yet.
        start: Its first row.
        few: The total of its few largest losses, but for those just after the start or a change.
        drift: The strongest score of a change in a weight, over the level at which it counts.
        staleness: The factor by which the weights from before that change lose more after it.
        noise: By how many standard errors fixed weights lose more there than in a calm stretch.
        features: The features whose weights moved most, then `NO_FEATURE`.
        changes: How far each moved, times the feature's standard deviation.
        output: The class or the output whose weights those are.
        partner: A feature that is much like the first of them, or `NO_FEATURE`.
    """

    loss: float = -math.inf
    start: int = 0
    few: float = 0.0
    drift: float = 0.0
    staleness: float = 1.0
    noise: float = 0.0
    features: np.ndarray = np.full(MAX_MOVED, NO_FEATURE)
    changes: np.ndarray = np.zeros(MAX_MOVED)
    output: int = 0
    partner: int = NO_FEATURE


class Typical(NamedTuple):
    """A usual window's total loss, its variance by chance, and the total of its few largest."""

    loss: float
    variance: float
    few: float


class Stretch:
    """The rows around some windows, which are fitted once for all the runs.

    Args:
        features: Raw features.
        labels: The labels.
        places: Each row's number in the stream.
        num_classes: 0 for numbers.
    """

    def __init__(
        self, features: chunks.Rows, labels: np.ndarray, places: np.ndarray, num_classes: int
    ) -> None:
        kept = slice(None, None, max(math.ceil(len(places) / _MAX_ROWS), 1))
        self._places = places[kept]
        self._is_usable = len(self._places) >= _MIN_ROWS
        if self._is_usable:
            self._rows = weight_change.prepare(features[kept], labels[kept], num_classes)
            self._scan = weight_change.scan(self._rows)
        self._describe_move = functools.cache(self._describe_move_in)

    @property
    def calm_loss(self) -> float:
        """The fit's mean loss in the calmest third of the rows."""
        if not self._is_usable:
            return math.inf
        return min(part.mean() for part in np.array_split(self._scan.losses, 3))

    def examine(self, losses: np.ndarray, start: int, calm_loss: float) -> Evidence:
        """Examines the window from the row `start`, in which a learner had these losses."""
        window = len(losses)
        found = Evidence()
        openings = [0]
        if self._is_usable:
            found, change = self._find_drift(start, window)
            found = found._replace(noise=self._score_noise(start, window, calm_loss))
            openings += change
        # A learner's first rows in a new regime are bad by nature, and are no outliers.
        reach = max(window // 10, 1)
        since = start + np.arange(window) - np.array(openings)[:, None]
        is_opening = ((since >= -reach // 2) & (since < reach)).any(axis=0)
        few = sum_largest(np.where(is_opening, 0, losses))
        return found._replace(loss=float(losses.sum()), start=start, few=float(few))

    def _find_drift(self, start: int, window: int) -> tuple[Evidence, list[int]]:
        """Finds the strongest change in or just before a window, and its ends if it counts."""
        ends = np.append(self._places, self._places[-1] + 1)[self._scan.spells]
        is_near = (ends[:, 0] >= start - window // 4) & (ends[:, 0] < start + window)
        strengths = np.abs(self._scan.scores).max(axis=(1, 2), initial=0) * is_near
        level = math.sqrt(2 * math.log(_TESTS_PER_WEIGHT * self._scan.weights.size))
        if strengths.max(initial=0) < level:
            return Evidence(), []
        spell = int(strengths.argmax())
        found = self._describe_move(spell)._replace(drift=strengths[spell] / level)
        begin, end = ends[spell].tolist()
        if end > self._places[-1]:  # The weights have not changed back.
            return found, [begin]
        return found, [begin, end]

    def _describe_move_in(self, spell: int) -> Evidence:
        rows = self._rows
        reach = len(self._places) // 3
        move = weight_change.measure_move(rows, self._scan.weights, self._scan.spells[spell], reach)
        is_moved = np.abs(self._scan.scores[spell]) >= _MOVED_SCORE
        output = int((np.abs(move.change) * is_moved).max(axis=0).argmax())
        change = move.change[:, output]
        if rows.classifies and len(is_moved.T) == 2:  # Only the difference of two classes counts.
            output = 1
            change = move.change[:, 1] - move.change[:, 0]
        moved = weight_change.attribute(rows, change, is_moved[:, output])
        order = list(moved)[:MAX_MOVED]
        columns = np.append(rows.columns, INTERCEPT)
        unused = (0, MAX_MOVED - len(order))
        return Evidence(
            staleness=move.staleness,
            features=np.pad(columns[order], unused, constant_values=NO_FEATURE),
            changes=np.pad([moved[column] for column in order], unused),
            output=output,
            partner=self._find_partner(order[0]) if order else NO_FEATURE,
        )

    def _find_partner(self, column: int) -> int:
        design = self._rows.design
        correlations = np.abs(design[:, column] @ design[:, :-1]) / len(design)
        correlations[column : column + 1] = 0
        if correlations.max(initial=0) < _CORRELATED:
            return NO_FEATURE
        return int(self._rows.columns[correlations.argmax()])

    def _score_noise(self, start: int, window: int, calm_loss: float) -> float:
        inside = self._scan.losses[(self._places >= start) & (self._places < start + window)]
        if len(inside) < 2 or not inside.std():
            return 0.0
        # The calm loss has an error too, of about the same size.
        error = inside.std() * math.sqrt(2 / len(inside))
        return float((inside.mean() - min(calm_loss, self.calm_loss)) / error)


def count_few(window: int) -> int:
    """Says how many of a window's rows count as a few."""
    return max(window // 100, 1)


def sum_largest(losses: np.ndarray) -> np.ndarray:
    """Totals the few largest of each window's losses, which are on the last axis."""
    count = count_few(losses.shape[-1])
    return np.sort(losses)[..., -count:].sum(axis=-1)


def measure_window(losses: np.ndarray) -> np.ndarray:
    """Gives the fields of `Typical` for each run's losses in one window, `(runs, 3)`."""
    runs, window = losses.shape
    size = max(min(window // 10, 10), 1)  # Blocks allow for losses that come in runs.
    blocks = losses[:, : window // size * size].reshape(runs, -1, size).sum(axis=2)
    variance = np.maximum(blocks.var(axis=1) / size, losses.var(axis=1)) * window
    return np.column_stack([losses.sum(axis=1), variance, sum_largest(losses)])


def find_typical(measured: np.ndarray) -> Typical:
    """Sums up one run's rows of `measure_window`."""
    return Typical(*np.quantile(measured, _TYPICAL_QUANTILE, axis=0).tolist())


def is_beyond_chance(found: Evidence, typical: Typical, num_windows: float) -> bool:
    """Whether a window is worse than the worst of so many disjoint windows is likely to be."""
    deviations = math.sqrt(2 * math.log(20 * max(num_windows, 1))) + _CHANCE_MARGIN
    return found.loss > typical.loss + deviations * math.sqrt(typical.variance)


def decide(found: Evidence, typical: Typical, window: int, samples: int) -> Cause:
    """Names what made a window bad, or "none" if the numbers show nothing."""
    has_moved = found.drift >= 1 and found.staleness >= _MIN_STALENESS
    if not is_beyond_chance(found, typical, samples / window):
        # If the weights never stand still, every window is about as bad.
        if has_moved and found.drift >= 2:
            return "drift"
        return "none"
    if found.few - typical.few > (found.loss - typical.loss) / 2:
        return "outlier"
    if has_moved:
        return "drift"
    if found.noise >= _NOISE_SCORE:
        return "noise"
    if found.start < 2 * window:
        return "start"
    return "none"
