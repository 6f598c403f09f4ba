"""What a first pass finds of the times, and the clock, lags and calendar that they call for."""

import dataclasses
import math

import numpy as np

from rolling_regret._core import durations, errors
from rolling_regret._core.durations import DAY, HOUR, MONTH
from rolling_regret.data import encode
from rolling_regret.data.readers import blocks, times
from rolling_regret.data.schema import Clock, Schema
from rolling_regret.data.words import Words

_FIRST_ROWS, _MOST_SAMPLED = 20_000, 2**14
_MOST_DISORDERED, _MOST_REPEATED = 0.25, 0.1
_RECURRING = 4  # A gap that comes so often, as a night does, is no outage.
_PATIENCE = 1.5  # Times the longest that any label has taken.
_MOST_OFFSETS = 4
_UNITS = {"d": DAY, "h": HOUR, "min": 60, "s": 1}
_LEAST_SEASONS, _MOST_LAGGED_CLASSES = 3, 10


def _nothing() -> np.ndarray:
    return np.zeros(0)


@dataclasses.dataclass(frozen=True)
class Seen:
    """Totals over some blocks.

    Attributes:
        first: The first rows' times, and their series.
        distinct: The earliest distinct times, and `counts` their rows.
        sample: Some times from all over the stream, with the least and the greatest.
        clock: The latest time that two rows in a row have reached, and `last` the last row's.
        behind: The rows before the clock, by up to `furthest`; `disorder` names the first.
        likely: A column that would tell the rows of one time apart.
    """

    first: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 2)))
    distinct: np.ndarray = dataclasses.field(default_factory=_nothing)
    counts: np.ndarray = dataclasses.field(default_factory=_nothing)
    sample: np.ndarray = dataclasses.field(default_factory=_nothing)
    clock: float = -np.inf
    last: float = -np.inf
    descends: bool = False
    behind: int = 0
    furthest: float = 0.0
    disorder: str = ""
    likely: str | None = None
    offsets: frozenset[float] = frozenset()

    def including(self, block: blocks.ParsedRows) -> "Seen":
        if block.auxiliary is None or not block.header.time:
            return self
        own, first = block.auxiliary[:, 0], self.first
        if len(first) < _FIRST_ROWS:
            series = encode.series_of(block.words, block.header.series) + 0 * own
            first = np.vstack([first, np.column_stack([own, series])])[:_FIRST_ROWS]
        distinct, places = np.unique(np.append(self.distinct, own), return_inverse=True)
        counts = np.bincount(places, np.append(self.counts, np.ones(len(own))))
        sample = np.unique([*self.sample, *own[::64], own.min(), own.max()])
        sample = np.append(sample[:-1:2], sample[-1]) if len(sample) > _MOST_SAMPLED else sample
        before = np.append(self.last, own[:-1])
        clock = np.maximum(np.maximum.accumulate(np.minimum(own, before)), self.clock)
        late, disorder = clock - own, self.disorder
        if (own < before).any() and not disorder:
            row = int((own < before).argmax())
            now, then = (_shown(block, x[row]) for x in (own, before))
            disorder = f"{block.place(row)} has {now}, after a row of {then}"
        return Seen(
            first,
            distinct[:_FIRST_ROWS],
            counts[:_FIRST_ROWS],
            sample,
            clock[-1],
            own[-1],
            self.descends or bool((own < before).any()),
            self.behind + int((late > 0).sum()),
            max(self.furthest, (before - own).max()),
            disorder,
            self.likely or _telling_column(own, block.words),
            self.offsets | {*np.unique(block.auxiliary[:, 1 + len(block.header.logged)]).tolist()},
        )

    def ranks(self, instants: np.ndarray) -> np.ndarray:
        """Numbers from 0 to 1 that rise with the times, about evenly."""
        return np.interp(instants, self.sample, np.linspace(0, 1, len(self.sample)))


