"""Columns of dates and times."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolling_regret.streams.formats import cells

_ROWS = 2000
_SORTS_AS_TEXT = r"^\d{4}[-/.]\d\d($|[-/.]\d\d)"
_DAYS = ("%Y %m %d", "%m %d %Y", "%d %m %Y", "%d %b %Y", "%b %d %Y")


def order_notes(name: str, column: Any) -> list[str]:
    """A warning if the column's first dates, as text or as Arrow's types, run backwards."""
    if pa.types.is_duration(column.type) or pa.types.is_time(column.type):
        return []
    text = cells.cleaned(column[:_ROWS].cast(pa.string())).drop_null()
    if cells.matches(text, _SORTS_AS_TEXT).all():
        readings = [text]
    else:
        days = pc.replace_substring_regex(text, r"[T ,]+\d\d?:\d\d.*", "")
        days = pc.replace_substring_regex(days, "[-/., ]+", " ")
        parsed = (pc.strptime(days, form, "s", error_is_null=True) for form in _DAYS)
        readings = [each for each in parsed if not each.null_count]
    for reading in readings:
        steps = np.diff(np.unique(reading.to_numpy(False), return_inverse=True)[1])
        if (steps < 0).sum() > 1 + 9 * (steps > 0).sum():
            what = repr(name) if name else "the index"
            return [
                f"Warning: {what} runs from newest to oldest, so the rows are learnt backwards "
                "in time. Sort the file with the oldest row first."
            ]
    return []
