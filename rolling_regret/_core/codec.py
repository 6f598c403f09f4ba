"""Converts dataclasses to strict JSON and back, by their type hints.

A field that has its default is left out, and keys that no field has are ignored, so a record can
gain fields. JSON has no NaN or infinity: they are written as null, which a `Float` reads as NaN.
"""

import functools
import json
import math
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, TypeVar

import pydantic

Json: TypeAlias = dict[str, Any]
Record = TypeVar("Record")


def _null_to_nan(value: object) -> object:
    if value is None:
        return math.nan
    return value


Float = Annotated[float, pydantic.BeforeValidator(_null_to_nan)]

_get_adapter: Callable[[type], pydantic.TypeAdapter] = functools.cache(pydantic.TypeAdapter)


def to_json(record: object) -> Json:
    """Converts a record to the dicts, lists and scalars that `json.dumps` takes."""
    text = _get_adapter(type(record)).dump_json(record, exclude_defaults=True)
    return json.loads(text)


def from_json(kind: type[Record], content: Json) -> Record:
    """Restores a record of the given class from what `to_json` gave.

    Raises:
        ValueError: If the content has another shape. The message names the first wrong field.
    """
    try:
        return _get_adapter(kind).validate_python(content)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        raise ValueError(f"{field}: {fault['msg']}") from None
