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
    filled_rows,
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
    return (entry for _, entry in _entries(path, title, {title, *other_titles}) if entry)


def read_numbered_names(path: Path) -> dict[int, str]:
    """By a table's column of numbers, or else from 0 in order. A number with two names gets neither."""
    titles = {"name", *NAME_HEADINGS}
    is_table = path.suffix.lower() in _TABLES
    rows = read_rows(path, lambda row: bool(titles.intersection(row.headings))) if is_table else iter(())
    header = next(rows, Row("", []))
    if (numbers := find_column(header, _NUMBER_HEADINGS)) is None:
        return dict(enumerate(_names_in_order(path, titles)))
    column, names = _titled_column(header, "name", titles), dict[int, str]()
    for row in rows:
        check_width(row, header)
        if not (number := re.fullmatch(r"(-?\d{1,9})(\.0+)?", row.cell(numbers))):
            raise InputError(f"The class in {row.place} needs a whole number; correct that row.")
        value, name = int(number[1]), class_name(row.cell(column))
        names[value] = name if names.get(value, name) == name else ""
    return {value: name for value, name in names.items() if name}


def _names_in_order(path: Path, titles: set[str]) -> list[str]:
    names, blank = list[str](), ""
    for row, name in _entries(path, "name", titles):
        if names:
            blank = blank or row.blank_above
        if not name and (names or any(row.headings)):
            blank = blank or row.place
        if name and blank:
            raise InputError(
                f"There is no name in {blank}, so the value of '{name}' is unclear; remove or fill it."
            )
        if name:
            names.append(name)
    return names


def _entries(path: Path, title: str, titles: set[str]) -> Iterator[tuple[Row, str]]:
    read = _table_entries if path.suffix.lower() in _TABLES else _line_entries
    return ((row, class_name(entry)) for row, entry in read(path, title, titles))


def _line_entries(path: Path, title: str, titles: set[str]) -> Iterator[tuple[Row, str]]:
    lines = (line for ended in lines_of(read_text(path)) for line in ended.splitlines())
    filled = filled_rows(Row(f"line {n} of {path}", [line.strip()]) for n, line in enumerate(lines, 1))
    top = list(itertools.islice(filled, HEADER_WITHIN_ROWS))
    headers = [row for row in top if heading(row.cells[0]) in titles]
    if headers and headers[0] is not top[0]:
        raise _entry_or_header(headers[0], title)
    yield from ((row, row.cells[0]) for row in itertools.chain(top[bool(headers) :], filled))


def _table_entries(path: Path, title: str, titles: set[str]) -> Iterator[tuple[Row, str]]:
    rows = read_rows(path, lambda row: bool(titles.intersection(row.headings)))
    if (header := next(rows, None)) is None:
        for row in read_rows(path, lambda row: True):
            if path.suffix.lower() in PARQUET_SUFFIXES or sum(map(bool, row.cells)) > 1:
                raise InputError(
                    f"No column of {path} is clearly the one to read; call that column '{title}'."
                )
            yield row, "".join(row.cells).strip(";|\t")
    elif len(header.cells) > 1:
        column = _titled_column(header, title, titles)
        for row in rows:
            check_width(row, header)
            yield row, row.cell(column)
    elif header.place != next(read_rows(path, lambda row: True)).place:
        raise _entry_or_header(header, title)
    else:  # with one column, a comma is part of an entry
        yield from ((row, ", ".join(filter(None, row.cells))) for row in rows)


def _titled_column(header: Row, title: str, titles: set[str]) -> int:
    headings = header.headings
    return headings.index(title if title in headings else next(h for h in headings if h in titles))


def _entry_or_header(row: Row, title: str) -> InputError:
    return InputError(
        f"'{row.cells[0]}' in {row.place} could be a {title} or a header; put `{title}` on top."
    )
