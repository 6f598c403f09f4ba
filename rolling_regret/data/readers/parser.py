"""The one parser: Arrow batches of any table, from a file or from Python, to numbers and words."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from scipy import sparse

from rolling_regret._core import chunks
from rolling_regret.data.readers import blocks, cells, roles, times, transforms
from rolling_regret.data.words import Words

_ADVICE = (
    " Correct it or leave it empty, or name the column in data.categorical or data.ignore. A word "
    "for no value goes in data.missing, and lines above the data in data.skip_rows."
)
_WEIGHTS_NOTE = "Each row is weighted by its number in braces, or by 1 if it has none."
_IGNORED_NOTE = "Left out the rows' weights in braces."

Place: TypeAlias = Callable[[int], str]  # Names a row, or a cell, for a message.


class Entries(NamedTuple):
    """The cells that are written out, as text, each with its row and its column."""

    rows: np.ndarray
    columns: np.ndarray
    text: Any

    def where(self, chosen: np.ndarray) -> "Entries":
        return Entries(self.rows[chosen], self.columns[chosen], self.text.filter(chosen))


class Batch(NamedTuple):
    """Consecutive rows of a table, as an Arrow array for each of the `names`.

    Attributes:
        respell: Gives numbers in text their standard form.
        entries: The same cells, if the rows leave out their zeros. Numbers then stay sparse.
        weights: Those that ARFF writes in braces beside its rows.
    """

    file: str
    length: int
    names: Sequence[str]
    columns: Any
    place: Place
    declared: roles.Declarations = roles.Declarations()
    respell: Callable[[Any, Place], Any] = lambda text, place: text
    entries: Entries | None = None
    weights: np.ndarray | None = None


def parse_all(batches: Iterable[Batch], options: blocks.ReadOptions) -> Iterator[blocks.ParsedRows]:
    """The first batch settles what each column is for. Later files are matched to it by name."""
    first = None
    for batch in batches:
        if first is None:
            first = batch.names
            layout, header = roles.infer_layout(first, batch.columns, batch.declared, options)
            clock = times.Clock(header.time[0]) if header.time else None
            labels_clock = times.Clock(header.label_time[0]) if header.label_time else None
        if batch.names != first:
            order = roles.aligned(first, batch.names, batch.file)
            batch = batch._replace(columns=[batch.columns[i] for i in order])
        for dates in filter(cells.is_text, (batch.columns[i] for i in layout.dates)):
            cells.refuse_totals(cells.as_text(dates), batch.place)
        layout = layout._replace(
            empty=[x for x in layout.empty if _is_empty(x, layout, batch, options)]
        )
        note = _IGNORED_NOTE if layout.weight else _WEIGHTS_NOTE
        header.notes.extend([note] * (batch.weights is not None and note not in header.notes))
        block = parse(batch, layout, header, clock, options)
        if labels_clock:  # A row whose label has not come has no such time.
            columns = [batch.columns[i] for i in layout.label_time]
            known, _ = labels_clock.seconds(columns, batch.place, gaps=True)
            block.auxiliary = transforms.beside(block.auxiliary, known)
        header.time_forms[:] = clock.forms if clock else ()
        yield block


def parse(
    batch: Batch,
    layout: roles.Layout,
    header: blocks.Header,
    clock: times.Clock | None,
    options: blocks.ReadOptions,
) -> blocks.ParsedRows:
    """A batch whose columns are those of the layout."""
    parts = [
        layout.numbers if batch.entries is None else (),
        layout.logged,
        layout.weight,
        layout.labels,
    ]
    values = _numbers(batch, [place for part in parts for place in part], layout, options)
    numbers, auxiliary, weights, numeric = np.split(
        values, np.cumsum(list(map(len, parts[:-1]))), 1
    )
    if batch.entries is not None:
        numbers = _sparse_numbers(batch, batch.entries, layout, options)
    trim = not batch.declared.exact_words
    words = {
        layout.names[i]: cells.words(batch.columns[i], layout.missing_words, trim=trim)
        for i in layout.words
    }
    labels: np.ndarray | Words = np.full(batch.length, np.nan)
    if layout.labels:
        labels = numeric if layout.labels[1:] else numeric[:, 0]
    elif layout.word_label is not None:
        missing = options.missing_words(label=True, has_nulls=header.has_nulls)
        labels = cells.words(batch.columns[layout.word_label], missing, trim=trim)
    if clock:
        seconds, offsets = clock.seconds([batch.columns[i] for i in layout.time], batch.place)
        auxiliary = np.column_stack([seconds, auxiliary, offsets])
    return blocks.ParsedRows(
        header,
        numbers,
        labels,
        words,
        batch.place,
        weights[:, 0] if layout.weight else batch.weights,
        auxiliary if auxiliary.shape[1] else None,
    )


def _numbers(
    batch: Batch, wanted: Sequence[int], layout: roles.Layout, options: blocks.ReadOptions
) -> np.ndarray:
    """`(rows, wanted)`. Text is converted all at once, so wide tables cost what long ones do."""
    count, arrays = batch.length, [batch.columns[place] for place in wanted]
    values = np.empty((count, len(wanted)))

    def where(slots: Sequence[int]) -> Place:
        return lambda at: (
            f"{batch.place(at % count)}, column {layout.names[wanted[slots[at // count]]]!r}"
        )

    textual = [slot for slot, array in enumerate(arrays) if cells.is_text(array)]
    if textual and count:
        text = pa.concat_arrays([cells.as_text(arrays[slot]) for slot in textual])
        values[:, textual] = _converted(batch, text, where(textual), options).reshape(-1, count).T
    for slot in sorted(set(range(len(wanted))) - set(textual)):
        column = arrays[slot].cast(pa.float64(), safe=False)
        values[:, slot] = cells.finite(column.to_numpy(zero_copy_only=False), where([slot]))
    return values


def _sparse_numbers(
    batch: Batch, entries: Entries, layout: roles.Layout, options: blocks.ReadOptions
) -> chunks.Rows:
    features = np.full(len(layout.names), -1)
    features[list(layout.numbers)] = np.arange(len(layout.numbers))
    rows, columns, text = entries.where(features[entries.columns] >= 0)

    def where(at: int) -> str:
        return f"{batch.place(rows[at])}, column {layout.names[columns[at]]!r}"

    values, shape = _converted(batch, text, where, options), (batch.length, len(layout.numbers))
    return sparse.csr_array((values, (rows, features[columns])), shape)


def _converted(batch: Batch, text: Any, where: Place, options: blocks.ReadOptions) -> np.ndarray:
    missing = options.missing_words()
    text = cells.cleaned(text, missing) if options.missing else text
    return cells.numbers(batch.respell(text, where), where, missing, _ADVICE if batch.file else "")


def _is_empty(column: int, layout: roles.Layout, batch: Batch, options: blocks.ReadOptions) -> bool:
    """Of a column that has been so far. One that turns out to hold no numbers needs a new start."""
    missing = options.missing_words(label=column in layout.labels)
    kind = roles.kind(batch.columns[column], missing, batch.declared.has_nulls)
    if kind not in ("empty", "number"):
        raise blocks.LateKindError(
            f"{layout.names[column]!r} begins empty, and holds a {kind} at or after "
            f"{batch.place(0)}. Name it in data.categorical or data.ignore.",
            column,
            kind,
        )
    return kind == "empty"
