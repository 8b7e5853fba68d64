"""Tables that name image files: a list of paths, or the metadata file of a Hugging Face imagefolder."""

import itertools
import json
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embedstore.errors import InputError
from embedstore.io.remote import check_url, is_url
from embedstore.io.tables import unescape_cell
from embedstore.io.user_tables import (
    GAPS,
    LABEL_HEADINGS,
    PATH_HEADINGS,
    Row,
    check_width,
    class_name,
    find_column,
    read_text,
    text_rows,
)
from embedstore.sources.parquet import open_parquet, read_described
from embedstore.sources.parts import IMAGE_SUFFIXES, suffix_of
from embedstore.sources.rows import BLOCK_ROWS, SCHEMA, from_records, stack, user_columns

TABLE_SUFFIXES = ("csv", "tsv", "txt", "jsonl", "parquet")

NAME_HEADINGS = [*PATH_HEADINGS, {"url", "imageurl"}, {"key"}]

_SWALLOWED_ROW = re.compile(rf"\n[^\n]*\.({'|'.join(sorted(IMAGE_SUFFIXES))})[\t,;|]", re.IGNORECASE)


@dataclass(frozen=True)
class FileList:
    """`paths` are addresses, or relative to the table's folder. `columns` may have none."""

    paths: pa.ChunkedArray
    columns: pa.Table


def read_list(
    address: str, size: int, headings: list[set[str]] = NAME_HEADINGS, data: bytes | None = None
) -> FileList | None:
    """None if the table has no column of paths. `data` is the file, if it has been read already."""
    table = _read_table(address, size, headings, data)
    header = Row(f"the header of {address}", [] if table is None else table.column_names)
    column = find_column(header, headings)
    if table is None or column is None or pa.types.is_nested(table.column(column).type):
        return None
    find_column(header, LABEL_HEADINGS)  # refuses two of them
    written = table.column(column).cast(pa.string()).fill_null("")
    named = pc.not_equal(pc.utf8_trim_whitespace(written), "")
    paths = [
        pa.array((_path(text, address) for text in block.to_pylist()), pa.string())
        for block in written.filter(named).chunks
    ]
    columns = user_columns(table.remove_column(column).filter(named))
    if suffix_of(address) not in ("jsonl", "parquet"):
        typed = {name: _typed(columns[name]) for name in columns.column_names if name not in SCHEMA.names}
        columns = pa.table({name: typed.get(name, columns[name]) for name in columns.column_names})
    return FileList(pa.chunked_array(paths, pa.string()), columns)


def _path(text: str, table: str) -> str:
    if is_url(text):
        try:
            return check_url(text)
        except InputError as error:
            raise InputError(
                f"In {table}, at .../{posixpath.basename(text.partition('?')[0])}: {error}"
            ) from None
    path = posixpath.normpath(text.replace("\\", "/"))
    if "\0" in path or (is_url(table) and (os.path.isabs(path) or path.startswith("../"))):  # noqa: PTH117
        raise InputError(f"{table} names {text!r}, which is no path within its folder; correct that row.")
    return path


def _read_table(address: str, size: int, headings: list[set[str]], data: bytes | None) -> pa.Table | None:
    if suffix_of(address) == "parquet":
        try:
            with open_parquet(address, size) if data is None else pq.ParquetFile(pa.py_buffer(data)) as file:
                return read_described(file)
        except pa.ArrowException as error:
            raise InputError(f"{address} is not a readable Parquet file; save it again.") from error
    text = read_text(address, data)
    blocks = list(
        _json_blocks(address, text)
        if suffix_of(address) == "jsonl"
        else _text_blocks(address, text, headings)
    )
    if not blocks:
        return None
    return stack(blocks)


def _json_blocks(address: str, text: str) -> Iterator[pa.Table]:
    def record(number: int, line: str) -> dict[str, object]:
        try:
            return dict(json.loads(line).items())
        except (ValueError, AttributeError, RecursionError):
            raise InputError(f"Line {number} of {address} is not a JSON object; correct it.") from None

    records = (record(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    while block := list(itertools.islice(records, BLOCK_ROWS)):
        yield from_records(block)


def _text_blocks(address: str, text: str, headings: list[set[str]]) -> Iterator[pa.Table]:
    def names_an_image(row: Row) -> bool:
        return any(suffix_of(cell) in IMAGE_SUFFIXES for cell in row.cells)

    def is_header(row: Row) -> bool:
        return not names_an_image(row) and any(group.intersection(row.headings) for group in headings)

    rows = text_rows(address, text, is_header)
    header = next(rows, None)
    if header is None:  # bare paths, perhaps each with a label
        rows = text_rows(
            address, text, lambda row: suffix_of(row.cells[0]) in IMAGE_SUFFIXES, skip_titles=False
        )
        if (first := next(rows, None)) is None:
            return
        header, rows = Row("", ["path", "label"][: len(first.cells)]), itertools.chain([first], rows)

    names = [cell or f"column {number}" for number, cell in enumerate(header.cells, 1)]
    if len(set(names)) < len(names):
        raise InputError(f"Two columns in {header.place} have one name; rename one of them.")
    label = find_column(header, LABEL_HEADINGS)

    def cells(row: Row) -> list[str | None]:
        check_width(row, header)
        if any("\n" in cell and _SWALLOWED_ROW.search(cell) for cell in row.cells):
            raise InputError(f"A quotation mark in {row.place} is closed only in a later row; check it.")
        texts = [unescape_cell(row.cell(column)) for column in range(len(names))]
        if label is not None:
            texts[label] = "" if row.cell(label) in GAPS else class_name(row.cell(label))
        return [text or None for text in texts]

    body = (cells(row) for row in rows if row.cells != header.cells)
    schema = pa.schema(dict.fromkeys(names, pa.string()))
    yield schema.empty_table()
    while block := list(itertools.islice(body, BLOCK_ROWS)):
        yield pa.table(list(zip(*block, strict=True)), schema=schema)


def _typed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Numbers, where every cell is plainly one: 007 and a 20-digit id stay text."""
    for kind, pattern in (
        (pa.int64(), r"-?(0|[1-9]\d{0,17})"),
        (pa.float64(), r"-?(0|[1-9]\d{0,14})(\.\d+)?"),
    ):
        if pc.all(pc.match_substring_regex(column, f"^{pattern}$")).as_py():
            return column.cast(kind)
    return column
