"""Numbers, places in the stream and losses, as the report's sentences put them."""

import math
from typing import NamedTuple

from rolling_regret._core import durations
from rolling_regret.metrics import scores
from rolling_regret.workdir import records


def number(value: float) -> str:
    """About four significant digits, without an exponent where that stays short."""
    if not math.isfinite(value):
        return ""
    if value and not 1e-3 <= abs(value) < 1e9:
        return f"{value:.3e}"
    return f"{value:,.{max(3 - math.floor(math.log10(abs(value) or 1)), 0)}f}"


def stretch(start: int, window: int, span: scores.Span | None) -> str:
    """A window, to follow a verb."""
    if span is None:
        return f"in samples {start:,} to {start + window - 1:,}"
    return f"at {span.first}" if span.first == span.last else f"from {span.first} to {span.last}"


def true_span(window: int, span: scores.Span | None, data: records.DataDescription | None) -> str:
    """To follow `stretch`. The last sample counts for one usual spacing."""
    if not (span and data and data.spacing):
        return ""
    return f" ({window:,} samples, which span {durations.described(span.seconds + data.spacing)})"


def beginning(start: int, span: scores.Span | None) -> str:
    return span.first if span else f"{start:,}"


class Unit(NamedTuple):
    """What a mean loss is best told as. With `outputs`, that is the root of their squared error."""

    article: str
    name: str
    outputs: int = 0

    def value(self, loss: float, weight: float) -> float:
        mean = loss / weight if weight else math.nan
        return math.sqrt(2 * max(mean, 0) / self.outputs) if self.outputs else mean

    def text(self, loss: float, weight: float) -> str:
        return number(self.value(loss, weight)) or "nothing"

    def phrase(self, loss: float, weight: float) -> str:
        return f"{self.article} {self.name} of {self.text(loss, weight)}"


def unit_of(run: records.RunSummary, data: records.DataDescription | None) -> Unit:
    if run.mean_is == "half the squared error":
        return Unit("an", "RMSE", (data and data.outputs) or 1)
    return Unit("a", run.mean_is or "mean loss")


def joined(parts: list[str]) -> str:
    """As "a, b and c"."""
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
