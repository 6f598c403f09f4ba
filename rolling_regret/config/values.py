"""The kinds of value that keys take, from a flag's text or a config file's object."""

import ast
import contextlib
import math
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, TypeVar

import numpy as np
import pydantic

from rolling_regret._core import durations, errors

USER = "user."  # A config file declares the keys under it, and uses them as it likes.
_WHOLE = r"""(?<!\w)'[^']*'|(?<!\w)"[^"]*"|\([^()]*\)|\[[^\[\]]*\]"""  # No comma splits these.


Item = TypeVar("Item")


class Frame(str):
    """A data frame in the place of a path: as text it is a name, and `table` is Arrow's."""

    table: Any


def is_frame(value: object) -> bool:
    """Whether it is a table of pandas, polars or Arrow."""
    return hasattr(value, "__arrow_c_stream__")


def _path(value: Any) -> str:
    if not is_frame(value):
        return value if isinstance(value, Frame) else _text(value)
    import pyarrow as pa

    path = Frame("a data frame")
    try:
        path.table = pa.table(value)
    except (pa.ArrowException, ValueError, TypeError) as error:
        cause = "; ".join(map(str, error.args))
        raise errors.InputError(f"The data frame is no table of plain columns: {cause}.") from error
    return path


def _text(value: Any) -> str:
    if value is None or isinstance(value, list | tuple):
        raise ValueError("text")
    return str(value)


def _number(value: Any) -> float:
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if not isinstance(value, bool | np.bool_) and math.isfinite(number := float(value)):
            return number
    raise ValueError("a finite number")


def _count(value: Any) -> int:
    with contextlib.suppress(ValueError):
        if (number := _number(value)).is_integer():  # Also "1e6".
            return int(number)
    raise ValueError("a whole number")


def _length(value: Any) -> int | str:
    if durations.is_duration(value):
        return value.strip() if durations.seconds(value) else 0
    with contextlib.suppress(ValueError):
        if (count := _count(value)) >= 0:
            return count
    raise ValueError(
        f"a whole number from 0, or with data.time a duration such as {durations.EXAMPLES}"
    )


def _not_zero(value: int | str) -> int | str:
    if value == 0:
        raise ValueError("above 0")
    return value


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str):
        return _items(value)
    return list(value) if isinstance(value, list | tuple | np.ndarray | range) else [value]


def _items(text: str) -> list[str]:
    """The items of `a,b`, `[a, b]` or `('a', 'b')`. An item's own brackets and quotes stay."""
    wrapped = re.fullmatch(rf"[(\[]((?:{_WHOLE}|[^()\[\]])*+)[)\]]", text.strip())
    items = re.findall(rf"\s*((?:{_WHOLE}|[^,])++)", wrapped[1] if wrapped else text)
    return [re.sub(r"""^(['"])(.*)\1$""", r"\2", x.strip()) for x in items if x.strip()]


Path = Annotated[str, pydantic.PlainValidator(_path)]
Word = Annotated[str, pydantic.BeforeValidator(_text)]
Number = Annotated[float, pydantic.Field(ge=0), pydantic.BeforeValidator(_number)]
Positive = Annotated[float, pydantic.Field(gt=0), pydantic.BeforeValidator(_number)]
Decay = Annotated[Number, pydantic.Field(lt=1)]
Share = Annotated[Positive, pydantic.Field(lt=1)]
Count = Annotated[int, pydantic.Field(ge=0), pydantic.BeforeValidator(_count)]
Size = Annotated[int, pydantic.Field(gt=0), pydantic.BeforeValidator(_count)]
Seed = Annotated[Count, pydantic.Field(lt=2**32)]
Length = Annotated[int | str, pydantic.PlainValidator(_length)]  # Samples, or a duration as text.
PositiveLength = Annotated[Length, pydantic.AfterValidator(_not_zero)]
List = Annotated[
    tuple[Item, ...],
    pydantic.BeforeValidator(_listed),
    pydantic.AfterValidator(lambda items: tuple(dict.fromkeys(items))),
]


class Text(str):
    """A flag's value, whose type is that of the file's own value."""


def checked_user_value(name: str, value: Any) -> Any:
    """As a workdir can store it."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, list | tuple | range):
        return tuple(checked_user_value(name, item) for item in value)
    if isinstance(value, float) and not math.isfinite(value):
        raise errors.InputError(f"{name} must be finite, not {value}. None can stand for no limit.")
    if value is None or isinstance(value, int | float | str):
        return value
    raise errors.InputError(
        f"{name} must be a number, a flag, text, None or a list of those, not {value!r:.60}. Give "
        "it a name as its value, and look that up where it is used."
    )


def with_user_types(overrides: Mapping[str, Any], declared: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides, with each `Text` read. It must be of a key that the file declares."""
    for name in (x for x, value in overrides.items() if isinstance(value, Text)):
        if name not in declared:
            hint = errors.suggestion(name, _own(declared)) or " Give it a value in get_config()."
            raise errors.InputError(f"The config has no key {name!r}.{hint}")
    return {
        name: checked_user_value(name, _read(name, str(x), declared[name]))
        if isinstance(x, Text)
        else x
        for name, x in overrides.items()
    }


def check_user_spelling(names: Collection[str], declared: Collection[str]) -> None:
    """A sweep may bring new keys, but none that is nearly a declared one that it leaves alone."""
    others = [x.removeprefix(USER) for x in _own(declared) if x not in names]
    for name in (x for x in _own(names) if x not in declared):
        if hint := errors.suggestion(name.removeprefix(USER), others, cutoff=0.8):
            raise errors.InputError(
                f"The config has no key {name!r}.{hint} If not, give it a value in get_config()."
            )


def _own(names: Collection[str]) -> list[str]:
    return [name for name in names if name.startswith(USER)]


def _read(name: str, text: str, like: Any) -> Any:
    if isinstance(like, str):
        return text
    try:
        value = ast.literal_eval(text.capitalize() if text.lower() in ("true", "false") else text)
    except (ValueError, SyntaxError):
        value = [x.strip() for x in text.split(",")] if isinstance(like, tuple) else text
    if isinstance(like, tuple):
        return value if isinstance(value, list | tuple) else [value]
    if isinstance(like, int | float) and not isinstance(value, int | float | None):
        raise errors.InputError(f"{name} must be of the kind of {like!r}, not {text!r}.")
    return float(value) if isinstance(like, float) and value is not None else value
