"""The table of file formats, and how a file is told to be in one."""

import dataclasses
import functools
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence

from rolling_regret._core import errors
from rolling_regret.data.formats import arff, arrays, delimited, jsonl, libsvm, parquet, text
from rolling_regret.data.readers import inputs, parsed_rows, parser

_PREVIEW_ROWS = 200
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
_MARKUP = re.compile(r'\s*(\{\s*("|$)|\[\s*[{\[]|<[?!])')
_PAIRS = re.compile(r"(\S+\s+)?(qid:\S+\s+)?\d+:[^\s:,;]*(\s+\d+:[^\s:,;]*)*")
_ENDS_IN_TIME = re.compile(r"(\S+\s+)?(\d\d?:[0-5]\d\s+)*\d\d?:[0-5]\d\S*")
_PADDED = re.compile(r"\b0\d:|:0\d")
_WITH_LABELS = re.compile(r"[^\t]*\t *\d+:[+-]?1( +\d+:[+-]?1)*\s*")

Reader = Callable[
    [Sequence[inputs.Input], parsed_rows.ReadOptions], Iterator[parsed_rows.ParsedRows]
]


@dataclasses.dataclass(frozen=True)
class Preview:
    """Views of a file's beginning. Each is read when it is first asked for."""

    file: inputs.Input
    options: parsed_rows.ReadOptions

    @property
    def extension(self) -> str:
        """What the file's name says that it is, in lower case and under any compression."""
        name = re.sub(r"\.(gz|bz2|xz|zst|lz4|zip)$", "", self.file.path.lower())
        return name.rpartition(".")[2]

    @functools.cached_property
    def members(self) -> list[str]:
        """The names inside a zip archive; none for any other file."""
        if self.file.once or self.file.is_frame or not zipfile.is_zipfile(self.file.path):
            return []
        with inputs.explain_damage(self.file.name), zipfile.ZipFile(self.file.path) as archive:
            return archive.namelist()

    @functools.cached_property
    def head(self) -> bytes:
        """The first bytes, decompressed. A data frame passes for Parquet."""
        if self.file.is_frame:
            return b"PAR1"
        return self.file.head()

    @functools.cached_property
    def lines(self) -> list[str]:
        """The head as lines of text."""
        encoding = text.detect_encoding(self.head, self.options)
        lines = self.head.decode(encoding, "replace").removeprefix("\ufeff").splitlines()
        return lines[self.options.skip_rows :]

    @functools.cached_property
    def rows(self) -> list[str]:
        """The first lines that hold more than a `#` comment, without it."""
        rows = (line.split("#")[0] for line in self.lines[:_PREVIEW_ROWS])
        return [row for row in rows if row.strip()]


@dataclasses.dataclass(frozen=True)
class Format:
    """All that is particular to a file format.

    Attributes:
        names: The values of `data.format` that choose it. A detected file reports the first.
        recognises: Whether a file is in this format, given that no earlier format claimed it.
        read: Parses the files of one stream, in order.
        text: Whether it is text, which is slow enough to parse that one parse should serve both
            passes.
        indexed: Whether rows name their columns by index, so that `data.num_features` and the
            classes can stand in for a first pass.
        companions: The paths of the other files that belong to a file, whether or not they exist.
        takes_labels: Whether `data.labels` may name a second file for the labels.
    """

    names: tuple[str, ...]
    recognises: Callable[[Preview], bool]
    read: Reader
    text: bool = False
    indexed: bool = False
    companions: Callable[[str], list[str]] = lambda path: []
    takes_labels: bool = False


def _read_as_table(batches: Callable[..., Iterator[parser.RawRows]]) -> Reader:
    """Makes a reader that sends a format's raw rows through the parser."""
    return lambda files, options: parser.parse_all(batches(files, options), options)


def _is_npz(preview: Preview) -> bool:
    return any(name.endswith(".npy") for name in preview.members)


def _is_jsonl(preview: Preview) -> bool:
    first = next(filter(str.strip, preview.lines), "")
    return bool(re.fullmatch(r'\s*\{\s*".*\}\s*', first))


def _is_arff(preview: Preview) -> bool:
    return any(x.lstrip().lower().startswith(("@relation", "@attribute")) for x in preview.lines)


