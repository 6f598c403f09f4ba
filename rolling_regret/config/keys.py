"""The config's keys, with their types, defaults and meanings, as one frozen object."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeAlias

import pydantic

from rolling_regret._core import errors
from rolling_regret.config import values
from rolling_regret.config.values import (
    Count,
    Decay,
    Length,
    List,
    Number,
    Path,
    Positive,
    PositiveLength,
    Seed,
    Share,
    Size,
    Word,
)

Settings: TypeAlias = dict[str, Any]  # Values by their keys' dotted names.

SAVE_SECONDS = 5.0
_STEP_SIZES = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)


class Section(pydantic.BaseModel):
    """A field is a key, and the text below it is its help. None leaves the choice to us."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @classmethod
    def checked(cls, content: Mapping[str, Any], prefix: str = "") -> Self:
        """From nested values; or an error that names the key."""
        try:
            return cls.model_validate(content)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
        if isinstance(cause := fault.get("ctx", {}).get("error"), errors.InputError):
            raise cause
        key = prefix + ".".join(x for x in fault["loc"] if isinstance(x, str))
        due = cause or fault["msg"].removeprefix("Input should be ").split(",")[0]
        due = re.sub(
            "greater than( or equal to)?", lambda x: "at least" if x[1] else "above", str(due)
        )
        raise errors.InputError(f"{key} must be {due}, not {fault['input']!r}.")


class DataConfig(Section):
    path: Path | None = None
    """A file, a folder, a glob, or - for standard input. Unset: data.generator."""
    generator: Word = "digits"
    """The stream to use without a path."""
    seed: Seed | None = None
    """The seed of a generator or of data.shuffle. Unset: seed."""
    format: Word | None = None
    """The file's format. Unset: detected."""
    target: Word | None = None
    """The label's column, by name or position from 0; numeric columns a,b for several outputs; or
    the label to predict in a multilabel file. Unset: the last column, or none for log_wealth."""
    weight: Word | None = None
    """The column of sample weights."""
    time: List[Word] = ()
    """The column of dates or times, or two: days and hours."""
    series: List[Word] = ()
    """The columns that say which series a row belongs to, such as a shop."""
    id: Word | None = None
    """The column by which data.labels is joined. It is no feature."""
    label_time: Word | None = None
    """The column that says when each label became known."""
    logged: List[Word] = ()
    """Columns that hold a deployed model's predictions, to be audited."""
    ignore: List[Word] = ()
    """Columns to leave out."""
    categorical: List[Word] = ()
    """Columns to treat as categories, whatever they look like."""
    hashed: List[Word] = ()
    """Columns of identifiers, each hashed whole."""
    text: List[Word] = ()
    """Columns of text, hashed word by word."""
    hash_bits: Size = pydantic.Field(default=18, le=26)
    """The hashed table has 2 to this power features."""
    calendar: List[Word] = ()
    """Parts of data.time to use as categories."""
    cross: List[Word] = ()
    """Products of columns or parts of the time, such as hour*weekday."""
    lags: List[Length] = ()
    """Past labels to use as features, in rows or times: 1,24h,7d,12M; or 0 for none. Unset: with
    no calendar or cross either, a regular series gets all three from its spacing."""
    header: bool | None = None
    """Whether a CSV file has a header. Unset: detected."""
    decimal: Word | None = None
    """A CSV file's decimal mark, '.' or ','. Unset: detected."""
    encoding: Word | None = None
    """A text file's encoding, such as cp1252. Unset: detected."""
    skip_rows: Count = 0
    """Lines at the top of a text file that are no data."""
    missing: List[Word] = ()
    """The words or numbers for a missing value. Unset: NA, ?, null and the like."""
    labels: Path | None = None
    """A second file that holds the labels: one for each row, or by data.id."""
    limit: Count | None = None
    """Stop after so many samples; 0 for no limit. Unset: the whole file, 10,000 digits, or 50,000
    samples of another generator."""
    shuffle: bool = False
    """Read a file in a random order."""
    label_delay: Length = 0
    """Learn from a label only so many samples after predicting it, or after a time such as 24h."""
    scale: Word | None = None
    """Scaling, from the samples so far. Unset: peak for files; none for generators, a simplex or
    log_wealth."""
    clip_labels: bool | None = None
    """Take a lone wild label or weight as the nearest one so far. Unset: for files, but no logs."""
    num_features: Size | None = None
    """A sparse format's largest index, or a generator's width. Unset: from a first pass."""
    classes: List[Word] = ()
    """All the classes. Unset: from a first pass."""
    period: Size = 5000
    """Samples between a generator's changes."""
    cache: bool = True
    """Parse a large text file once, into a temporary file, and not for each pass."""


