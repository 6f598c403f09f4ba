"""Upgrades a stored schema from the flat form of formats 1 and 2, which left defaults out."""

from collections.abc import Mapping

from rolling_regret._core.codec import Json

# Each record's fields, and the flat keys that they were stored under.
_TOP_KEYS = {
    key: key for key in ("width", "rows", "missing_words", "first_index", "dense", "leak", "notes")
}
_LABEL_KEYS = {
    "name": "target",
    "classes": "classes",
    "outputs": "outputs",
    "weighted": "weighted",
    "size": "label_size",
    "note": "label_note",
}
_CLOCK_KEYS = {"forms": "time_forms"} | {
    key: key for key in ("dated", "spacing", "step", "regular", "start", "offsets", "together")
}
_DERIVED_KEYS = {key: key for key in ("calendar", "cross", "lags", "automatic", "hash_bits")}
# The keys that listed columns are now their roles.
_KIND_OF_ROLE = {
    "time": "date",
    "logged": "number",
    "hashed": "word",
    "text": "word",
    "series": "word",
}


def upgrade(schema: Json) -> Json:
    """Returns the schema in the current format, with the options that keep its features the same.

    A schema that began in format 1 has no `timing` and no `unspaced`: its calendar is in UTC, its
    lags pass over rows without a label, and its text is cut only at spaces and signs.
    """
    timing = schema.get("timing", ())
    clock = None
    if schema.get("time"):
        clock = _select(schema, _CLOCK_KEYS) | {"keeps_zone": "offset" in timing}
    derived = _select(schema, _DERIVED_KEYS)
    derived["counts_skipped"] = "skipped" in timing
    derived["tokenizer"] = "words_and_bigrams" if schema.get("unspaced") else "words"
    deployed = [
        {"columns": columns, "of_first_class": index in schema.get("logged_first", ())}
        for index, columns in enumerate(schema.get("logged_models", ()))
    ]
    return _select(schema, _TOP_KEYS) | {
        "columns": _list_columns(schema),
        "label": _select(schema, _LABEL_KEYS),
        "clock": clock,
        "derived": derived,
        "deployed": deployed,
        "exact_series": bool(schema.get("series")),
    }


def _select(schema: Json, keys: Mapping[str, str]) -> Json:
    """Returns the values of those flat keys that are present, under their new names."""
    return {new: schema[old] for new, old in keys.items() if old in schema}


def _list_columns(schema: Json) -> list[Json] | None:
    """Returns the features in the file's order and then the other columns, if they have names."""
    if schema.get("names") is None and schema.get("order") is None:
        return None
    numeric = schema.get("names") or ()
    categories = schema.get("categories", {})
    id_types = schema.get("id_types", {})
    numeric_set = set(numeric)
    columns: list[Json] = []
    for name in schema.get("order") or [*numeric, *categories]:
        kind = "number" if name in numeric_set else "word"
        columns.append({"name": name, "kind": kind, "categories": categories.get(name)})
    for role, kind in _KIND_OF_ROLE.items():
        for name in schema.get(role, ()):
            id_type = id_types.get(name) if role == "hashed" else None
            columns.append({"name": name, "role": role, "kind": kind, "id_type": id_type})
    if "known" in schema.get("timing", ()):  # The column's name was not stored.
        columns.append({"name": "", "role": "label_time", "kind": "date"})
    return columns
