"""The table of file formats. Each is a module whose `FORMAT` is a `base.Format`.

The modules are imported when a file is first opened, and pyarrow with them.
"""

import functools
import importlib
import re

from rolling_regret import errors
from rolling_regret.streams import inputs
from rolling_regret.streams.formats import base

# In the order in which they are asked to recognise a file. The last takes any.
_MODULES = ("npz", "parquet", "idx", "arff", "yahoo", "libsvm", "delimited")


@functools.cache
def all_formats() -> tuple[base.Format, ...]:
    return tuple(importlib.import_module(f"{__name__}.{name}").FORMAT for name in _MODULES)


def named(name: str) -> base.Format:
    """The format that a value of `data.format` chooses."""
    by_name = {each: format for format in all_formats() for each in format.names}
    errors.check_choice("data.format", name, sorted(by_name))
    return by_name[name]


def detect(file: inputs.Input) -> base.Format:
    """The format, by content: names are often wrong, or missing."""
    preview = base.Preview(file)
    if "[Content_Types].xml" in preview.members:
        raise errors.InputError(f"{file.name} is an Office document. Save it as CSV.")
    format = next(format for format in all_formats() if format.recognises(preview))
    if format.text and preview.rows and re.match(r'\s*(\{\s*"|\[\s*[{\[]|<[?!])', preview.rows[0]):
        raise errors.InputError(f"{file.name} looks like JSON or markup. Convert it to CSV.")
    return format


def data_files(files: list[inputs.Input]) -> list[inputs.Input]:
    """The files, without those that are only the companion of another."""
    companions = {
        path for format in all_formats() for file in files for path in format.companions(file.path)
    }
    return [file for file in files if file.path not in companions]
