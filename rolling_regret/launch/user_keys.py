"""The keys under `config.user`, which a config file declares and uses as it likes."""

import ast
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rolling_regret._core import errors

PREFIX = "user."


class Text(str):
    """A flag's value, whose type is that of the file's own value."""


def checked(name: str, value: Any) -> Any:
    """As a workdir can store it."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, list | tuple | range):
        return tuple(checked(name, item) for item in value)
    if isinstance(value, float) and not math.isfinite(value):
        raise errors.InputError(f"{name} must be finite, not {value}. None can stand for no limit.")
    if value is None or isinstance(value, int | float | str):
        return value
    raise errors.InputError(
        f"{name} must be a number, a flag, text, None or a list of those, not {value!r:.60}. Give "
        "it a name as its value, and look that up where it is used."
    )


def typed(overrides: Mapping[str, Any], declared: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides, with each `Text` read. It must be of a key that the file declares."""
    for name in (x for x, value in overrides.items() if isinstance(value, Text)):
        if name not in declared:
            hint = errors.suggestion(name, _own(declared)) or " Give it a value in get_config()."
            raise errors.InputError(f"The config has no key {name!r}.{hint}")
    return {
        name: checked(name, _read(name, str(x), declared[name])) if isinstance(x, Text) else x
        for name, x in overrides.items()
    }


def check_spelling(names: Collection[str], declared: Collection[str]) -> None:
    """A sweep may bring new keys, but none that is nearly a declared one that it leaves alone."""
    others = [x.removeprefix(PREFIX) for x in _own(declared) if x not in names]
    for name in (x for x in _own(names) if x not in declared):
        if hint := errors.suggestion(name.removeprefix(PREFIX), others, cutoff=0.8):
            raise errors.InputError(
                f"The config has no key {name!r}.{hint} If not, give it a value in get_config()."
            )


def _own(names: Collection[str]) -> list[str]:
    return [name for name in names if name.startswith(PREFIX)]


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
