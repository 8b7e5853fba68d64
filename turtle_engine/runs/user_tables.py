"""Reading CSV, TSV and Parquet tables as people and spreadsheets save them."""

import csv
import io
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from embedstore.errors import InputError
from embedstore.tables import unescape_cell

MAX_TABLE_BYTES = 256 * 2**20
SEPARATORS = ",\t;|"
HEADER_WITHIN_ROWS = 50


@dataclass(frozen=True)
class Row:
    """`place` is for messages, such as "line 7 of labels.csv"."""

    place: str
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def headings(self) -> list[str]:
        """The cells without case, spaces or punctuation."""
        return ["".join(filter(str.isalnum, cell.casefold())) for cell in self.cells]


def class_name(cell: str) -> str:
    """A class's name, without the differences that nobody can see: kinds of space, and of accent."""
    return " ".join(unicodedata.normalize("NFC", unescape_cell(cell.strip())).split())


def read_text(path: Path) -> str:
    check_table_file(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; in a spreadsheet, save it as 'CSV UTF-8'.") from None


def read_rows(path: Path, is_first: Callable[[Row], bool]) -> list[Row]:
    """The rows with any content, from the one that `is_first` accepts; none if it accepts none.

    Titles above that row are dropped, and the separator is the one under which it appears.
    """
    if path.suffix.lower() in (".parquet", ".pq"):
        rows = _parquet_rows(path)
        return rows if is_first(rows[0]) else []
    text = read_text(path)
    for separator in SEPARATORS:
        try:
            top = list(
                zip(range(HEADER_WITHIN_ROWS), _text_rows(path, text, separator, strict=False), strict=False)
            )
        except InputError:
            continue
        for position, row in top:
            if is_first(row):
                return list(_text_rows(path, text, separator, strict=True))[position:]
    return []


def check_table_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path} is not a file; check the path.")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_TABLE_BYTES // 2**20} MB.")


def _text_rows(path: Path, text: str, separator: str, *, strict: bool) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield Row(f"line {line} of {path}", [cell.strip() for cell in cells])
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"Cannot read line {line} of {path} ({error}); check its quotation marks.") from None


def _parquet_rows(path: Path) -> list[Row]:
    check_table_file(path)
    try:
        with pq.ParquetFile(path.absolute()) as file:
            plain = [
                f.name
                for f in file.schema_arrow
                if not pa.types.is_nested(f.type) and "binary" not in str(f.type)
            ]
            table = file.read(plain)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is not a readable Parquet file; save it again.") from error
    columns = [map(_as_text, column.to_pylist()) for column in table.columns]
    body = (
        Row(f"row {number} of {path}", list(cells))
        for number, cells in enumerate(zip(*columns, strict=True), 1)
    )
    return [Row(f"the columns of {path}", table.column_names), *(row for row in body if any(row.cells))]


def _as_text(value: object) -> str:
    if value is None or value != value:  # pandas writes a gap as NaN, which makes whole numbers floats
        return ""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value).strip()
