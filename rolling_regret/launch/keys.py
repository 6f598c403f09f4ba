"""The config's keys: their types, defaults, meanings and limits."""

import contextlib
import dataclasses
import math
import numbers
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from rolling_regret import frames
from rolling_regret._core import durations, errors
from rolling_regret.launch import choices, user_keys

Settings = dict[str, Any]  # A value for every key, by its dotted name.

SAVE_SECONDS = 5.0
PATH_KEYS = ("data.path", "data.labels")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_WHOLE = r"""(?<!\w)'[^']*'|(?<!\w)"[^"]*"|\([^()]*\)|\[[^\[\]]*\]"""  # No comma splits these.
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "True or False", str: "text"}


@dataclasses.dataclass(frozen=True)
class Key:
    """A key. A tuple as its default makes it a list; None means that the program chooses.

    A key that is `timed` counts samples, or takes a duration, which stays text.
    """

    name: str
    type: type
    default: Any
    meaning: str
    choices: Collection[str] = ()
    positive: bool = False
    below: float = math.inf
    timed: bool = False

    def parse(self, value: Any) -> Any:
        """The checked value, from a flag's text or a config file's object."""
        if isinstance(self.default, tuple):
            if isinstance(value, str):
                value = _items(value)
            listed = isinstance(value, list | tuple | np.ndarray | range)
            return tuple(dict.fromkeys(map(self._one, value if listed else [value])))
        unset = value is None or (isinstance(value, str) and value in ("None", ""))
        unset |= self.type is not str and isinstance(value, str) and value == "none"
        return None if unset and self.default is None else self._one(value)

    def _one(self, value: Any) -> Any:
        if self.timed and durations.is_duration(value):
            return value.strip() if durations.seconds(value) else self._one(0)
        if self.name in PATH_KEYS and (frames.is_frame(value) or isinstance(value, frames.Frame)):
            return value if isinstance(value, frames.Frame) else frames.as_path(value)
        converted: Any = None
        if self.type is bool:
            converted = _BOOLEANS.get(str(value).lower())
        elif self.type is str:
            converted = None if value is None or isinstance(value, list | tuple) else str(value)
        elif isinstance(value, str | numbers.Real) and not isinstance(value, bool):
            with contextlib.suppress(ValueError, OverflowError):
                number = float(value)  # type: ignore[arg-type]
                converted = (
                    number if self.type is float else int(number) if number % 1 == 0 else None
                )
        if converted is None:
            more = f", or with data.time a duration such as {durations.EXAMPLES}" * self.timed
            raise errors.InputError(
                f"{self.name} must be {_TYPE_NAMES[self.type]}{more}, not {value!r}."
            )
        if self.choices:
            errors.check_choice(self.name, converted, self.choices)
        if self.type in (int, float):
            errors.check_number(self.name, converted, positive=self.positive, below=self.below)
        return converted


def _items(text: str) -> list[str]:
    """The items of `a,b`, `[a, b]` or `('a', 'b')`. An item's own brackets and quotes stay."""
    wrapped = re.fullmatch(rf"[(\[]((?:{_WHOLE}|[^()\[\]])*+)[)\]]", text.strip())
    items = re.findall(rf"\s*((?:{_WHOLE}|[^,])++)", wrapped[1] if wrapped else text)
    return [re.sub(r"""^(['"])(.*)\1$""", r"\2", x.strip()) for x in items if x.strip()]


_STEP_SIZES = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)

