"""A user's list of names or texts: one a line, or one column of a table."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from embedstore.errors import InputError
from embedstore.io.user_tables import (
    HEADER_WITHIN_ROWS,
    PARQUET_SUFFIXES,
    Row,
    check_width,
    class_name,
    find_column,
    heading,
    lines_of,
    read_rows,
    read_text,
)

NAME_HEADINGS = {"names", "label", "labels", "class", "classes", "classname", "category"}
_TABLES = (".csv", ".tsv", *PARQUET_SUFFIXES)
_NUMBER_HEADINGS = [{"value", "pixelvalue", "trainid"}, {"id", "index", "classid", "labelid", "number"}]


def read_column(path: Path, title: str, other_titles: set[str]) -> list[str]:
    return list(column_entries(path, title, other_titles))


def column_entries(path: Path, title: str, other_titles: set[str]) -> Iterator[str]:
    """The entries of a table's column of that title, or else the lines of the file."""
    read = _table_entries if path.suffix.lower() in _TABLES else _line_entries
    return filter(None, map(class_name, read(path, title, {title, *other_titles})))


def read_numbered_names(path: Path) -> dict[int, str]:
    """By a table's column of numbers, or else from 0 in order. A number with two names gets neither."""
    titles = {"name", *NAME_HEADINGS}
    is_table = path.suffix.lower() in _TABLES
    rows = read_rows(path, lambda row: bool(titles.intersection(row.headings))) if is_table else iter(())
    header = next(rows, Row("", []))
    if (numbers := find_column(header, _NUMBER_HEADINGS)) is None:
        return dict(enumerate(read_column(path, "name", titles)))
    column, names = _titled_column(header, "name", titles), dict[int, str]()
    for row in rows:
        check_width(row, header)
        if not (number := re.fullmatch(r"(-?\d{1,9})(\.0+)?", row.cell(numbers))):
            raise InputError(f"The class in {row.place} needs a whole number; correct that row.")
        value, name = int(number[1]), class_name(row.cell(column))
        names[value] = name if names.get(value, name) == name else ""
    return {value: name for value, name in names.items() if name}


def _line_entries(path: Path, title: str, titles: set[str]) -> Iterator[str]:
    lines = (line for ended in lines_of(read_text(path)) for line in ended.splitlines())
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    top = [Row(f"line {n} of {path}", [line]) for n, line in itertools.islice(filled, HEADER_WITHIN_ROWS)]
    headers = [row for row in top if heading(row.cells[0]) in titles]
    if headers and headers[0] is not top[0]:
        raise _entry_or_header(headers[0], title)
    yield from (row.cells[0] for row in top[bool(headers) :])
    yield from (line for _, line in filled)


def _table_entries(path: Path, title: str, titles: set[str]) -> Iterator[str]:
    rows = read_rows(path, lambda row: bool(titles.intersection(row.headings)))
    if (header := next(rows, None)) is None:
        for row in read_rows(path, lambda row: True):
            if path.suffix.lower() in PARQUET_SUFFIXES or sum(map(bool, row.cells)) > 1:
                raise InputError(
                    f"No column of {path} is clearly the one to read; call that column '{title}'."
                )
            yield "".join(row.cells).strip(";|\t")
    elif len(header.cells) > 1:
        column = _titled_column(header, title, titles)
        for row in rows:
            check_width(row, header)
            yield row.cell(column)
    elif header.place != next(read_rows(path, lambda row: True)).place:
        raise _entry_or_header(header, title)
    else:  # with one column, a comma is part of an entry
        yield from (", ".join(filter(None, row.cells)) for row in rows)


def _titled_column(header: Row, title: str, titles: set[str]) -> int:
    headings = header.headings
    return headings.index(title if title in headings else next(h for h in headings if h in titles))


def _entry_or_header(row: Row, title: str) -> InputError:
    return InputError(
        f"'{row.cells[0]}' in {row.place} could be a {title} or a header; put `{title}` on top."
    )