@dataclasses.dataclass(frozen=True)
class Awaited:
    """The latest rows without a label, each as its time and the labelled rows before it."""

    longest: float = 0.0
    rows: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 2)))

    def including(self, block: blocks.ParsedRows, labelled: np.ndarray, before: int) -> "Awaited":
        if block.auxiliary is None or not block.header.label_time:
            return self
        own, known = block.auxiliary[:, 0], block.auxiliary[:, -1]
        longest = np.fmax.reduce(known - own, initial=self.longest)
        new = np.column_stack([own, before + np.cumsum(labelled)])[~labelled]
        rows = np.vstack([self.rows, new])
        return Awaited(longest, rows[rows[:, 0] > np.median(own) - 4 * longest])

    def settled(self, latest: float) -> int | None:
        """The labelled rows before the first whose label may still come, if there is one."""
        waiting = self.rows[self.rows[:, 0] > latest - _PATIENCE * self.longest]
        return int(waiting[0, 1]) if len(waiting) else None


def with_clock(
    schema: Schema, seen: Seen, header: blocks.Header, rows: int | None, options: blocks.ReadOptions
) -> tuple[Schema, list[str]]:
    """The schema with all that concerns time, and notes that say so. `rows` is None for a pipe."""
    lags = tuple(filter(None, options.lags))
    skipped = any(isinstance(lag, int) for lag in lags)
    derived = dataclasses.replace(schema.derived, lags=lags, counts_skipped=skipped)
    schema = dataclasses.replace(schema, derived=derived, rows=rows)
    if not header.time:
        return schema, []
    if len(seen.distinct) < 2:
        raise errors.InputError(
            f"data.time: the first {seen.counts.sum():,.0f} rows all have the same time, so their "
            "spacing is unknown. Give a finer time, or add the hour's column, as in "
            "data.time=day,hour."
        )
    gaps, repeated = _gaps_within_series(seen)
    notes = _order_notes(seen, header, rows or len(seen.first), repeated and bool(lags))
    step = float(np.median(gaps))
    clock = Clock(
        forms=tuple(header.time_forms),
        spacing=None if times.STEPS in header.time_forms else _spacing(seen),
        step=step,
        regular=bool(np.mean(abs(gaps / step - 1) < 0.12) > 0.6),
        dated=times.STEPS not in header.time_forms,
        start=float(seen.first[:2, 0].min() - 2 * step),
        offsets=tuple(sorted(seen.offsets)) if len(seen.offsets) <= _MOST_OFFSETS else (),
        together=bool(header.series or header.logged or header.label_time),
    )
    schema = dataclasses.replace(schema, clock=clock)
    name = " and ".join(map(repr, header.time))
    if (spacing := schema.spacing) is not None:
        what, gap = ("a series", step) if schema.series else ("the samples", spacing)
        notes.append(
            f"The time is {name}. The usual spacing of {what} is {durations.described(gap)}."
        )
    else:
        notes.append(
            f"The time is {name}, in plain steps. If those are a spreadsheet's days, save them as "
            "dates."
        )
        if options.calendar or any(isinstance(x, str) for x in (*lags, options.label_delay)):
            raise errors.InputError(schema.no_dates)
    is_free = options.automatic and not (
        options.lags or options.calendar or options.cross or header.logged
    )
    is_series = (
        schema.regular and not repeated and len(schema.classes or ()) <= _MOST_LAGGED_CLASSES
    )
    if is_free and (is_series or not (schema.num_features or repeated)):
        span = np.ptp(np.quantile(seen.sample, [0.02, 0.98])) if rows else 360 * DAY
        schema = _with_past(schema, options.label_delay, span)
        calendar = f", and the time's {errors.listing(schema.calendar)}" * bool(schema.calendar)
        notes.append(
            f"As a series, it gets the labels of {errors.listing(map(str, schema.lags))} before"
            f"{calendar}. Set data.lags for others, or to 0 for none."
        )
    derived = dataclasses.replace(schema.derived, counts_skipped=bool(schema.lags))
    return dataclasses.replace(schema, derived=derived), notes


