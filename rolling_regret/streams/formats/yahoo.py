"""The Yahoo user-targeting layout: `index:value ...<TAB>label:sign ...`, both counted from 1.

A label's sign is +1 or -1, and its absence is a third class, 0.
"""

import re
from collections.abc import Iterator, Sequence

import pyarrow.compute as pc

from rolling_regret._core import errors
from rolling_regret.streams import blocks, inputs
from rolling_regret.streams.formats import base, cells, libsvm, text

_LINE = r"^[^\t]*(\t *(\d+:[+-]?1(\.0*)?( +|\s*$))*\s*)?$"
_WITH_LABELS = re.compile(r"[^\t]*\t *\d+:[+-]?1( +\d+:[+-]?1)*\s*")


def read(files: Sequence[inputs.Input], options: blocks.Options) -> Iterator[blocks.ParsedRows]:
    options.refuse_column_names()
    if not (options.target or "").isdecimal():
        raise errors.InputError(
            f"{files[0].name} has many labels per row. Pick one by its number, from 1, with "
            "data.target (such as --config.data.target=1)."
        )
    label = int(options.target or "")
    schema = blocks.Schema(f"label {label}", indexed=True)
    for file in files:
        for piece in text.pieces(file, options):
            lines = cells.lines(piece.data)
            if (wrong := ~cells.matches(lines, _LINE)).any():
                raise errors.InputError(
                    f"{piece.place(int(wrong.argmax()))}: after the tab there must be only "
                    "label:1 and label:-1."
                )
            signs = pc.struct_field(pc.extract_regex(lines, rf"\t(?:.* )?{label}:(?P<s>\S+)"), "s")
            signs = pc.if_else(cells.matches(lines, r"^ *(#|$)"), "", signs.fill_null("0"))
            rows = pc.binary_join_element_wise(
                signs, pc.replace_substring_regex(lines, r"\t.*", ""), "\n", " "
            )
            data = rows.buffers()[2].to_pybytes()[: pc.sum(pc.binary_length(rows)).as_py()]
            numbers, labels, place = libsvm.parse(
                piece._replace(data=data), options.missing_words()
            )
            yield blocks.ParsedRows(schema, numbers, cells.numbers(labels, place), place=place)


def _recognises(preview: base.Preview) -> bool:
    rows = preview.rows
    no_label_in_front = all(":" in row.split()[0] for row in rows)
    return (
        libsvm.has_pairs(preview) and no_label_in_front and any(map(_WITH_LABELS.fullmatch, rows))
    )


FORMAT = base.Format(("yahoo",), _recognises, read, text=True, indexed=True)
