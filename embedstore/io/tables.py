"""Writing tables that people open in spreadsheets."""

import re
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

# A spreadsheet runs a cell that starts like this as a formula, quoted or not. An apostrophe keeps it text.
_FORMULA = r"'*[=+\-@\t\r]"


def write_csv(table: pa.Table, path: Path | BinaryIO) -> None:
    columns = [
        pc.replace_substring_regex(column, f"^({_FORMULA})", r"'\1")
        if pa.types.is_string(column.type)
        else column
        for column in table.columns
    ]
    options = pyarrow.csv.WriteOptions(quoting_header="none")
    pyarrow.csv.write_csv(pa.table(columns, table.column_names), path, options)


def unescape_cell(text: str) -> str:
    """Undoes what `write_csv` did to a cell."""
    return text[1:] if re.match(f"'{_FORMULA}", text) else text
