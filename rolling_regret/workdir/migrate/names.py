"""Renames stored arrays."""

from rolling_regret._core.serialise import Arrays


def select(arrays: Arrays, names: dict[str, str]) -> Arrays:
    """Returns the arrays in these folders, or of these names, under the new ones."""
    return {
        new + name.removeprefix(old): values
        for old, new in names.items()
        for name, values in arrays.items()
        if _is_within(name, old)
    }


def rename(arrays: Arrays, names: dict[str, str]) -> Arrays:
    """Returns all the arrays, with those that `select` finds under their new names."""
    others = {
        name: values
        for name, values in arrays.items()
        if not any(_is_within(name, old) for old in names)
    }
    return others | select(arrays, names)


def _is_within(name: str, folder: str) -> bool:
    """A sparse array's parts follow its name after a dot."""
    return name == folder or name.startswith((f"{folder}/", f"{folder}."))
