"""What a table's columns are for: `Column`, its `Role`, and the config key that gives each role.

To add a numeric column that travels with each row, add its key to `DataConfig`, its field to
`Batch`, and a `Role` with its line in `ROLE_TABLE`. The readers carry it from there.
"""

import dataclasses
import enum
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

IdType: TypeAlias = Literal["text", "integer"]


class Role(enum.StrEnum):
    """What a column is used for."""

    FEATURE = enum.auto()
    TARGET = enum.auto()
    WEIGHT = enum.auto()
    TIME = enum.auto()
    LOGGED = enum.auto()
    HASHED = enum.auto()
    TEXT = enum.auto()
    IGNORED = enum.auto()
    SERIES = enum.auto()
    ID = enum.auto()
    LABEL_TIME = enum.auto()
    CATEGORICAL = enum.auto()


class Kind(enum.StrEnum):
    """What a column's cells are read as."""

    NUMBER = enum.auto()
    WORD = enum.auto()
    DATE = enum.auto()


class RoleSpec(NamedTuple):
    """How a column gets a role, and what becomes of its cells.

    Attributes:
        key: The key of `DataConfig` that names the columns.
        kind: What their cells are read as. None leaves that to the data.
        field: The field of `Batch` that they fill, if any.
        is_matrix: The field has a column for each column named, even if that is only one.
        is_feature: The columns stay among the features too.
    """

    key: str
    kind: Kind | None = None
    field: str | None = None
    is_matrix: bool = False
    is_feature: bool = False


# A column that no key names is a feature. Messages list the keys in this order.
ROLE_TABLE = {
    Role.TARGET: RoleSpec("target", field="labels"),
    Role.WEIGHT: RoleSpec("weight", Kind.NUMBER, "weights"),
    Role.TIME: RoleSpec("time", Kind.DATE, "time"),
    Role.LOGGED: RoleSpec("logged", Kind.NUMBER, "logged", is_matrix=True),
    Role.HASHED: RoleSpec("hashed", Kind.WORD, is_feature=True),
    Role.TEXT: RoleSpec("text", Kind.WORD, is_feature=True),
    Role.IGNORED: RoleSpec("ignore"),
    Role.SERIES: RoleSpec("series", Kind.WORD, "series", is_feature=True),
    Role.ID: RoleSpec("id", Kind.WORD),
    Role.LABEL_TIME: RoleSpec("label_time", Kind.DATE, "label_time"),
    Role.CATEGORICAL: RoleSpec("categorical", Kind.WORD, is_feature=True),
}

# The keys that apply only to a table with named columns. `target` may also be a label's number.
COLUMN_KEYS = tuple(spec.key for role, spec in ROLE_TABLE.items() if role != Role.TARGET)

# The roles whose numbers go into `Batch` as they are, and the field that each fills.
NUMERIC_FIELDS = {
    role: spec.field for role, spec in ROLE_TABLE.items() if spec.field and spec.kind == Kind.NUMBER
}


@dataclasses.dataclass(frozen=True)
class Column:
    """One use of a named column. A column with two uses, such as a shop's name, is listed twice.

    Attributes:
        name: Its name, which no other column of the table has.
        role: What it is used for.
        kind: What its cells are read as.
        categories: For a one-hot feature, the words that have an indicator, in order.
        id_type: What a hashed column must come as, if a number could have lost its spelling.
        fill_values: For a numeric feature, the numbers that were found to stand for no value.
    """

    name: str
    role: Role = Role.FEATURE
    kind: Kind = Kind.NUMBER
    categories: tuple[str, ...] | None = None
    id_type: IdType | None = None
    fill_values: tuple[float, ...] = ()


def select_names(
    columns: Iterable[Column], role: Role, kind: Kind | None = None
) -> tuple[str, ...]:
    """Returns the names of the columns that have this role, and this kind if one is given."""
    return tuple(
        column.name for column in columns if column.role == role and kind in (None, column.kind)
    )
