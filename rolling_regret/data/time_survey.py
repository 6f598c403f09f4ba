"""What a first pass finds of a stream's times."""

import numpy as np

from rolling_regret._core import durations
from rolling_regret.data import encode, leaps
from rolling_regret.data.columns import Role
from rolling_regret.data.readers import parsed_rows, time_parser

_FIRST_ROWS = 20_000
_MAX_SAMPLE = 2**14
_SAMPLE_STRIDE = 64


class TimeSurvey:
    """Totals over the times of the blocks that `update` has been given.

    Attributes:
        first_times: The first rows' times, and `first_series` their series.
        distinct: The earliest distinct times, and `counts` how many rows have each.
        sample: Some times from all over the stream, with the minimum and the maximum.
        clock: The latest time that two rows in a row have reached, leaps in doubt aside.
        last: The last row's time.
        behind: The number of rows whose time was before the clock.
        largest_drop: The most by which a row's time was before the previous row's.
        disorder: A sentence on the first such row, or "" if there is none.
        likely_series: A column that would tell the rows of one time apart.
        offsets: The UTC offsets that the times had.
    """

    def __init__(self) -> None:
        self.first_times = np.zeros(0)
        self.first_series = np.zeros(0)
        self.distinct = np.zeros(0)
        self.counts: np.ndarray = np.zeros(0)
        self.sample = np.zeros(0)
        self.clock = -np.inf
        self.last = -np.inf
        self.behind = 0
        self.largest_drop = 0.0
        self.disorder = ""
        self.likely_series: str | None = None
        self.offsets: set[float] = set()
        self._last_likely = -np.inf
        self._leaps = 0

    @property
    def descends(self) -> bool:
        """Whether any row's time was before the previous row's."""
        return bool(self.disorder)

    def update(self, block: parsed_rows.ParsedRows) -> None:
        """Adds the next block's times, if it has any."""
        times = block.columns.get("time")
        if times is None:
            return
        if len(self.first_times) < _FIRST_ROWS:
            series = encode.identify_series(block.words, block.header.names_of(Role.SERIES))
            series = np.broadcast_to(series, block.size)
            self.first_times = np.append(self.first_times, times)[:_FIRST_ROWS]
            self.first_series = np.append(self.first_series, series)[:_FIRST_ROWS]

        distinct, indices = np.unique(np.append(self.distinct, times), return_inverse=True)
        counts = np.bincount(indices, np.append(self.counts, np.ones(block.size)))
        self.distinct = distinct[:_FIRST_ROWS]
        self.counts = counts[:_FIRST_ROWS]

        self.sample = np.unique([*self.sample, *times[::_SAMPLE_STRIDE], times.min(), times.max()])
        if len(self.sample) > _MAX_SAMPLE:
            self.sample = np.append(self.sample[:-1:2], self.sample[-1])

        self._follow_order(block, times)
        self.likely_series = self.likely_series or _guess_series_column(block)
        self.offsets.update(np.unique(block.columns["utc_offset"]).tolist())

    def rank(self, times: np.ndarray) -> np.ndarray:
        """Returns numbers from 0 to 1 that rise with the times, about evenly over the stream."""
        return np.interp(times, self.sample, np.linspace(0, 1, len(self.sample)))

    def _follow_order(self, block: parsed_rows.ParsedRows, times: np.ndarray) -> None:
        previous = np.append(self.last, times[:-1])
        likely = self._doubt_leaps(times)
        reached = np.minimum(likely, np.append(self._last_likely, likely[:-1]))
        clock = np.maximum(np.maximum.accumulate(reached), self.clock)
        drops = times < previous
        if drops.any() and not self.disorder:
            row = int(drops.argmax())
            now = _format_time(block.header, times[row])
            before = _format_time(block.header, previous[row])
            self.disorder = f"{block.place(row)} has {now}, after a row of {before}"
        self.behind += int((clock > times).sum())
        self.largest_drop = max(self.largest_drop, (previous - times).max())
        self.clock = clock[-1]
        self.last = times[-1]
        self._last_likely = likely[-1]

    def _doubt_leaps(self, times: np.ndarray) -> np.ndarray:
        """Holds back times far ahead, or a few mistyped ones would put all later rows behind."""
        gaps = np.diff(self.distinct)
        limit = leaps.choose_limit(float(np.median(gaps)) if len(gaps) else 0)
        now = max(self.clock, self._last_likely, self.first_times[:6].min())
        likely, self._leaps = leaps.doubt(
            times, now=now, previous=self.last, count=self._leaps, limit=limit, step=0
        )
        return likely


def _guess_series_column(block: parsed_rows.ParsedRows) -> str | None:
    """Returns the column with the fewest values that tells a series' rows of one time apart."""
    named = block.header.names_of(Role.SERIES)
    keys = block.columns["time"] + 1j * encode.identify_series(block.words, named)
    _, moments = np.unique(keys, return_inverse=True)
    sizes = {}
    for name, column in block.words.items():
        recurs = name not in named and 1 < len(column.values) < block.size / 2
        if recurs and len(np.unique(moments + 1j * column.codes)) == block.size:
            sizes[name] = len(column.values)
    return min(sizes, key=sizes.__getitem__, default=None)


def _format_time(header: parsed_rows.Header, time: float) -> str:
    if time_parser.STEPS in header.time_forms:
        return f"{time:g}"
    return durations.format_times(time)[0]
