"""Reading CSV, TSV and Parquet tables as people and spreadsheets save them."""

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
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
LABEL_HEADINGS = [{"label", "labels"}, {"class", "classname", "category"}]
# What spreadsheets and databases write for a gap. R writes NA, which may also be a class.
GAPS = {"", "#N/A", "N/A", "n/a", "NaN", "nan", "NULL"}

PARQUET_SUFFIXES = (".parquet", ".pq")
_INVISIBLE = dict.fromkeys(map(ord, "\0\u200b\ufeff"))
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_BARE_QUOTE = re.compile(r'(?:^|\t)"[^"\t\n]+" *[^" \t\n]', re.MULTILINE)


@dataclass(frozen=True)
class Row:
    """`place` is for messages, such as "line 7 of labels.csv". So is `blank_above`, if there is one."""

    place: str
    cells: list[str]
    line: int = 0
    blank_above: str = ""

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
    return " ".join(unicodedata.normalize("NFC", unescape_cell(cell.translate(_INVISIBLE).strip())).split())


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


def refuse_lookalikes(places_of: dict[str, str], distinct: Container[str] = ()) -> None:
    """Takes a place for each label. Any two labels that are both in `distinct` may look alike."""
    spellings: dict[str, str] = {}
    for label, place in places_of.items():
        other = spellings.setdefault(re.sub(r"(?<=\d)\.0+$", "", label.casefold()), label)
        if other != label and not (other in distinct and label in distinct):
            raise InputError(
                f"'{other}' in {places_of[other]} and '{label}' in {place} differ only in case or form; "
                "spell them alike if they are one class, and apart if they are two."
            )


def gap_or_class(place: str) -> InputError:
    return InputError(f"NA in {place} could be a gap or a class; leave the cell empty, or rename the class.")


def check_distinct(names: Iterable[str], place: str) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"Two columns in {place} have the name '{twice[0]}'; rename one of them.")


def read_text(address: str | Path, data: bytes | None = None, limit: int = MAX_TABLE_BYTES) -> str:
    try:
        data = places.read(str(address), limit) if data is None else data
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except OSError as error:
        raise InputError(f"Cannot read {address}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{address} is not UTF-8 text; in a spreadsheet, save it as 'CSV UTF-8'.") from None


def read_rows(path: Path, is_first: Callable[[Row], bool], *, skip_titles: bool = True) -> Iterator[Row]:
    """Like `text_rows`, for a file that may also be Parquet."""
    if path.suffix.lower() not in PARQUET_SUFFIXES:
        return text_rows(str(path), read_text(path), is_first, skip_titles=skip_titles)
    rows = _parquet_rows(path)
    header = next(rows)
    return itertools.chain([header], rows) if is_first(header) else iter(())


def text_rows(
    name: str, text: str, is_first: Callable[[Row], bool], *, skip_titles: bool = True
) -> Iterator[Row]:
    """The rows with any content, from the one that `is_first` accepts; none if it accepts none.

    Titles above that row are dropped. The separator is the one that splits the earliest such row into the
    most cells: further down, a caption with commas can pass for a header.
    """
    starts = []
    for separator in SEPARATORS:
        with suppress(InputError, StopIteration):
            rows = _text_rows(name, text[:HEADER_WITHIN_CHARACTERS], separator, strict=False)
            top = enumerate(itertools.islice(rows, HEADER_WITHIN_ROWS if skip_titles else 1))
            position, row = next((position, row) for position, row in top if is_first(row))
            starts.append(((len(row.cells) == 1, row.line, -len(row.cells), position), position, separator))
    if not starts:
        return iter(())
    _, position, separator = min(starts, key=lambda start: start[0])
    return itertools.islice(_text_rows(name, text, separator, strict=True), position, None)


def check_table_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path} is not a file; check the path.")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_TABLE_BYTES // 2**20} MB.")


def lines_of(text: str) -> Iterator[str]:
    """StringIO would first copy the text, at four bytes a character."""
    return (line[0] for line in _LINE.finditer(text))


def filled_rows(rows: Iterable[Row]) -> Iterator[Row]:
    blank = ""
    for row in rows:
        if any(row.cells):
            yield replace(row, blank_above=blank) if blank else row
            blank = ""
        else:
            blank = blank or row.place


def _text_rows(path: str, text: str, separator: str, *, strict: bool) -> Iterator[Row]:
    return filled_rows(_all_text_rows(path, text, separator, strict=strict))


def _all_text_rows(path: str, text: str, separator: str, *, strict: bool) -> Iterator[Row]:
    # Many programs write TSV with no quoting, and a cell such as: "Tom" the cat
    quoting: Any = csv.QUOTE_NONE if separator == "\t" and _BARE_QUOTE.search(text) else csv.QUOTE_MINIMAL
    reader = csv.reader(
        lines_of(text), delimiter=separator, skipinitialspace=True, strict=strict, quoting=quoting
    )
    line = 1
    try:
        for cells in reader:
            yield Row(f"line {line} of {path}", [cell.strip() for cell in cells], line)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"Cannot read line {line} of {path} ({error}); check its quotation marks.") from None


def _parquet_rows(path: Path) -> Iterator[Row]:
    check_table_file(path)
    try:
        with pq.ParquetFile(path.absolute()) as file:
            check_distinct(file.schema_arrow.names, str(path))
            plain = [
                f.name
                for f in file.schema_arrow
                if not pa.types.is_nested(f.type) and "binary" not in str(f.type)
            ]
            yield Row(f"the columns of {path}", plain)
            batches = file.iter_batches(columns=plain)
            body = (cells for batch in batches for cells in zip(*map(_texts, batch.columns), strict=True))
            yield from filled_rows(Row(f"row {n} of {path}", list(cells)) for n, cells in enumerate(body, 1))
    except (OSError, pa.ArrowException, UnicodeError) as error:
        raise InputError(f"{path} is not a readable Parquet file; save it again.") from error


def _texts(column: pa.Array) -> Iterator[str]:
    try:
        return map(_as_text, column.to_pylist())
    except (ValueError, OverflowError):  # Python has no nanoseconds, and no year past 9999
        return map(_as_text, column.cast(pa.string()).to_pylist())


def _as_text(value: object) -> str:
    if value is None or value != value:  # pandas writes a gap as NaN, which makes whole numbers floats
        return ""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value).strip()
