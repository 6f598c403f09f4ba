"""What each logged column predicts: by its name, or else by how the labels bear it out."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from rolling_regret._core import errors
from rolling_regret.data import schema as schema_lib
from rolling_regret.data import words as words_lib
from rolling_regret.data.readers import blocks
from rolling_regret.data.schema import Schema

_FIRST_ROWS = 20_000
_SUM_TOLERANCE = 0.02
_CLEARLY = 10  # Nats by which one reading must beat another.
_WORD = re.compile(r"[^\W\d_]+|(?:(?<![^\W_])-)?\d+")
_YES = ("1", "true", "yes", "y", "t", "positive")


@dataclasses.dataclass(frozen=True)
class Seen:
    """The first rows' logged values, and their labels as words."""

    values: np.ndarray | None = None
    labels: tuple[str | None, ...] = ()

    def including(self, block: blocks.ParsedRows) -> "Seen":
        header, labels = block.header, block.labels
        if block.auxiliary is None or not header.logged or len(self.labels) >= _FIRST_ROWS:
            return self
        values = block.auxiliary[:, bool(header.time) :][:, : len(header.logged)]
        if isinstance(labels, words_lib.Words):
            words = np.array([*labels.values, None], object)[labels.codes].tolist()
        else:
            numbers = labels.reshape(len(values), -1)[:, 0].tolist()
            words = [words_lib.name_number(x) if x == x else None for x in numbers]
        return Seen(
            values if self.values is None else np.vstack([self.values, values]),
            (*self.labels, *words),
        )


def with_models(schema: Schema, seen: Seen, header: blocks.Header) -> tuple[Schema, list[str]]:
    """The schema with each logged model's columns, and notes that say what they are."""
    if seen.values is None:
        return schema, []
    names, classes = header.logged, schema.classes
    wanted = classes or header.outputs or [header.target]
    named = [_named(name, wanted) for name in names]
    labels = np.array([wanted.index(x) if x and x in wanted else -1 for x in seen.labels])
    kept = (labels >= 0) & np.isfinite(seen.values).all(axis=1)
    values, labels = seen.values[kept], labels[kept]
    models: list[tuple[int, ...]] = []
    firsts, notes = [], []
    for group in _groups(seen.values, names, named, wanted, bool(classes)):
        meant = [named[column] for column in group]
        if classes and len(group) == 1:
            meant = [_one_class(names[group[0]], meant[0], values[:, group[0]], labels, classes)]
            firsts += [len(models)] * (meant == [0])
        elif set(meant) != set(range(len(group))):
            meant = _by_fit(values[:, group], labels) if classes else list(range(len(group)))
        models.append(tuple(column for _, column in sorted(zip(meant, group, strict=True))))
        what = "the probability of" if classes else "the predicted"
        pairs = zip(group, meant, strict=True)
        notes.append(
            f"Logged: {'; '.join(f'{names[i]!r} is {what} {wanted[x]!r}' for i, x in pairs)}."
        )
    deployed = tuple(schema_lib.LoggedModel(x, i in firsts) for i, x in enumerate(models))
    return dataclasses.replace(schema, deployed=deployed), notes


def _named(column: str, wanted: Sequence[str]) -> int:
    """Which one the name spells out, or -1. The longest wins: p_not_spam is not about spam."""

    def words(name: str) -> str:
        return f" {' '.join(_WORD.findall(name.casefold()))} "

    found = [place for place, name in enumerate(wanted) if words(name) in words(column)]
    found.sort(key=lambda place: -len(words(wanted[place])))
    if not found or any(words(wanted[x]) not in words(wanted[found[0]]) for x in found):
        return -1
    is_negated = re.search(rf" (not|non|no){re.escape(words(wanted[found[0]]))}", words(column))
    return (1 - found[0] if len(wanted) == 2 else -1) if is_negated else found[0]


def _groups(
    values: np.ndarray, names: list[str], named: list[int], wanted: Sequence[str], classifies: bool
) -> list[list[int]]:
    """With two classes a model has one column, or two that sum to 1. Otherwise one for each."""
    count, size = len(names), len(wanted)
    groups: list[list[int]] = []
    if classifies and size == 2:
        while (place := sum(map(len, groups))) < count:
            pair = values[:, place : place + 2]
            both = pair.shape[1] == 2 and not (abs(pair.sum(axis=1) - 1) > _SUM_TOLERANCE).any()
            if not both and sorted(named[place : place + 2]) == [0, 1] and count == 2:
                raise errors.InputError(
                    f"data.logged: {names[0]!r} and {names[1]!r} name the two classes, but do not "
                    "sum to 1. Divide them by their sum, or name only one."
                )
            groups.append([place, place + 1] if both else [place])
        return groups
    if count % size:
        what = f"a probability for each of the {size} classes ({errors.listing(wanted)})"
        advice = " If the labels are quantities, set model.loss to squared." * classifies
        raise errors.InputError(
            f"data.logged names {count} column{'s' * (count > 1)}, but each model needs "
            f"{what if classifies else f'one for each of the {size} targets'}.{advice}"
        )
    return np.arange(count).reshape(-1, size).tolist()


def _one_class(
    name: str, named: int, values: np.ndarray, labels: np.ndarray, classes: Sequence[str]
) -> int:
    """Which of two classes a lone column is the probability of."""
    # A digit in a name such as model_0 may be no class, but a 1 would be the usual one anyway.
    if named >= 0 and (
        not classes[named].isdecimal() or re.match(r"(?i)p(rob\w*?|red\w*?)?[\W_]*\d", name)
    ):
        return named
    if classes[1].casefold() in _YES:
        return 1
    fits = _fits(np.column_stack([values, 1 - values]), labels)
    first, second = np.trace(fits), np.trace(fits[::-1])
    if abs(first - second) < _CLEARLY:
        raise errors.InputError(
            f"data.logged: {name!r} could be the probability of {classes[0]!r} or of "
            f"{classes[1]!r}. Put the class in the column's name, as in p_{classes[1]}."
        )
    return int(second > first)


def _by_fit(values: np.ndarray, labels: np.ndarray) -> list[int]:
    """Each column's class: in scikit-learn's sorted order, unless another fits far better."""
    from scipy import optimize  # Slow to load.

    fits = _fits(values, labels)
    columns, best = optimize.linear_sum_assignment(fits, maximize=True)
    return (best if fits[columns, best].sum() > np.trace(fits) + _CLEARLY else columns).tolist()


def _fits(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The log likelihood that each column gives the samples of each class."""
    return np.log(np.clip(values, 1e-7, 1)).T @ (labels[:, None] == np.arange(values.shape[1]))
