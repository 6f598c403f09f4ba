"""Upgrades a stored schema from format 2."""

from rolling_regret._core.codec import Json


def upgrade(schema: Json) -> Json:
    """Returns the schema in the current format."""
    return schema