class ModelConfig(Section):
    name: Word | None = None
    """A config file's model, or network for the paper's, to be trained by every learner. Unset:
    linear, but a network for dnn_gd and dnn_adam."""
    loss: Word | None = None
    """The loss. Unset: logistic for classes and squared for numbers, or a generator's own."""
    quantile: Share = 0.5
    """The quantile that the pinball loss predicts."""
    delta: Positive = 1.0
    """The residual at which the huber loss turns linear."""
    l2: Number | None = None
    """The penalty on every sample. Unset: 0, or 0.01 for the digits."""
    intercept: bool = True
    """Append a constant 1 to the features."""
    init_scale: Number = 0.0
    """Standard deviation of a linear model's initial weights."""
    hidden: Size = 8
    """The network's hidden units."""
    activation: Word = "scalar"
    """Their activation. It is relu with biases, several outputs, or any loss but squared."""
    bias: bool | None = None
    """Whether the network has biases. Unset: if it has classes or several outputs."""
    rho: Positive = 0.5
    """The probability that it passes."""
    unit: Positive | None = None
    """The networks' output is multiplied by this. Unset: about the size of a file's labels, or 1
    for a generator."""


class DomainConfig(Section):
    kind: Word = "none"
    """The set that holds every learner and the comparator."""
    radius: Positive = 1.0
    """Its radius, or a simplex's sum."""


class OptimizerConfig(Section):
    b1: Decay = 0.8
    """Decay of the gradient's average."""
    b2: Decay = 0.81
    """Decay of the squared gradient's average."""
    memory: Size | None = pydantic.Field(default=None, le=2**31 - 1)
    """ConvgAdam forgets an outlier after once or twice so many steps. Unset: never."""
    clip: Positive | None = None
    """Limit each gradient's norm. Unset: no limit."""
    xi: Number = 1.0
    """Sets the radius of w1, for dnn_gd and dnn_adam."""
    alpha: Positive | None = None
    """Their limit on the norm of w2, which needs a domain. Unset: no limit."""
    b11: Decay | None = None
    """DnnAdam's b1 for w1. Unset: optimizer.b1."""
    b12: Decay | None = None
    """DnnAdam's b1 for w2. Unset: optimizer.b1."""
    b21: Decay | None = None
    """DnnAdam's b2 for w1. Unset: optimizer.b2."""
    b22: Decay | None = None
    """DnnAdam's b2 for w2. Unset: optimizer.b2."""
    gamma1: Share = 0.99
    """Each step multiplies DnnAdam's b11 by this."""
    gamma2: Share = 0.99
    """The same for b12."""
    gradient_bound: Positive | None = None
    """The largest norm of a gradient, which ader, sword and saol need."""
    horizon: Size | None = None
    """The samples that those three are tuned for. Unset: window."""
    smoothness: Positive | None = None
    """The Lipschitz constant of the gradients, which sword needs."""


class RegretConfig(Section):
    enabled: bool = True
    """False gives window loss alone."""
    rtol: Share = 0.01
    """Relative width of the worst window's interval."""
    radius: Positive = 100.0
    """The comparator's ball, where nothing else bounds it."""
    max_solves: Count | None = None
    """Solves per segment of max(window, 4096) windows. Unset: 4096, and four more per window with
    every_window."""
    every_window: bool = False
    """Bring all windows to rtol, not only the worst."""
    curve: bool = True
    """Spend some solves along the stream, for the report's curve."""


