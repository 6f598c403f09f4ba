"""Seeded tables and logs, with the awkward things that real ones have."""

from typing import NamedTuple

import numpy as np
import pandas as pd

START = pd.Timestamp("2024-01-01")
COMPLETE_TAIL = 60  # The last rows all have labels, since `Live` cannot be told of one without.
LOG_DAYS = 150
FAULT_DAYS = 50


class Table(NamedTuple):
    """A frame in order of time, whose label is `y`, and the `command` fixture's keys for it."""

    frame: pd.DataFrame
    keys: dict[str, object]

    @property
    def samples(self):
        """The rows that have a label. They keep their index in the frame."""
        return self.frame.dropna(subset="y")

    @property
    def has_default_lags(self):
        """Whether the command chooses its lags."""
        return "data__time" in self.keys and "data__lags" not in self.keys

    def find_known(self):
        """Flags, at `[i, j]`, whether sample j's label has arrived when sample i is predicted."""
        delay = self.keys.get("data__label_delay", 0)
        numbers = np.arange(len(self.samples))
        known = numbers[:, None] - numbers > (delay if isinstance(delay, int) else 0)
        if "t" in self.frame:
            times = self.samples.t.to_numpy()
            ages = times[:, None] - times
            if isinstance(delay, str):
                known &= ages >= pd.Timedelta(delay)
            if "shop" in self.frame:
                known &= ages > pd.Timedelta(0)
        return known

    def find_last_labels(self):
        """Gives the newest label of each sample's series that has arrived, or NaN."""
        known = self.find_known()
        if "shop" in self.frame:
            shops = self.samples.shop.to_numpy(str)
            known &= shops[:, None] == shops
        newest = np.where(known, np.arange(len(known)), -1).max(axis=1)
        return np.where(newest >= 0, self.samples.y.to_numpy()[newest], np.nan)


def make_table(kind, seed):
    """Makes a table of one of `KINDS`. Those of one kind have one width, and share compilations."""
    make, keys = KINDS[kind]
    rng = np.random.default_rng(seed)
    frame = make(rng)
    # In float32, as the command reads them, so that labels can be compared exactly.
    labels = frame.pop("y").astype(np.float32).astype(float)
    is_missing = rng.random(len(frame)) < 0.03
    is_missing[:15] = is_missing[-COMPLETE_TAIL:] = False
    return Table(frame.assign(y=labels.mask(is_missing)), {"data__target": "y"} | keys)


def cut_into_nights(rng, count, least, nights=4):
    """Draws a file's length on each night. The first is short, and the last is the whole."""
    first = rng.integers(least, 2 * least)
    later = rng.choice(np.arange(first + 1, count), nights - 2, replace=False)
    return [first, *sorted(later), count]


def _draw_rows(rng, count):
    """Draws features with gaps and a late category, and labels with a heavy tail."""
    x = rng.normal(size=count)
    z = rng.lognormal(size=count)
    kind = rng.choice(["a", "b"], count)
    is_new = (np.arange(count) > count / 2) & (rng.random(count) < 0.3)
    y = 2 * x + 0.5 * z + (kind == "a") + 3 * is_new + rng.standard_t(2, count)
    x[rng.random(count) < 0.05] = np.nan
    return pd.DataFrame({"x": x, "z": z, "kind": np.where(is_new, "new", kind), "y": y})


def _make_orders(rng):
    """Makes rows with no time, of which an early one and a later one are very large."""
    frame = _draw_rows(rng, 300)
    frame.loc[rng.integers(5, 15), "y"] = rng.uniform(300, 600)
    frame.loc[rng.integers(150, 230), "y"] = rng.uniform(1e4, 2e4)
    return frame


def _make_events(rng):
    """Makes rows at irregular times, some of them equal, from users who are known by an id."""
    frame = _make_orders(rng)
    hours = rng.choice([0, 1, 2, 30], len(frame), p=[0.05, 0.6, 0.25, 0.1]).cumsum()
    users = rng.integers(10**6, size=20)
    return frame.assign(t=START + pd.to_timedelta(hours, "h"), user=rng.choice(users, len(frame)))


