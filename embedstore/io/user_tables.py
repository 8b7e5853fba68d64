"""Reading CSV, TSV and Parquet tables as people and spreadsheets save them."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from embedstore.errors import InputError
from embedstore.io import places
from embedstore.io.tables import unescape_cell

MAX_TABLE_BYTES = 256 * 2**20
SEPARATORS = ",\t;|"
HEADER_WITHIN_ROWS = 50
HEADER_WITHIN_CHARACTERS = 2**20

PATH_HEADINGS = [{"path", "filepath", "imagepath"}, {"file", "filename", "image", "imagename"}]
NAME_HEADINGS = {"names", "label", "labels", "class", "classes", "classname", "category"}
LABEL_HEADINGS = [{"label", "labels"}, {"class", "classname", "category"}]
# What spreadsheets and databases write for a gap. R writes NA, which may also be a class.
GAPS = {"", "#N/A", "N/A", "n/a", "NaN", "nan", "NULL"}

_BARE_QUOTE = re.compile(r'(?:^|\t)"[^"\t\n]+" *[^" \t\n]', re.MULTILINE)


@dataclass(frozen=True)
class Row:
    """`place` is for messages, such as "line 7 of labels.csv"."""

    place: str
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def headings(self) -> list[str]:
        return list(map(heading, self.cells))


def heading(cell: str) -> str:
    """The cell without case, spaces or punctuation."""
    return "".join(filter(str.isalnum, cell.casefold()))


def class_name(cell: str) -> str:
    """A class's name, without the differences that nobody can see: kinds of space, and of accent."""
    return " ".join(unicodedata.normalize("NFC", unescape_cell(cell.strip())).split())


def find_column(header: Row, ranked_headings: list[set[str]]) -> int | None:
    """An earlier group of headings outranks a later one; two columns of one group are ambiguous."""
    for group in ranked_headings:
        columns = [column for column, heading in enumerate(header.headings) if heading in group]
        if len(columns) > 1:
            first, second = (header.cells[column] for column in columns[:2])
            raise InputError(f"'{first}' and '{second}' in {header.place} mean the same; rename one of them.")
        if columns:
            return columns[0]
    return None


def check_width(row: Row, header: Row) -> None:
    if any(row.cells[len(header.cells) :]):
        raise InputError(f"There are more cells in {row.place} than columns; put text with commas in quotes.")


def read_text(address: str | Path, data: bytes | None = None) -> str:
    try:
        data = places.read(str(address), MAX_TABLE_BYTES) if data is None else data
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except OSError as error:
        raise InputError(f"Cannot read {address}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{address} is not UTF-8 text; in a spreadsheet, save it as 'CSV UTF-8'.") from None


def read_rows(path: Path, is_first: Callable[[Row], bool], *, skip_titles: bool = True) -> list[Row]:
    """Like `text_rows`, for a file that may also be Parquet."""
    if path.suffix.lower() in (".parquet", ".pq"):
        rows = _parquet_rows(path)
        return rows if is_first(rows[0]) else []
    return list(text_rows(str(path), read_text(path), is_first, skip_titles=skip_titles))


def read_column(path: Path, title: str, other_titles: set[str]) -> list[str]:
    """The entries of a table's column of that title, or else the lines of the file."""
    titles = {title, *other_titles}
    if path.suffix.lower() not in (".csv", ".tsv", ".parquet", ".pq"):
        lines = [Row(f"line {n} of {path}", [line]) for n, line in enumerate(read_text(path).splitlines(), 1)]
        filled = [row for row in lines if row.cells[0].strip()]
        headers = [row for row in filled[:HEADER_WITHIN_ROWS] if heading(row.cells[0]) in titles]
        if headers and headers[0] is not filled[0]:
            raise _entry_or_header(headers[0], title)
        return [class_name(row.cells[0]) for row in filled[bool(headers) :]]
    rows = read_rows(path, lambda row: bool(titles.intersection(row.headings)))
    if rows and len(rows[0].cells) == 1 and rows[0].place != read_rows(path, lambda row: True)[0].place:
        raise _entry_or_header(rows[0], title)
    if rows:
        headings = rows[0].headings
        column = headings.index(title if title in headings else next(h for h in headings if h in titles))
        alone = len(headings) == 1  # then a comma is part of an entry
        entries = [", ".join(filter(None, row.cells)) if alone else row.cell(column) for row in rows[1:]]
    else:
        rows = read_rows(path, lambda row: True)
        if path.suffix.lower().startswith(".p") or any(sum(map(bool, row.cells)) > 1 for row in rows):
            raise InputError(f"No column of {path} is clearly the one to read; call that column '{title}'.")
        entries = ["".join(row.cells).strip(";|\t") for row in rows]
    return list(filter(None, map(class_name, entries)))


def text_rows(
    name: str, text: str, is_first: Callable[[Row], bool], *, skip_titles: bool = True
) -> Iterator[Row]:
    """The rows with any content, from the one that `is_first` accepts; none if it accepts none.

    Titles above that row are dropped, and the separator is the one under which it has the most cells.
    """
    starts = []
    for separator in SEPARATORS:
        with suppress(InputError, StopIteration):
            rows = _text_rows(name, text[:HEADER_WITHIN_CHARACTERS], separator, strict=False)
            top = enumerate(itertools.islice(rows, HEADER_WITHIN_ROWS if skip_titles else 1))
            starts.append(
                next((len(row.cells), position, separator) for position, row in top if is_first(row))
            )
    if not starts:
        return iter(())
    _, position, separator = max(starts, key=lambda start: (start[0], -start[1]))
    return itertools.islice(_text_rows(name, text, separator, strict=True), position, None)


def check_table_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path} is not a file; check the path.")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_TABLE_BYTES // 2**20} MB.")


def _entry_or_header(row: Row, title: str) -> InputError:
    return InputError(
        f"'{row.cells[0]}' in {row.place} could be a {title} or a header; put `{title}` on top."
    )


def _text_rows(path: str, text: str, separator: str, *, strict: bool) -> Iterator[Row]:
    # Many programs write TSV with no quoting, and a cell such as: "Tom" the cat
    quoting: Any = csv.QUOTE_NONE if separator == "\t" and _BARE_QUOTE.search(text) else csv.QUOTE_MINIMAL
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict, quoting=quoting
    )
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
