"""Defines the config's keys, with their types, defaults and meanings, as one frozen object."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeAlias

import pydantic
from pydantic.fields import FieldInfo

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

if TYPE_CHECKING:
    import ml_collections

Settings: TypeAlias = dict[str, Any]  # Values by their keys' dotted names.

SAVE_SECONDS = 5.0
_STEP_SIZES = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)


class Nested(Protocol):
    """A dict or a ConfigDict, whose keys are dotted or lead to further such mappings."""

    def items(self) -> Iterable[tuple[str, object]]:
        """Iterates over the keys and their values."""


class Section(pydantic.BaseModel):
    """A group of keys. A field is a key, and the text below it is its help.

    A value of None leaves the choice to the program.
    """

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @classmethod
    def checked(cls, content: Mapping[str, object], prefix: str = "") -> Self:
        """Builds the section from nested values, or raises an `InputError` that names the key.

        Args:
            content: The values, with a dict for each inner section.
            prefix: What the message puts before a key's name.
        """
        try:
            return cls.model_validate(content)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
        cause = fault.get("ctx", {}).get("error")
        if isinstance(cause, errors.InputError):
            raise cause
        key = prefix + ".".join(part for part in fault["loc"] if isinstance(part, str))
        requirement = str(cause) if cause else _reword_requirement(fault["msg"])
        raise errors.InputError(f"{key} must be {requirement}, not {fault['input']!r}.")


def _reword_requirement(message: str) -> str:
    """Shortens pydantic's message to what completes "KEY must be ..."."""
    requirement, _, _ = message.removeprefix("Input should be ").partition(",")
    requirement = requirement.replace("greater than or equal to", "at least")
    return requirement.replace("greater than", "above")


class DataConfig(Section):
    """The `data` keys: where the stream comes from, and how its columns are read."""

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
    """Learn an outlying label or weight as the nearest one so far. Unset: for files, not logs."""
    num_features: Size | None = None
    """A sparse format's largest index, or a generator's width. Unset: from a first pass."""
    classes: List[Word] = ()
    """All the classes. Unset: from a first pass."""
    period: Size = 5000
    """Samples between a generator's changes."""
    cache: bool = True
    """Parse a large text file once, into a temporary file, and not for each pass."""


class ModelConfig(Section):
    """The `model` keys: what is learnt, and under which loss."""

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
    """The networks' output is multiplied by this. Unset: about the size of a file's labels so far,
    or 1 for a generator."""


class DomainConfig(Section):
    """The `domain` keys: the set that constrains the weights."""

    kind: Word = "none"
    """The set that holds every learner and the comparator."""
    radius: Positive = 1.0
    """Its radius, or a simplex's sum."""


class OptimizerConfig(Section):
    """The `optimizer` keys: the learners' settings, other than the step size."""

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
    """The largest norm of a gradient, for ader, sword and saol. Unset: the largest so far."""
    horizon: Size | None = None
    """The samples that those three are tuned for. Unset: window."""
    smoothness: Positive | None = None
    """The Lipschitz constant of the gradients, for sword. Unset: the largest curvature so far."""


class RegretConfig(Section):
    """The `regret` keys: how tightly regret is certified, and at what cost."""

    enabled: bool = True
    """False gives window loss alone, and does not explain the worst window."""
    rtol: Share = 0.01
    """Relative width of the worst window's interval."""
    radius: Positive = 100.0
    """The comparator's ball, where nothing else bounds it."""
    max_solves: Count | None = None
    """Solves per segment of max(window, 4096) windows. Unset: 4096, and four more per window with
    every_window."""
    every_window: bool = False
    """Bring all windows to rtol, not only the worst."""
    every_length: bool = False
    """Also find and draw the worst regret of every window length. It keeps the whole stream, which
    must end within 200,000 samples, and 20 million features, labels and losses."""
    curve: bool = True
    """Spend some solves along the stream, for the report's curve."""


