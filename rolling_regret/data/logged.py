"""What each logged column predicts: by its name, or else by how the labels bear it out."""

import math
import re
from collections.abc import Sequence

import numpy as np

from rolling_regret._core import errors
from rolling_regret.data.columns import Role
from rolling_regret.data.readers import parsed_rows
from rolling_regret.data.schema import LoggedModel
from rolling_regret.data.words import Words, name_number, sort_words

_FIRST_ROWS = 20_000
_SUM_TOLERANCE = 0.02
_CLEAR_MARGIN = 10  # Nats by which one reading must beat another.
_NO_MATCH = -1
_WORD = re.compile(r"[^\W\d_]+|(?:(?<![^\W_])-)?\d+")
_NUMBERED_PREDICTION = re.compile(r"(?i)p(rob\w*?|red\w*?)?[\W_]*\d")
_YES = ("1", "true", "yes", "y", "t", "positive")
_NO = ("0", "false", "no", "n", "f", "negative")  # In the same order.
_NAMED_PROBABILITY = re.compile(r"(?i)(?:p|prob[a-z]*)[\W_]+(?!not?[\W_])([^\W\d_].*)")


class LoggedSurvey:
    """The first rows' logged `values`, block by block, and their `labels` as words."""

    def __init__(self) -> None:
        self.values: list[np.ndarray] = []
        self.labels: list[str | None] = []

    def update(self, block: parsed_rows.ParsedRows) -> None:
        """Adds the next block, unless there are enough rows."""
        if "logged" not in block.columns or len(self.labels) >= _FIRST_ROWS:
            return
        self.values.append(block.columns["logged"].copy())
        labels = block.labels
        if isinstance(labels, Words):
            self.labels += np.array([*labels.values, None], object)[labels.codes].tolist()
        else:
            numbers = labels.reshape(block.size, -1)[:, 0].tolist()
            self.labels += [None if math.isnan(x) else name_number(x) for x in numbers]


def complete_classes(
    survey: LoggedSurvey, header: parsed_rows.Header, seen: tuple[str, ...], are_words: bool
) -> tuple[str, ...]:
    """Adds the classes that a log's models predict, but that have not occurred yet."""
    if not survey.values:
        return seen
    names = header.names_of(Role.LOGGED)
    values = np.vstack(survey.values)
    # The first model's columns are those that sum to 1.
    is_whole = ~(abs(values.cumsum(axis=1) - 1) > _SUM_TOLERANCE).any(axis=0)
    size = np.flatnonzero(is_whole).max(initial=0) + 1
    if size > len(seen):
        named = {_space_words(name): name for name in _strip_shared_words(names[:size])}
        if all(_space_words(name) in named for name in seen) and len(named) == size:
            return sort_words((named | {_space_words(name): name for name in seen}).values())
    if len(seen) > 1:
        return seen
    other = _name_other_class(seen[0], names[0], are_words)
    if other:
        return sort_words([*seen, other])
    return seen


def infer_models(
    survey: LoggedSurvey, header: parsed_rows.Header, classes: Sequence[str] | None
) -> tuple[tuple[LoggedModel, ...], list[str]]:
    """Groups the logged columns into models, and returns notes that say what each predicts."""
    if not survey.values:
        return (), []
    names = header.names_of(Role.LOGGED)
    outcomes = classes or header.outputs or [header.target]
    by_name = [_match_name(name, outcomes) for name in names]
    values = np.vstack(survey.values)
    groups = _group_columns(values, names, by_name, outcomes, bool(classes))

    labels = np.array([outcomes.index(x) if x and x in outcomes else -1 for x in survey.labels])
    is_usable = (labels >= 0) & np.isfinite(values).all(axis=1)
    values = values[is_usable]
    labels = labels[is_usable]
    relation = "the predicted"
    if classes:
        relation = "the probability of"
    models = []
    notes = []
    for group in groups:
        meant = [by_name[column] for column in group]
        in_order = list(range(len(group)))
        of_first_class = False
        if classes and len(group) == 1:
            (lone,) = group
            meant = [_choose_class(names[lone], by_name[lone], values[:, lone], labels, classes)]
            of_first_class = meant == [0]
        elif set(meant) != set(in_order):
            meant = in_order
            if classes:
                meant = _match_by_fit(values[:, group], labels)
        outcome_of = dict(zip(group, meant, strict=True))
        models.append(LoggedModel(tuple(sorted(group, key=outcome_of.__getitem__)), of_first_class))
        parts = [f"{names[i]!r} is {relation} {outcomes[outcome_of[i]]!r}" for i in group]
        notes.append(f"Logged: {'; '.join(parts)}.")
    return tuple(models), notes


def _strip_shared_words(names: Sequence[str]) -> list[str]:
    """Returns the names without the whole words that all of them begin or end with."""
    split = [re.split(r"([\W_])", name) for name in names]
    for end in (0, -1):
        while min(map(len, split)) > 1 and len({pieces[end] for pieces in split}) == 1:
            for pieces in split:
                del pieces[end]
    return ["".join(pieces) for pieces in split]


