"""From the rows of a CSV or TSV file to typed columns."""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import InputError
from embedstore.io.tables import unescape_cell
from embedstore.io.user_tables import (
    GAPS,
    LABEL_HEADINGS,
    Row,
    check_distinct,
    check_width,
    class_name,
    find_column,
)
from embedstore.parallel import batched
from embedstore.sources.parts import IMAGE_SUFFIXES
from embedstore.sources.rows import BLOCK_ROWS, SCHEMA

_SWALLOWED_ROW = re.compile(rf"\n[^\n]*\.({'|'.join(sorted(IMAGE_SUFFIXES))})[\t,;|]", re.IGNORECASE)
_NUMBER_GAPS = sorted({*GAPS, "NA", "None", "null", "#DIV/0!", "#NUM!", "#REF!", "#VALUE!"})
# An exponent needs its sign, or a short hash such as 12e4 would be a number.
_NUMBERS = {
    pa.int64(): r"-?(0|[1-9]\d{0,17})",
    pa.float64(): r"-?((0|[1-9]\d{0,14})(\.\d+)?([eE][-+]\d{1,3})?|inf)",
}


def text_table(header: Row, rows: Iterable[Row]) -> pa.Table:
    """Every column is text, with null for an empty cell."""
    names = [cell or f"column {number}" for number, cell in enumerate(header.cells, 1)]
    check_distinct(names, header.place)
    label = find_column(header, LABEL_HEADINGS)

    def cells(row: Row) -> list[str | None]:
        check_width(row, header)
        if any("\n" in cell and _SWALLOWED_ROW.search(cell) for cell in row.cells):
            raise InputError(f"A quotation mark in {row.place} is closed only in a later row; check it.")
        texts = [unescape_cell(row.cell(column)) for column in range(len(names))]
        if label is not None:
            texts[label] = "" if row.cell(label) in GAPS else class_name(row.cell(label))
        return [text or None for text in texts]

    body, schema = map(cells, rows), pa.schema(dict.fromkeys(names, pa.string()))
    blocks = [schema.empty_table()]
    for block in batched(body, BLOCK_ROWS):
        blocks.append(pa.table(list(zip(*block, strict=True)), schema=schema))
    return pa.concat_tables(blocks)


def with_numbers(table: pa.Table) -> pa.Table:
    """A user's column becomes numbers if each cell is plainly one, or a gap: 007 and long ids stay text."""
    columns = zip(table.column_names, table.columns, strict=True)
    return pa.table({name: column if name in SCHEMA.names else _typed(column) for name, column in columns})


def _typed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    filled = pc.if_else(pc.is_in(column, pa.array(_NUMBER_GAPS)), None, column)
    for kind, pattern in _NUMBERS.items():
        if pc.all(pc.match_substring_regex(filled, f"^{pattern}$")).as_py():
            return filled.cast(kind)
    return column