def _with_past(schema: Schema, delay: int | str, span: float) -> Schema:
    """The newest labels that have arrived; and each season's, with the one a step before it."""
    step = schema.step or 1
    soonest = durations.delay_in_rows(delay, step) + 1
    lags: list[int | str] = [soonest, soonest + 1, soonest + 2]
    calendar: list[str] = []
    for season in schema.seasons:
        length = durations.seconds(season)
        if span < _LEAST_SEASONS * length or (season == "52w" and step < DAY / 2):
            continue
        if months := durations.months(season):
            before = f"{months + round(step / MONTH)}M"
        else:
            unit, size = next(x for x in _UNITS.items() if step % x[1] == 0 or x[0] == "s")
            before = f"{(length + step) / size:.10g}{unit}"
        lags += [season, before] * (length / step > soonest + 2)
        calendar += {"1d": ["hour"], "7d": ["weekday"]}.get(season, [])
    cross = (("@hour", "@weekend"),) * (len(calendar) == 2)
    derived = dataclasses.replace(
        schema.derived, lags=tuple(lags), calendar=tuple(calendar), cross=cross, automatic=True
    )
    return dataclasses.replace(schema, derived=derived)


def _gaps_within_series(seen: Seen) -> tuple[np.ndarray, bool]:
    """The gaps between distinct times, and whether many rows repeat a time."""
    instants, series = seen.first[np.lexsort(seen.first.T)].T
    gaps = np.diff(instants)[np.diff(series) == 0]
    repeated = np.sum(gaps == 0) > _MOST_REPEATED * len(gaps)
    return gaps[gaps > 0] if gaps.any() else np.diff(seen.distinct), bool(repeated)


def _order_notes(seen: Seen, header: blocks.Header, rows: int, is_ambiguous: bool) -> list[str]:
    column = seen.likely or "shop"
    advice = f"If they belong to several series, name that column, as in data.series={column}."
    if seen.behind > _MOST_DISORDERED * rows and not header.series:
        raise errors.InputError(
            f"data.time: {seen.behind:,} of {rows:,} rows are out of order. {seen.disorder}. "
            f"{advice} Otherwise sort the rows by time, with the oldest first."
        )
    if is_ambiguous:
        raise errors.InputError(
            f"data.lags: several rows share each time, so a lag could be any of them. {advice}"
        )
    if header.series or not seen.descends:
        return ["The rows are taken in order of time."] * seen.descends
    if seen.furthest <= HOUR and times.STEPS not in header.time_forms and seen.behind < rows / 100:
        return [
            f"The clock goes back by up to an hour, as it does when daylight saving ends: "
            f"{seen.disorder}. The rows keep their order."
        ]
    return [
        f"Warning: some rows are out of order, and count as of the time before. {seen.disorder}."
    ]


def _spacing(seen: Seen) -> float:
    """The mean seconds per row, outages aside; or the exact one, if only a few rows are missing."""
    gaps, counts = np.diff(seen.distinct), seen.counts[:-1]
    ordinary = gaps <= 10 * np.sort(gaps)[-min(_RECURRING, math.ceil(len(gaps) / 2))]
    mean, usual = gaps[ordinary].sum() / counts[ordinary].sum(), np.median(gaps) / np.median(counts)
    is_exact = np.mean(gaps == np.median(gaps)) > 0.9 and abs(mean / usual - 1) < 0.05
    return float(usual if is_exact else mean)


def _telling_column(instants: np.ndarray, words: dict[str, Words]) -> str | None:
    """The one with the fewest values, among those in which the rows of one time all differ."""
    telling = (
        name
        for name, (codes, values) in words.items()
        if 1 < len(values) < len(codes) / 2 and len(np.unique(instants + 1j * codes)) == len(codes)
    )
    return min(telling, key=lambda name: len(words[name].values), default=None)


def _shown(block: blocks.ParsedRows, time: float) -> str:
    return f"{time:g}" if times.STEPS in block.header.time_forms else durations.dates(time)[0]