class Config(Section):
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    domain: DomainConfig = DomainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    regret: RegretConfig = RegretConfig()
    learners: List[Word] = ("ogd", "convg_adam", "auto")
    """Each runs at every step size. With data.logged, there may be none."""
    step_sizes: List[Positive] = _STEP_SIZES
    """The eta of each update rule."""
    batch_size: Size = pydantic.Field(default=1, le=2**20 - 1)
    """Samples per update, whose gradients are averaged. Losses and windows stay per sample."""
    window: PositiveLength = 1000
    """Samples per window, or a time such as 7d. A shorter file with times gets a quarter."""
    burn_in: Length = 0
    """Windows that start earlier are not candidates for the worst. In samples, or a time."""
    stride: Size | None = None
    """Every so-many-th window is stored; the worst is over all. Unset: a tenth of the window."""
    rank_by: Word = "worst_loss"
    """What the least of wins: worst_loss, mean_loss, error, worst_regret, or a model's own metric
    (-NAME for the most)."""
    tune_until: Count = 0
    """Choose each learner's step on the samples before this, and report on the rest."""
    tune_seeds: List[Seed] = ()
    """Choose each learner's step on these of the sweep's seeds, and report on the others."""
    coverage: Share | None = None
    """Also give prediction intervals, with this coverage. Unset: none."""
    seed: Seed = 0
    """All randomness."""
    user: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, given: Any) -> Self:
        """The defaults, with the values of a ConfigDict, or of a dict of nested or dotted keys."""
        nested: dict[str, Any] = {"user": []}
        for key, value in dict(_dotted(given)).items():
            if key.startswith(values.USER):
                nested["user"].append((key, values.checked_user_value(key, value)))
                continue
            if field_of(key).default is None and _means_unset(key, value):
                value = None
            section, _, name = key.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[name] = value
        return cls.checked(nested)

    def settings(self) -> Settings:
        """Every key's value."""
        return dict(_dotted(self)) | dict(self.user)

    def replace(self, changes: Settings) -> Self:
        return self.of(self.settings() | changes)

    @property
    def data_seed(self) -> int:
        return self.seed if self.data.seed is None else self.data.seed


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _fields(type(field.default), f"{name}.")
        elif field.description:
            yield prefix + name, field


KEYS = dict(_fields(Config))


def field_of(key: str) -> Any:
    """A key's `default`, `description` and `annotation`."""
    if key not in KEYS:
        same_ending = [name for name in KEYS if name.endswith(f".{key}")]
        hint = errors.suggestion(same_ending[0] if same_ending else key, KEYS)
        raise errors.InputError(f"There is no config key {key!r}.{hint} --help lists them all.")
    return KEYS[key]


def is_list(key: str) -> bool:
    return key in KEYS and isinstance(KEYS[key].default, tuple)


def parsed(given: Any) -> Settings:
    """The checked values of only those keys that are given."""
    settings = Config.of(given).settings()
    return {key: settings[key] for key, _ in _dotted(given)}


def _dotted(given: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in given if isinstance(given, Section) else given.items():
        if isinstance(value, Section) or (hasattr(value, "items") and not values.is_frame(value)):
            yield from _dotted(value, f"{prefix}{name}.")
        elif name != "user" or not isinstance(given, Section):
            yield f"{prefix}{name}", value


def _means_unset(key: str, value: Any) -> bool:
    """As text, "none" is a value, such as a scale."""
    is_text = KEYS[key].annotation in (Word | None, Path | None)
    return isinstance(value, str) and value in ("None", "", *["none"] * (not is_text))


def default_config() -> Any:
    """The command's defaults as a locked `ml_collections.ConfigDict`, for a config file to change.

    Only `config.user` takes new keys.

    >>> config = rr.default_config()
    >>> config.model.loss = "logistic"
    >>> config.window
    1000
    """
    return as_config_dict(Config())


def as_config_dict(config: Config, reads: set[str] | None = None) -> Any:
    """The config as a nested, locked `ConfigDict`. `reads` gains each key that is read."""
    import ml_collections

    seen: set[str] = set()

    def section(prefix: str) -> Any:
        class Watched(ml_collections.ConfigDict):
            def __getitem__(self, key: str) -> Any:
                seen.add(prefix + key)
                return super().__getitem__(key)

        # Not type-safe: `Config.of` checks values, and takes 1e6 for a count.
        return (ml_collections.ConfigDict if reads is None else Watched)(type_safe=False)

    sections = {"": section(""), values.USER: section(values.USER)}
    sections[""]["user"] = sections[values.USER]
    for key, value in config.settings().items():
        prefix, (*folders, name) = "", key.split(".")
        for folder in folders:
            if (inner := f"{prefix}{folder}.") not in sections:
                sections[prefix][folder] = sections[inner] = section(inner)
            prefix = inner
        sections[prefix][name] = value
    sections[""].lock()
    sections[values.USER].unlock()
    seen = seen if reads is None else reads  # Building it was no reading.
    return sections[""]
