"""Formats numbers, stretches of the stream, losses and errors for the report's sentences."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from rolling_regret._core import durations
from rolling_regret.metrics.span import Span
from rolling_regret.workdir import ranking, summaries

# Numbers between these are written without an exponent.
_MIN_PLAIN = 1e-3
_MAX_PLAIN = 1e9
_EXACT_WIDTH = 1e-6  # An interval this narrow, relative to its ends, is shown as one number.
OWN_SUFFIX = " (yours)"
_ERROR_NAMES = {"coverage": "coverage", "loss": "mean loss of prediction"}


def format_number(value: float) -> str:
    """Formats a number to about four significant digits. One that is not finite gives ""."""
    if not math.isfinite(value):
        return ""
    if value and not _MIN_PLAIN <= abs(value) < _MAX_PLAIN:
        return f"{value:.3e}"
    magnitude = math.floor(math.log10(abs(value) or 1))
    decimals = max(3 - magnitude, 0)
    return f"{value:,.{decimals}f}"


def format_interval(lower: float, upper: float) -> str:
    """Formats bounds, rounded outwards so that they still hold; or one number if they agree."""
    if not math.isfinite(lower):
        return ""
    if not math.isfinite(lower + upper):
        return f"at least {format_number(lower - 1e-3 * abs(lower))}"
    size = max(abs(lower), abs(upper))
    if upper - lower <= _EXACT_WIDTH * size:
        return format_number(upper)
    exponent = math.floor(math.log10(size)) - 3
    if size < _MAX_PLAIN:  # Such a number shows all its whole digits.
        exponent = min(exponent, 0)
    last_digit = 10**exponent
    lower = math.floor(lower / last_digit) * last_digit
    upper = math.ceil(upper / last_digit) * last_digit
    return f"{format_number(lower)} to {format_number(upper)}"


def format_spread(values: Sequence[float]) -> str:
    """Formats the values' mean, and their standard deviation if they have one."""
    mean = format_number(statistics.fmean(values))
    if len(values) < 2 or not math.isfinite(sum(values)):
        return mean
    return f"{mean} ± {format_number(statistics.stdev(values))}"


def format_regret(contender: ranking.Contender) -> str:
    """Formats the bounds on a contender's worst regret, averaged over its seeds."""
    lower = contender.mean(ranking.regret_lower)
    upper = contender.mean(ranking.regret_upper)
    return format_interval(lower, upper)


def format_diverged_seeds(contender: ranking.Contender) -> str:
    """Says how many of a contender's seeds diverged, as in "2 of 8"."""
    return f"{len(contender.diverged_runs)} of {len(contender.runs)}"


def format_window(start: int, window: int, span: Span | None) -> str:
    """Says where a window lies, in words that can follow a verb."""
    if span is None:
        return f"in samples {start:,} to {start + window - 1:,}"
    if span.first == span.last:
        return f"at {span.first}"
    return f"from {span.first} to {span.last}"


def format_duration(window: int, span: Span | None, data: summaries.DataDescription | None) -> str:
    """Says how long a window lasted, to follow `format_window`. Without times, it gives ""."""
    if not (span and data and data.spacing):
        return ""
    seconds = span.seconds + data.spacing  # The last sample lasts for one typical spacing.
    return f" ({window:,} samples, which span {durations.describe(seconds)})"


def format_start(start: int, span: Span | None) -> str:
    """Names a window's first sample by its time, or else by its number."""
    return span.first if span else f"{start:,}"


def format_error(value: float, run: summaries.RunSummary, classifies: bool) -> str:
    """Formats an error rate or a coverage as a percentage, and any other error as a number."""
    is_fraction = classifies or run.measure == "coverage"
    if is_fraction and math.isfinite(value):
        return f"{value:.1%}"
    return format_number(value)


def error_name(run: summaries.RunSummary, classifies: bool) -> str:
    """Returns the name of what a run's errors measure."""
    if run.measure:
        name = _ERROR_NAMES[run.measure]
    elif classifies:
        name = "error rate"
    else:
        name = "mean squared error"
    if run.weighted:
        return f"weighted {name}"
    return name


def baseline_names(run: summaries.RunSummary, classifies: bool) -> dict[str, str]:
    """Names, by their keys, the baselines that suit a run's loss. None aims at a quantile."""
    if not run.predicts or run.measure == "coverage":
        return {}
    names = {
        "last_label": "repeating the last label",
        "running_guess": "the running majority" if classifies else "the running mean",
    }
    if run.scores and "period_ago" in run.scores.baselines:
        names["period_ago"] = "the same time one period ago"
    return names


class LossUnit(NamedTuple):
    """The measure in which a mean loss is best told.

    Attributes:
        article: "a" or "an", to go before the name.
        outputs: If not 0, the measure is the root mean squared error of so many outputs.
    """

    article: str
    name: str
    outputs: int = 0

    def convert(self, loss: float, weight: float) -> float:
        """Converts the total loss of samples of that total weight to this measure."""
        mean = loss / weight if weight else math.nan
        if self.outputs:
            return math.sqrt(2 * max(mean, 0) / self.outputs)
        return mean

    def format(self, loss: float, weight: float) -> str:
        """Formats what `convert` gives."""
        return format_number(self.convert(loss, weight)) or "nothing"

    def describe(self, loss: float, weight: float) -> str:
        """Formats it with the measure's name, as in "an RMSE of 1.250"."""
        return f"{self.article} {self.name} of {self.format(loss, weight)}"


def loss_unit(run: summaries.RunSummary, data: summaries.DataDescription) -> LossUnit:
    """Chooses the measure in which to tell a run's mean loss."""
    if run.mean_is == "half the squared error":
        return LossUnit("an", "RMSE", data.outputs or 1)
    return LossUnit("a", run.mean_is or "mean loss")


def name_ranking(contender: ranking.Contender) -> str:
    """Names the measure that a contender is ranked by."""
    name = contender.rank_by.removeprefix("-")
    if name in ranking.RANKINGS:
        name = name.replace("worst_loss", "worst window's loss").replace("_", " ")
    if contender.skips_start:
        name += " after the start"
    if contender.ranks_without_outliers:
        return f"{name} without outliers"
    return name


def explain_choice_of_steps(contender: ranking.Contender) -> str:
    """Says in a sentence on which data the step sizes of a contender's problem were chosen."""
    if contender.tuning is None:
        return "Step sizes were chosen on the data that they are judged on."
    tune_until = contender.runs[0].tune_until
    if tune_until:
        return f"Step sizes were chosen on the first {tune_until:,} samples, which are left out."
    return "Step sizes were chosen on other seeds."


def mark_own(name: str, is_own: bool) -> str:
    """Adds to the name of the user's own learner that it is theirs."""
    return name + OWN_SUFFIX if is_own else name


def join_with_and(parts: Sequence[str]) -> str:
    """Joins one or more parts, as in "a, b and c"."""
    *others, last = parts
    if not others:
        return last
    return f"{', '.join(others)} and {last}"
