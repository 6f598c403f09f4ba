"""The table of file formats. Each is a module with `read(files, options) -> blocks`.

A module is imported when it is first needed, and pyarrow with it.
"""

import importlib
import os
import re
import types
import zipfile

from rolling_regret import errors
from rolling_regret.streams import inputs
from rolling_regret.streams.formats import idx, text

_MODULES = {
    "csv": "delimited",
    "tsv": "delimited",
    "libsvm": "libsvm",
    "svmlight": "libsvm",
    "yahoo": "yahoo",
    "arff": "arff",
    "parquet": "parquet",
    "npz": "npz",
    "idx": "idx",
}
INDEXED = ("libsvm", "svmlight", "yahoo")
TEXT = ("csv", "tsv", "arff", *INDEXED)

_PAIRS = re.compile(r"(\S+\s+)?(qid:\S+\s+)?\d+:[^\s:,;]*(\s+\d+:[^\s:,;]*)*")
_YAHOO_LABELS = re.compile(r"[^\t]*\t *\d+:[+-]?1( +\d+:[+-]?1)*\s*")


def reader(format: str) -> types.ModuleType:
    errors.check_choice("data.format", format, _MODULES)
    return importlib.import_module(f"{__name__}.{_MODULES[format]}")


def data_files(files: list[inputs.Input]) -> list[inputs.Input]:
    """The files, without those that only hold the labels of another."""
    companions = {idx.labels_path(file.path) for file in files}
    return [file for file in files if file.path not in companions]


def all_paths(format: str, files: list[inputs.Input]) -> list[str]:
    """Every file that the stream's content depends on."""
    companions = [idx.labels_path(file.path) for file in files if format == "idx"]
    return [file.path for file in files] + [x for x in companions if x and os.path.exists(x)]


def detect(file: inputs.Input) -> str:
    """The format, by content: names are often wrong, or missing."""
    if not file.once and zipfile.is_zipfile(file.path):
        with inputs.explained(file.name), zipfile.ZipFile(file.path) as archive:
            names = archive.namelist()
        if any(name.endswith(".npy") for name in names):
            return "npz"
        if "[Content_Types].xml" in names:
            raise errors.InputError(f"{file.name} is an Office document. Save it as CSV.")
    head = file.head()
    if head.startswith(b"PAR1"):
        return "parquet"
    if idx.is_idx(head):
        return "idx"
    lines = head.decode(text.wide_encoding(head) or "utf-8-sig", "replace").splitlines()
    if any(line.lstrip().lower().startswith(("@relation", "@attribute")) for line in lines):
        return "arff"
    rows = [row for line in lines[:200] if (row := line.split("#")[0]).strip()]
    if rows and re.match(r'\s*(\{\s*"|\[\s*[{\[]|<[?!])', rows[0]):
        raise errors.InputError(f"{file.name} looks like JSON or markup. Convert it to CSV.")
    if not any(_PAIRS.fullmatch(row.strip()) for row in rows):
        return "libsvm" if re.search(r"\.(lib)?svm(light)?\b", file.path) else "csv"
    unlabelled = all(":" in row.split()[0] for row in rows)
    return "yahoo" if unlabelled and any(map(_YAHOO_LABELS.fullmatch, rows)) else "libsvm"
