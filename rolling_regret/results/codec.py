"""Dataclasses to JSON and back, driven by their type hints.

A field that has its default is left out, and keys that no field has are ignored, so a record can
gain fields and old files still open. A record whose new fields need more than a default has a
static method `upgraded(content)`, which completes the JSON of an older file. JSON has no NaN or
infinity: they are written as null, and a null is read as NaN where a float is due.
"""

import dataclasses
import functools
import math
import types
import typing
from typing import Any, TypeVar

import numpy as np

Json = dict[str, Any]
Record = TypeVar("Record")


def inline(*nulls: str) -> dict[str, tuple[str, ...]]:
    """The metadata of a field for an optional record whose keys lie among its owner's.

    Without the record, the keys `nulls` are null, and that is how its absence is told.
    """
    return {"nulls": nulls}


def to_json(value: object) -> Any:
    """Records, containers and NumPy values as the plain values of strict JSON."""
    if dataclasses.is_dataclass(value):
        content: Json = {}
        for field in dataclasses.fields(value):
            item = getattr(value, field.name)
            if "nulls" in field.metadata:
                content |= to_json(item) or dict.fromkeys(field.metadata["nulls"])
            elif field.default is dataclasses.MISSING or item != field.default:
                content[field.name] = to_json(item)
        return content
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def from_json(kind: type[Record], content: Json) -> Record:
    """The inverse of `to_json`. Content of another shape raises a TypeError or a KeyError."""
    return _read(kind, content)


def _read(hint: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        (present,) = set(arguments) - {types.NoneType}
        return None if value is None else _read(present, value)
    if dataclasses.is_dataclass(hint):
        return _read_record(hint, _expect(dict, value))
    if origin is list:
        return [_read(arguments[0], item) for item in _expect(list, value)]
    if origin is dict:
        key_type, item_type = arguments
        return {key_type(key): _read(item_type, x) for key, x in _expect(dict, value).items()}
    if hint is float:
        return math.nan if value is None else _expect(int | float, value)
    return _expect(hint, value) if hint in (bool, int, str) else value


def _read_record(kind: Any, content: Json) -> Any:
    if hasattr(kind, "upgraded"):
        content = kind.upgraded(content)
    values = {}
    for field in dataclasses.fields(kind):
        hint = _hints(kind)[field.name]
        if "nulls" in field.metadata:
            if any(content.get(name) is not None for name in field.metadata["nulls"]):
                values[field.name] = _read(hint, content)
        elif field.name in content or field.default is field.default_factory:  # Both are MISSING.
            values[field.name] = _read(hint, content[field.name])
    return kind(**values)


_hints = functools.cache(typing.get_type_hints)


def _expect(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"it has {value!r:.40} in place of a {getattr(kind, '__name__', 'number')}")
    return value
