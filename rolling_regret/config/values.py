"""Parses the kinds of value that config keys take, from a flag's text or a config file's object.

A parser that refuses a value raises a `ValueError` whose text completes "KEY must be ...".
"""

import ast
import contextlib
import math
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Annotated, TypeVar

import numpy as np
import pydantic

from rolling_regret._core import durations, errors

if TYPE_CHECKING:
    import pyarrow as pa

USER = "user."  # A config file declares the keys under it, and uses them as it likes.
# Text in quotes or brackets, which no comma splits.
_ENCLOSED = r"""(?<!\w)'[^']*'|(?<!\w)"[^"]*"|\([^()]*\)|\[[^\[\]]*\]"""
_LIST_IN_BRACKETS = re.compile(rf"[(\[](?P<items>(?:{_ENCLOSED}|[^()\[\]])*+)[)\]]")
_LIST_ITEM = re.compile(rf"\s*((?:{_ENCLOSED}|[^,])++)")
_QUOTED = re.compile(r"""^(?P<quote>['"])(?P<text>.*)(?P=quote)$""")

Item = TypeVar("Item")


class Frame(str):
    """A data frame in the place of a path. As text it is a name for messages.

    Attributes:
        table: The frame's rows.
    """

    table: "pa.Table"


class Text(str):
    """A flag's value for a user's key, which will get the type of the config file's own value."""


def is_frame(value: object) -> bool:
    """Tells whether a value is a table of pandas, polars or Arrow."""
    return hasattr(value, "__arrow_c_stream__")


def _parse_path(value: object) -> str:
    if isinstance(value, Frame):
        return value
    if not is_frame(value):
        return _parse_text(value)
    import pyarrow as pa

    frame = Frame("a data frame")
    try:
        frame.table = pa.table(value)
    except (pa.ArrowException, ValueError, TypeError) as error:
        cause = "; ".join(map(str, error.args))
        raise errors.InputError(f"The data frame is no table of plain columns: {cause}.") from error
    return frame


def _parse_text(value: object) -> str:
    if value is None or isinstance(value, list | tuple):
        raise ValueError("text")
    return str(value)


def _parse_number(value: object) -> float:
    if not isinstance(value, bool | np.bool_):
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            number = float(value)  # type: ignore[arg-type]
            if math.isfinite(number):
                return number
    raise ValueError("a finite number")


def _parse_count(value: object) -> int:
    """Parses a whole number, which may be written as "1e6"."""
    with contextlib.suppress(ValueError):
        number = _parse_number(value)
        if number.is_integer():
            return int(number)
    raise ValueError("a whole number")


def _parse_length(value: object) -> int | str:
    """Parses a number of samples, or a duration, which stays text unless it is zero."""
    if isinstance(value, str) and durations.is_duration(value):
        if durations.seconds(value):
            return value.strip()
        return 0
    with contextlib.suppress(ValueError):
        count = _parse_count(value)
        if count >= 0:
            return count
    raise ValueError(
        f"a whole number from 0, or with data.time a duration such as {durations.EXAMPLES}"
    )


def _refuse_zero(value: int | str) -> int | str:
    if value == 0:
        raise ValueError("above 0")
    return value


def _parse_list(value: object) -> list[object]:
    if isinstance(value, str):
        return list(_split_items(value))
    if isinstance(value, list | tuple | np.ndarray | range):
        return list(value)
    return [value]


def _split_items(text: str) -> list[str]:
    """Splits `a,b`, `[a, b]` or `('a', 'b')`. Brackets and quotes inside an item stay."""
    in_brackets = _LIST_IN_BRACKETS.fullmatch(text.strip())
    if in_brackets:
        text = in_brackets["items"]
    items = [item.strip() for item in _LIST_ITEM.findall(text)]
    return [_QUOTED.sub(r"\g<text>", item) for item in items if item]


def _drop_repeats(items: tuple[Item, ...]) -> tuple[Item, ...]:
    return tuple(dict.fromkeys(items))