def _make_series(rng, days=300, first_day=0, level=3000.0, scale=1.0):
    """Makes a daily series far from 0, with a weekly pattern, and without some of its days."""
    frame = _draw_rows(rng, days - first_day)
    numbers = np.arange(first_day, days)
    frame["t"] = START + pd.to_timedelta(numbers, "D")
    frame["y"] = level + scale * (frame.y + 4 * (numbers % 7 > 4))
    is_kept = (rng.random(len(frame)) > 0.06) | (numbers == first_day)
    return frame[is_kept].reset_index(drop=True)


def _make_shops(rng):
    """Makes three shops' series with one outlier, and a far larger shop's, which opens late."""
    shops = {
        name: _make_series(rng, days=100, level=20 * size, scale=size)
        for name, size in (("small", 1), ("middling", 3), ("large", 8))
    }
    shops["small"].loc[rng.integers(5, 12), "y"] = rng.uniform(4000, 6000)
    shops["late"] = _make_series(rng, 100, first_day=rng.integers(70, 80), level=8000, scale=400)
    frame = pd.concat([rows.assign(shop=name) for name, rows in shops.items()])
    return frame.sort_values("t", kind="stable", ignore_index=True)


_SHOPS = {"data__time": "t", "data__series": "shop"}
_EVENTS = {"data__time": "t", "data__lags": "1,3h", "data__hashed": "user", "data__hash_bits": 4}
KINDS = {
    "orders": (_make_orders, {}),
    "late_orders": (_make_orders, {"data__label_delay": 3}),
    "events": (_make_events, _EVENTS | {"data__label_delay": "4h"}),
    "series": (_make_series, {"data__time": "t"}),
    "late_series": (_make_series, {"data__time": "t", "data__label_delay": 2}),
    "shops": (_make_shops, _SHOPS),
    "late_shops": (_make_shops, _SHOPS | {"data__label_delay": "48h"}),
}


def make_log(fault, seed, has_classes=False):
    """Makes a log whose predictions `p` are right, but for any fault in its last `FAULT_DAYS`.

    Labels are `known` after three days, so the latest are missing, and a few never come.

    Args:
        fault: None; "bias"; "new_region", where the model is wrong; "blank_input", for which it
            gives its mean; "large_errors", for numbers; or "hours", which is there from the start.
        seed: All randomness.
        has_classes: Whether the labels are 0 and 1, and not numbers with a heavy tail.
    """
    rng = np.random.default_rng(seed)
    count = 40 * LOG_DAYS
    days = np.sort(rng.uniform(0, LOG_DAYS, count))
    times = (START + pd.to_timedelta(days, "D")).floor("s")
    is_recent = days > LOG_DAYS - FAULT_DAYS
    x = rng.normal(size=count)
    region = rng.choice(["north", "south", "west"], count)
    logged = 2 * x
    truth = 2 * x
    noise = rng.logistic(size=count) if has_classes else rng.standard_t(4, count)

    if fault == "bias":
        truth += 2 * is_recent
    elif fault == "new_region":
        is_new = is_recent & (rng.random(count) < 0.1)
        region[is_new] = "east"
        truth += 5 * is_new
    elif fault == "blank_input":
        x[is_recent] = np.nan
        logged[is_recent] = 0
    elif fault == "large_errors":
        noise[is_recent] *= 5
    elif fault == "hours":
        truth += 5 * (times.hour == 6) - 5 * (times.hour == 18)
    else:
        assert fault is None

    labels = truth + noise
    if has_classes:
        logged = 1 / (1 + np.exp(-logged))
        labels = pd.array(labels > 0).astype("Int64")
    known = times + pd.Timedelta(days=3)
    columns = {"t": times, "known": known, "x": x, "region": region, "p": logged, "y": labels}
    frame = pd.DataFrame(columns)
    return blank_labels(frame, (known > times[-1]) | (rng.random(count) < 0.01))


def blank_labels(log, rows):
    """Takes away the labels of the flagged rows of a log."""
    return log.assign(y=log.y.mask(rows), known=log.known.mask(rows))


def cut_log(log, count):
    """Gives a log as it stood when it had so many rows."""
    head = log[:count]
    return blank_labels(head, head.known > head.t.max())
