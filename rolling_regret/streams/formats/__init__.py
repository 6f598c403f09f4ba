"""The table of file formats. Each is a module whose `FORMAT` is a `base.Format`.

The modules are imported when a file is first opened, and pyarrow with them.
"""

import functools
import importlib
import re

from rolling_regret._core import errors
from rolling_regret.streams import blocks, inputs
from rolling_regret.streams.formats import base

# In the order in which they are asked to recognise a file. The last takes any.
_MODULES = ("npz", "parquet", "idx", "arff", "yahoo", "libsvm", "delimited")
_CONVERT = "Convert it to CSV or Parquet."
_FOREIGN_HEADS = {
    rb"(?s).{257}ustar[\0 ]": "a tar archive. Unpack it, and give a file or the folder.",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive. Unpack it, and give a file or the folder.",
    rb"\x93NUMPY": "a .npy file, which holds one array. Use numpy.savez(path, X=X, y=y).",
    rb"\x80[\x02-\x05]": f"a pickle, which is never loaded. {_CONVERT}",
    rb"ARROW1\0|FEA1\0": f"an Arrow or Feather file. {_CONVERT}",
    rb"\x89HDF|MATLAB \d": f"an HDF5 or MATLAB file. {_CONVERT}",
    rb"%%MatrixMarket": "a Matrix Market file, which holds no labels. Convert it to LIBSVM.",
    rb"version \S+git-lfs\S+\s+oid ": "a Git LFS pointer, and not the data. Run git lfs pull.",
    rb"SQLite format 3\0": f"an SQLite database. {_CONVERT}",
    rb"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV.",
}
# A label, perhaps a weight and a tag, and a bar before a namespace or before name:value pairs.
_VOWPAL_WABBIT = re.compile(
    r"[-+]?[\d.][\d.:,]* +([\d.]+ +)*('\S* *|\w*)\|"
    r"(\w\S* +[^\s|]| [^|]*(\b[a-zA-Z_]\w*:[-\d.]|:[-\d.]+ +\w+:))"
)


@functools.cache
def all_formats() -> tuple[base.Format, ...]:
    return tuple(importlib.import_module(f"{__name__}.{name}").FORMAT for name in _MODULES)


def named(name: str) -> base.Format:
    """The format that a value of `data.format` chooses."""
    by_name = {each: format for format in all_formats() for each in format.names}
    errors.check_choice("data.format", name, sorted(by_name))
    return by_name[name]


def detect(file: inputs.Input, options: blocks.Options) -> base.Format:
    """The format, by content, and by name where the content allows two."""
    preview = base.Preview(file, options)
    if "[Content_Types].xml" in preview.members:
        raise errors.InputError(f"{file.name} is an Office document. Save it as CSV.")
    format = next(format for format in all_formats() if format.recognises(preview))
    if format.text and preview.rows and re.match(r'\s*(\{\s*"|\[\s*[{\[]|<[?!])', preview.rows[0]):
        raise errors.InputError(f"{file.name} looks like JSON or markup. Convert it to CSV.")
    for head, what in _FOREIGN_HEADS.items() if format.text else ():
        if re.match(head, preview.head):
            raise errors.InputError(f"{file.name} is {what}")
    if format.text and 2 * sum(bool(_VOWPAL_WABBIT.match(x)) for x in preview.rows) > len(
        preview.rows
    ):
        raise errors.InputError(
            f"{file.name} is in Vowpal Wabbit's format, which is not read. Convert it to LIBSVM "
            "or CSV. If it is a table with bars between its columns, set data.format to csv."
        )
    return format


def data_files(files: list[inputs.Input]) -> list[inputs.Input]:
    """The files, without those that are only the companion of another."""
    companions = {
        path for format in all_formats() for file in files for path in format.companions(file.path)
    }
    return [file for file in files if file.path not in companions]