Path = Annotated[str, pydantic.PlainValidator(_parse_path)]
Word = Annotated[str, pydantic.BeforeValidator(_parse_text)]
Number = Annotated[float, pydantic.Field(ge=0), pydantic.BeforeValidator(_parse_number)]
Positive = Annotated[float, pydantic.Field(gt=0), pydantic.BeforeValidator(_parse_number)]
Decay = Annotated[Number, pydantic.Field(lt=1)]
Share = Annotated[Positive, pydantic.Field(lt=1)]
Count = Annotated[int, pydantic.Field(ge=0), pydantic.BeforeValidator(_parse_count)]
Size = Annotated[int, pydantic.Field(gt=0), pydantic.BeforeValidator(_parse_count)]
Seed = Annotated[Count, pydantic.Field(lt=2**32)]
Length = Annotated[int | str, pydantic.PlainValidator(_parse_length)]
PositiveLength = Annotated[Length, pydantic.AfterValidator(_refuse_zero)]
List = Annotated[
    tuple[Item, ...], pydantic.BeforeValidator(_parse_list), pydantic.AfterValidator(_drop_repeats)
]


def validate_user_value(name: str, value: object) -> object:
    """Converts the value of a user's key to a form that a workdir can store, or refuses it."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(validate_user_value(name, item) for item in value)
    if isinstance(value, float) and not math.isfinite(value):
        raise errors.InputError(f"{name} must be finite, not {value}. None can stand for no limit.")
    if value is None or isinstance(value, int | float | str):
        return value
    raise errors.InputError(
        f"{name} must be a number, a flag, text, None or a list of those, not {value!r:.60}. Give "
        "it a name as its value, and look that up where it is used."
    )


def parse_user_flags(
    overrides: Mapping[str, object], declared: Mapping[str, object]
) -> dict[str, object]:
    """Parses each `Text` among the overrides as the type of the config file's own value.

    Args:
        overrides: Values by their keys' dotted names.
        declared: The config file's settings, which must include each key that has a `Text`.
    """
    texts = {name: str(value) for name, value in overrides.items() if isinstance(value, Text)}
    undeclared = [name for name in texts if name not in declared]
    if undeclared:
        name = undeclared[0]
        hint = errors.suggestion(name, _user_keys(declared)) or " Give it a value in get_config()."
        raise errors.InputError(f"The config has no key {name!r}.{hint}")
    result = dict(overrides)
    for name, text in texts.items():
        result[name] = validate_user_value(name, _parse_like(name, text, declared[name]))
    return result


def check_user_spelling(names: Collection[str], declared: Collection[str]) -> None:
    """Refuses a sweep's new user's key that is nearly a declared one which the sweep leaves alone.

    Args:
        names: The keys that the sweep sets.
        declared: The keys that the config file declares.
    """
    untouched = [name.removeprefix(USER) for name in _user_keys(declared) if name not in names]
    new_names = [name for name in _user_keys(names) if name not in declared]
    for name in new_names:
        hint = errors.suggestion(name.removeprefix(USER), untouched, cutoff=0.8)
        if hint:
            raise errors.InputError(
                f"The config has no key {name!r}.{hint} If not, give it a value in get_config()."
            )


def _user_keys(names: Collection[str]) -> list[str]:
    return [name for name in names if name.startswith(USER)]


def _parse_like(name: str, text: str, like: object) -> object:
    """Parses a flag's text as a value of the same kind as `like`."""
    if isinstance(like, str):
        return text
    is_flag = text.lower() in ("true", "false")
    try:
        value = ast.literal_eval(text.capitalize() if is_flag else text)
    except (ValueError, SyntaxError):
        value = text
        if isinstance(like, tuple):
            value = [item.strip() for item in text.split(",")]
    if isinstance(like, tuple):
        if isinstance(value, list | tuple):
            return value
        return [value]
    if isinstance(like, int | float) and not isinstance(value, int | float | None):
        raise errors.InputError(f"{name} must be of the kind of {like!r}, not {text!r}.")
    if isinstance(like, float) and value is not None:
        return float(value)
    return value