def _name_other_class(seen: str, column: str, is_word: bool) -> str | None:
    """Names the second of two classes: as the first's opposite, or from a name like p_fraud."""
    opposites = dict(zip(_NO + _YES, _YES + _NO, strict=True)) | {"-1": "1"}
    if seen.casefold() in opposites:
        other = opposites[seen.casefold()]
        if seen.istitle():
            return other.title()
        return other.upper() if seen.isupper() else other
    if not is_word:
        return None
    match = _NAMED_PROBABILITY.fullmatch(column)
    if match and _space_words(match[1]) != _space_words(seen):
        return match[1]
    return f"not {seen}"


def _space_words(name: str) -> str:
    """Returns a name's words in lower case, with a space on both sides of each."""
    return f" {' '.join(_WORD.findall(name.casefold()))} "


def _match_name(column: str, outcomes: Sequence[str]) -> int:
    """Finds the outcome that a name spells out. The longest wins: p_not_spam is not about spam."""
    name = _space_words(column)
    spellings = [_space_words(outcome) for outcome in outcomes]
    matches = [index for index, spelling in enumerate(spellings) if spelling in name]
    if not matches:
        return _NO_MATCH
    longest = max(matches, key=lambda index: len(spellings[index]))
    if any(spellings[index] not in spellings[longest] for index in matches):
        return _NO_MATCH
    if re.search(rf" (not|non|no){re.escape(spellings[longest])}", name):
        if len(outcomes) == 2:
            return 1 - longest
        return _NO_MATCH
    return longest


def _group_columns(
    values: np.ndarray,
    names: Sequence[str],
    by_name: list[int],
    outcomes: Sequence[str],
    classifies: bool,
) -> list[list[int]]:
    """Returns each model's columns. Unless there are two classes, it has one for each outcome."""
    count = len(names)
    size = len(outcomes)
    if classifies and size == 2:
        return _group_binary_columns(values, names, by_name)
    if count % size:
        needs = f"one for each of the {size} targets."
        if classifies:
            needs = (
                f"a probability for each of the {size} classes ({errors.listing(outcomes)}). If "
                "the labels are quantities, set model.loss to squared."
            )
        noun = "columns" if count > 1 else "column"
        raise errors.InputError(f"data.logged names {count} {noun}, but each model needs {needs}")
    return np.arange(count).reshape(-1, size).tolist()


def _group_binary_columns(
    values: np.ndarray, names: Sequence[str], by_name: list[int]
) -> list[list[int]]:
    """Returns each model's columns: one, or two that sum to 1."""
    groups = []
    start = 0
    while start < len(names):
        pair = values[:, start : start + 2]
        is_pair = pair.shape[1] == 2 and not (abs(pair.sum(axis=1) - 1) > _SUM_TOLERANCE).any()
        if not is_pair and sorted(by_name) == [0, 1]:
            raise errors.InputError(
                f"data.logged: {names[0]!r} and {names[1]!r} name the two classes, but do not "
                "sum to 1. Divide them by their sum, or name only one."
            )
        group = [start, start + 1] if is_pair else [start]
        groups.append(group)
        start += len(group)
    return groups


def _choose_class(
    name: str, by_name: int, values: np.ndarray, labels: np.ndarray, classes: Sequence[str]
) -> int:
    """Tells which of two classes a lone column is the probability of."""
    # A digit in a name such as model_0 may be no class, but a 1 would be the usual one anyway.
    if by_name >= 0 and (not classes[by_name].isdecimal() or _NUMBERED_PREDICTION.match(name)):
        return by_name
    if classes[1].casefold() in _YES:
        return 1
    fits = _compute_fits(np.column_stack([values, 1 - values]), labels)
    as_first = np.trace(fits)
    as_second = np.trace(fits[::-1])
    if abs(as_first - as_second) < _CLEAR_MARGIN:
        raise errors.InputError(
            f"data.logged: {name!r} could be the probability of {classes[0]!r} or of "
            f"{classes[1]!r}. Put the class in the column's name, as in p_{classes[1]}."
        )
    return int(as_second > as_first)


def _match_by_fit(values: np.ndarray, labels: np.ndarray) -> list[int]:
    """Finds each column's class: in scikit-learn's sorted order, unless another fits far better."""
    from scipy import optimize  # Slow to load.

    fits = _compute_fits(values, labels)
    in_order, best = optimize.linear_sum_assignment(fits, maximize=True)
    if fits[in_order, best].sum() > np.trace(fits) + _CLEAR_MARGIN:
        return best.tolist()
    return in_order.tolist()


def _compute_fits(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Computes the log likelihood that each column gives the samples of each class."""
    return np.log(np.clip(values, 1e-7, 1)).T @ (labels[:, None] == np.arange(values.shape[1]))
