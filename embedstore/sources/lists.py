"""Tables that name image files: a list of paths, or the metadata file of a Hugging Face imagefolder."""

import itertools
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embedstore.errors import InputError
from embedstore.io.remote import check_url, is_url
from embedstore.io.user_tables import LABEL_HEADINGS, PATH_HEADINGS, Row, find_column, read_text, text_rows
from embedstore.parallel import batched
from embedstore.sources.parquet import open_parquet, read_described
from embedstore.sources.parts import IMAGE_SUFFIXES, suffix_of
from embedstore.sources.rows import BLOCK_ROWS, from_records, parse_record, stack, text_column, user_columns
from embedstore.sources.text_tables import text_table, with_numbers

TABLE_SUFFIXES = ("csv", "tsv", "txt", "jsonl", "parquet")

NAME_HEADINGS = [*PATH_HEADINGS, {"url", "imageurl"}, {"key"}]

_MAX_SPARE_FIELDS = 1000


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
    written = text_column(table.column(column)).fill_null("")
    named = pc.not_equal(pc.utf8_trim_whitespace(written), "")
    paths = [
        pa.array((_path(text, address) for text in block.to_pylist()), pa.string())
        for block in written.filter(named).chunks
    ]
    columns = user_columns(table.remove_column(column).filter(named))
    if suffix_of(address) not in ("jsonl", "parquet"):
        columns = with_numbers(columns)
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
                return read_described(file, address)
        except (pa.ArrowException, UnicodeError) as error:
            raise InputError(f"{address} is not a readable Parquet file; save it again.") from error
    text = read_text(address, data)
    if suffix_of(address) != "jsonl":
        return _text_list(address, text, headings)
    blocks = list(_json_blocks(address, text))
    return stack(blocks) if blocks else None


def _json_blocks(address: str, text: str) -> Iterator[pa.Table]:
    def record(number: int, line: str) -> dict[str, object]:
        try:
            return dict(parse_record(line).items())
        except (ValueError, AttributeError, RecursionError):
            raise InputError(f"Line {number} of {address} is not a JSON object; correct it.") from None

    records = (record(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    fields, widest = set[str](), 0
    for block in batched(records, BLOCK_ROWS):
        fields.update(*block)
        widest = max(widest, *map(len, block))
        if len(fields) > widest + _MAX_SPARE_FIELDS:  # lines such as {"a.jpg": "cat"} make a column each
            raise InputError(
                f"The lines of {address} do not share their fields; "
                'write each like {"path": "a.jpg", "label": "cat"}.'
            )
        yield from_records(block)


def _text_list(address: str, text: str, headings: list[set[str]]) -> pa.Table | None:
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
            return None
        header, rows = Row("", ["path", "label"][: len(first.cells)]), itertools.chain([first], rows)
    return text_table(header, (row for row in rows if row.cells != header.cells))