# fmt: off
KEYS = {key.name: key for key in (
    Key("data.path", str, None, "A file, a folder, a glob, or - for standard input. Unset: "
        "data.generator."),
    Key("data.generator", str, "digits", "The stream to use without a path."),
    Key("data.seed", int, None, "The seed of a generator or of data.shuffle. Unset: seed.",
        below=2**32),
    Key("data.format", str, None, "csv, tsv, libsvm, yahoo, arff, parquet, npz or idx. Unset: "
        "detected."),
    Key("data.target", str, None, "The label's column, by name or position from 0; numeric columns "
        "a,b for several outputs; or the label to predict in a multilabel file. Unset: the last "
        "column, or none for log_wealth."),
    Key("data.weight", str, None, "The column of sample weights."),
    Key("data.time", str, (), "The column of dates or times, or two: days and hours."),
    Key("data.logged", str, (), "Columns that hold a deployed model's predictions, to be audited."),
    Key("data.ignore", str, (), "Columns to leave out."),
    Key("data.categorical", str, (), "Columns to treat as categories, whatever they look like."),
    Key("data.hashed", str, (), "Columns of identifiers, each hashed whole."),
    Key("data.text", str, (), "Columns of text, hashed word by word."),
    Key("data.hash_bits", int, choices.HASH_BITS, "The hashed table has 2 to this power features.",
        positive=True, below=choices.MOST_HASH_BITS + 1),
    Key("data.calendar", str, (), "Parts of data.time to use as categories.", choices.CALENDAR),
    Key("data.cross", str, (), "Products of columns or parts of the time, such as hour*weekday."),
    Key("data.lags", int, (), "Past labels to use as features, in samples or times: 1,24h,7d.",
        positive=True, timed=True),
    Key("data.header", bool, None, "Whether a CSV file has a header. Unset: detected."),
    Key("data.decimal", str, None, "A CSV file's decimal mark. Unset: detected.", (".", ",")),
    Key("data.encoding", str, None, "A text file's encoding, such as cp1252. Unset: detected."),
    Key("data.skip_rows", int, 0, "Lines at the top of a text file that are no data."),
    Key("data.missing", str, (), "The words or numbers for a missing value. Unset: NA, ?, null and "
        "the like."),
    Key("data.labels", str, None, "A second file that holds the labels, one for each row."),
    Key("data.limit", int, None, "Stop after so many samples; 0 for no limit. Unset: the whole "
        "file, 10,000 digits, or 50,000 samples of another generator."),
    Key("data.shuffle", bool, False, "Read a file in a random order."),
    Key("data.label_delay", int, 0, "Learn from a label only so many samples after predicting it, "
        "or after a time such as 24h.", timed=True),
    Key("data.scale", str, None, "Scaling, from the samples so far. Unset: maxabs for files; none "
        "for generators, a simplex or log_wealth.", choices.SCALES),
    Key("data.num_features", int, None, "A sparse format's largest index, or a generator's width. "
        "Unset: from a first pass.", positive=True),
    Key("data.classes", str, (), "All the classes. Unset: from a first pass."),
    Key("data.period", int, 5000, "Samples between a generator's changes.", positive=True),
    Key("data.cache", bool, True, "Keep a large text file's parsed form for later runs."),
    Key("model.name", str, None, "A config file's model, or network for the paper's, to be trained "
        "by every learner. Unset: linear, but a network for dnn_gd and dnn_adam."),
    Key("model.loss", str, None, "The loss. Unset: hinge for words or up to 50 whole numbers, else "
        "squared. With data.logged, classes get logistic."),
    Key("model.quantile", float, 0.5, "The quantile that the pinball loss predicts.", positive=True,
        below=1),
    Key("model.delta", float, 1.0, "The residual at which the huber loss turns linear.",
        positive=True),
    Key("model.l2", float, None, "The penalty on every sample. Unset: 0, or 0.01 for the digits."),
    Key("model.intercept", bool, True, "Append a constant 1 to the features."),
    Key("model.init_scale", float, 0.0, "Standard deviation of a linear model's initial weights."),
    Key("model.hidden", int, 8, "The network's hidden units.", positive=True),
    Key("model.activation", str, "scalar", "Their activation. It is relu with biases, several "
        "outputs, or any loss but squared.", choices.ACTIVATIONS),
    Key("model.bias", bool, None, "Whether the network has biases. Unset: if it has classes or "
        "several outputs."),
    Key("model.rho", float, 0.5, "The probability that it passes.", positive=True),
    Key("model.unit", float, None, "The networks' output is multiplied by this. Unset: about the "
        "size of a file's labels, or 1 for a generator.", positive=True),
    Key("domain.kind", str, "none", "The set that holds every learner and the comparator.",
        ("none", *choices.DOMAINS)),
    Key("domain.radius", float, 1.0, "Its radius, or a simplex's sum.", positive=True),
    Key("learners", str, ("ogd", "convg_adam"), "Each runs at every step size. With data.logged, "
        "there may be none."),
    Key("step_sizes", float, _STEP_SIZES, "The eta of each update rule.", positive=True),
    Key("optimizer.b1", float, 0.8, "Decay of the gradient's average.", below=1),
    Key("optimizer.b2", float, 0.81, "Decay of the squared gradient's average.", below=1),
    Key("optimizer.memory", int, None, "ConvgAdam forgets an outlier after once or twice so many "
        "steps. Unset: never.", positive=True, below=2**31),
    Key("optimizer.clip", float, None, "Limit each gradient's norm. Unset: no limit.",
        positive=True),
    Key("optimizer.xi", float, 1.0, "Sets the radius of w1, for dnn_gd and dnn_adam."),
    Key("optimizer.alpha", float, None, "Their limit on the norm of w2, which needs a domain. "
        "Unset: no limit.", positive=True),
    Key("optimizer.b11", float, None, "DnnAdam's b1 for w1. Unset: optimizer.b1.", below=1),
    Key("optimizer.b12", float, None, "DnnAdam's b1 for w2. Unset: optimizer.b1.", below=1),
    Key("optimizer.b21", float, None, "DnnAdam's b2 for w1. Unset: optimizer.b2.", below=1),
    Key("optimizer.b22", float, None, "DnnAdam's b2 for w2. Unset: optimizer.b2.", below=1),
    Key("optimizer.gamma1", float, 0.99, "Each step multiplies DnnAdam's b11 by this.",
        positive=True, below=1),
    Key("optimizer.gamma2", float, 0.99, "The same for b12.", positive=True, below=1),
    Key("batch_size", int, 1, "Samples per update, whose gradients are averaged. Losses and "
        "windows stay per sample.", positive=True, below=2**20),
    Key("window", int, 1000, "Samples per window, or a time such as 7d.", positive=True,
        timed=True),
    Key("burn_in", int, 0, "Windows that start earlier are not candidates for the worst. In "
        "samples, or a time.", timed=True),
    Key("regret.enabled", bool, True, "False gives window loss alone."),
    Key("regret.rtol", float, 0.01, "Relative width of the worst window's interval.",
        positive=True, below=1),
    Key("regret.radius", float, 100.0, "The comparator's ball, where nothing else bounds it.",
        positive=True),
    Key("regret.max_solves", int, None, "Solves per segment of max(window, 4096) windows. Unset: "
        "4096, and four more per window with every_window."),
    Key("regret.every_window", bool, False, "Bring all windows to rtol, not only the worst."),
    Key("regret.curve", bool, True, "Spend some solves along the stream, for the report's curve."),
    Key("stride", int, None, "Every so-many-th window is stored; the worst is over all. Unset: a "
        "tenth of the window.", positive=True),
    Key("seed", int, 0, "All randomness.", below=2**32),
)}
# fmt: on