def _has_pairs(preview: Preview) -> bool:
    """Tells whether rows are made of `index:value` pairs, and are no table of times or ratios."""
    rows = [row.strip() for row in preview.rows]
    paired = [row for row in rows if _PAIRS.fullmatch(row)]
    delimited = [
        x for x in rows if re.search("[,;|]", x) and not re.match(libsvm.WITH_AMOUNT, x.split()[0])
    ]
    if 2 * len(delimited) > len(rows) and all(row.count(":") == 1 for row in paired):
        return False
    # Clocks pad with zeros, as in 09:30 and 10:05, and no writer of pairs does.
    if all(map(_ENDS_IN_TIME.fullmatch, paired)) and any(map(_PADDED.search, paired)):
        return False
    if preview.extension in ("csv", "tsv"):
        return 2 * len(paired) > len(rows) and not all(map(_ENDS_IN_TIME.fullmatch, paired))
    return any(not (_ENDS_IN_TIME.fullmatch(x) and re.search(r"[,;|/]|\d-\d", x)) for x in paired)


def _is_libsvm(preview: Preview) -> bool:
    named = re.search(r"\.(lib)?svm(light)?\b", os.path.basename(preview.file.path))
    return _has_pairs(preview) or (bool(named) and preview.extension not in ("csv", "tsv"))


def _is_yahoo(preview: Preview) -> bool:
    rows = preview.rows
    no_label_in_front = all(":" in row.split()[0] for row in rows)
    return _has_pairs(preview) and no_label_in_front and any(map(_WITH_LABELS.fullmatch, rows))


# In the order in which they are asked to recognise a file. The last takes any.
FORMATS = (
    Format(("npz",), _is_npz, arrays.read_npz),
    Format(
        ("parquet",),
        lambda x: x.head.startswith(b"PAR1"),
        _read_as_table(parquet.read_rows),
        takes_labels=True,
    ),
    Format(
        ("idx",),
        lambda x: arrays.is_idx(x.head),
        arrays.read_idx,
        companions=arrays.idx_companions,
        takes_labels=True,
    ),
    Format(("jsonl",), _is_jsonl, _read_as_table(jsonl.read_rows), text=True, takes_labels=True),
    Format(("arff",), _is_arff, _read_as_table(arff.read_rows), text=True),
    Format(("yahoo",), _is_yahoo, libsvm.read_yahoo, text=True, indexed=True),
    Format(
        ("libsvm", "svmlight"), _is_libsvm, libsvm.read, text=True, indexed=True, takes_labels=True
    ),
    Format(
        ("csv", "tsv"),
        lambda x: True,
        _read_as_table(delimited.read_rows),
        text=True,
        takes_labels=True,
    ),
)
BY_NAME = {name: format for format in FORMATS for name in format.names}


def detect(file: inputs.Input, options: parsed_rows.ReadOptions) -> Format:
    """Tells a file's format by its content, and by its name where the content allows two."""
    preview = Preview(file, options)
    if "[Content_Types].xml" in preview.members:
        raise errors.InputError(f"{file.name} is an Office document. Save it as CSV.")
    format = next(format for format in FORMATS if format.recognises(preview))
    if format.text and "jsonl" not in format.names:
        _refuse_foreign_formats(preview)
    return format


def _refuse_foreign_formats(preview: Preview) -> None:
    """Refuses, by its true name, a format that would otherwise pass for text."""
    name = preview.file.name
    rows = preview.rows
    if rows and _MARKUP.match(rows[0]):
        raise errors.InputError(
            f"{name} looks like JSON or markup. Convert it to CSV or JSON Lines."
        )
    for head, what in _FOREIGN_HEADS.items():
        if re.match(head, preview.head):
            raise errors.InputError(f"{name} is {what}")
    if 2 * sum(bool(_VOWPAL_WABBIT.match(row)) for row in rows) > len(rows):
        raise errors.InputError(
            f"{name} is in Vowpal Wabbit's format, which is not read. Convert it to LIBSVM "
            "or CSV. If it is a table with bars between its columns, set data.format to csv."
        )


def drop_companions(files: list[inputs.Input]) -> list[inputs.Input]:
    """Leaves out the files that are only the companion of another."""
    companions = {
        path for format in FORMATS for file in files for path in format.companions(file.path)
    }
    return [file for file in files if file.path not in companions]
