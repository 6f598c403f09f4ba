"""Dataclasses to strict JSON and back, by their type hints.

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
Float = Annotated[float, pydantic.BeforeValidator(lambda x: math.nan if x is None else x)]
Record = TypeVar("Record")

_adapter: Callable[[type], pydantic.TypeAdapter[Any]] = functools.cache(pydantic.TypeAdapter)


def to_json(record: object) -> Any:
    return json.loads(_adapter(type(record)).dump_json(record, exclude_defaults=True))


def from_json(kind: type[Record], content: Json) -> Record:
    """The inverse of `to_json`. Content of another shape raises a ValueError."""
    try:
        return _adapter(kind).validate_python(content)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