def default_config() -> Any:
    """The command's defaults as a locked `ml_collections.ConfigDict`, for a config file to change.

    Only `config.user` takes new keys.

    >>> config = rr.default_config()
    >>> config.model.loss = "logistic"
    >>> config.window
    1000
    """
    return as_config(defaults())


def as_config(settings: Settings, reads: set[str] | None = None) -> Any:
    """The settings as a nested, locked `ConfigDict`. `reads` gains each key that is read."""
    import ml_collections

    seen: set[str] = set()

    def section(prefix: str) -> Any:
        class Watched(ml_collections.ConfigDict):
            def __getitem__(self, key: str) -> Any:
                seen.add(prefix + key)
                return super().__getitem__(key)

        # Not type-safe: `Key.parse` checks values, and takes 1e6 for a count.
        return (ml_collections.ConfigDict if reads is None else Watched)(type_safe=False)

    sections = {"": section(""), user_keys.PREFIX: section(user_keys.PREFIX)}
    sections[""]["user"] = sections[user_keys.PREFIX]
    for key, value in settings.items():
        prefix, (*folders, name) = "", key.split(".")
        for folder in folders:
            if (inner := f"{prefix}{folder}.") not in sections:
                sections[prefix][folder] = sections[inner] = section(inner)
            prefix = inner
        sections[prefix][name] = value
    sections[""].lock()
    sections[user_keys.PREFIX].unlock()
    seen = seen if reads is None else reads  # Building it was no reading.
    return sections[""]


def defaults() -> Settings:
    return {name: key.default for name, key in KEYS.items()}


def parsed(values: Mapping[str, Any]) -> Settings:
    """Nested or dotted keys as checked settings."""
    return {
        name: user_keys.checked(name, x)
        if name.startswith(user_keys.PREFIX)
        else lookup(name).parse(x)
        for name, x in _flattened(values)
    }


def first_set(settings: Settings, *names: str) -> Any:
    return next(settings[name] for name in names if settings[name] is not None)


def lookup(name: str) -> Key:
    if name not in KEYS:
        same_ending = [key for key in KEYS if key.endswith(f".{name}")]
        hint = errors.suggestion(same_ending[0] if same_ending else name, KEYS)
        raise errors.InputError(f"There is no config key {name!r}.{hint} --help lists them all.")
    return KEYS[name]


def _flattened(values: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if hasattr(value, "items") and not frames.is_frame(value):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