class Config(Section):
    """A whole config: the sections, and the keys of the sweep and its report."""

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
    def of(cls, given: Nested) -> Self:
        """Builds a config from the defaults and the given values."""
        user = []
        top_level: dict[str, object] = {}
        sections: dict[str, dict[str, object]] = {}
        for key, value in dict(_flatten(given)).items():
            if key.startswith(values.USER):
                user.append((key, values.validate_user_value(key, value)))
                continue
            if field_of(key).default is None and _is_word_for_none(key, value):
                value = None
            section, _, name = key.rpartition(".")
            if section:
                sections.setdefault(section, {})[name] = value
            else:
                top_level[name] = value
        return cls.checked({"user": user, **top_level, **sections})

    def settings(self) -> Settings:
        """Returns every key's value by its dotted name."""
        return dict(_flatten(self)) | dict(self.user)

    def replace(self, changes: Settings) -> Self:
        """Returns a copy with these keys changed."""
        return self.of(self.settings() | changes)

    @property
    def data_seed(self) -> int:
        """The seed of a generator, or of a file's shuffling."""
        if self.data.seed is None:
            return self.seed
        return self.data.seed


def _list_fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yields each key's dotted name and its field."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _list_fields(type(field.default), f"{name}.")
        elif field.description:
            yield prefix + name, field


KEYS = dict(_list_fields(Config))


def field_of(key: str) -> FieldInfo:
    """Looks up a key's `default`, `description` and `annotation`, or suggests another key."""
    if key in KEYS:
        return KEYS[key]
    same_ending = [name for name in KEYS if name.endswith(f".{key}")]
    hint = errors.suggestion(same_ending[0] if same_ending else key, KEYS)
    raise errors.InputError(f"There is no config key {key!r}.{hint} --help lists them all.")


def is_list(key: str) -> bool:
    """Tells whether a key takes a list."""
    return key in KEYS and isinstance(KEYS[key].default, tuple)


def parse_settings(given: Nested) -> Settings:
    """Checks and converts the given values, and adds no defaults."""
    settings = Config.of(given).settings()
    return {key: settings[key] for key, _ in _flatten(given)}


def _flatten(given: Nested | Section, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yields each value under its dotted name, but for a `Config`'s user's keys."""
    if isinstance(given, Section):
        items: Iterable[tuple[str, object]] = [
            (name, value) for name, value in given if name != "user"
        ]
    else:
        items = given.items()
    for name, value in items:
        if isinstance(value, Section) or (hasattr(value, "items") and not values.is_frame(value)):
            yield from _flatten(value, f"{prefix}{name}.")  # type: ignore[arg-type]
        else:
            yield f"{prefix}{name}", value


def _is_word_for_none(key: str, value: object) -> bool:
    """Tells whether a flag's text unsets a key."""
    if not isinstance(value, str):
        return False
    if value == "none":  # For a key that takes text, such as the scale, this is a value.
        return KEYS[key].annotation not in (Word | None, Path | None)
    return value in ("None", "")


def default_config() -> "ml_collections.ConfigDict":
    """Returns the command's defaults as a locked `ConfigDict`, for a config file to change.

    Only `config.user` takes new keys.

    >>> config = rr.default_config()
    >>> config.model.loss = "logistic"
    >>> config.window
    1000
    """
    return as_config_dict(Config())


def as_config_dict(config: Config, reads: set[str] | None = None) -> "ml_collections.ConfigDict":
    """Converts a config to a nested, locked `ConfigDict`.

    Args:
        config: The values.
        reads: If given, it gains the dotted name of each key that is later read from the result.
    """
    import ml_collections

    is_built = False

    def make_section(prefix: str) -> ml_collections.ConfigDict:
        # Not type-safe, since `Config.of` checks the values, and takes 1e6 for a count.
        if reads is None:
            return ml_collections.ConfigDict(type_safe=False)

        class RecordingConfigDict(ml_collections.ConfigDict):
            def __getitem__(self, key: str) -> object:
                if is_built and reads is not None:
                    reads.add(prefix + key)
                return super().__getitem__(key)

        return RecordingConfigDict(type_safe=False)

    root = make_section("")
    user = make_section(values.USER)
    root["user"] = user
    sections = {"": root, values.USER: user}
    for key, value in config.settings().items():
        *section_names, name = key.split(".")
        prefix = ""
        for section_name in section_names:
            parent = sections[prefix]
            prefix += f"{section_name}."
            if prefix not in sections:
                sections[prefix] = make_section(prefix)
                parent[section_name] = sections[prefix]
        sections[prefix][name] = value
    root.lock()
    user.unlock()
    is_built = True
    return root
