"""The table in which every source describes its images."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.io.user_tables import LABEL_HEADINGS, heading
from embedstore.store.keys import HASH_TYPE

# An image is `length` bytes at `offset` of the file `path`, or all of that file. `packing` is
# "deflate" for a compressed member, and "parquet:COLUMN" where `offset` is the number of a row.
LOCATION = pa.schema(
    {"path": pa.binary(), "offset": pa.int64(), "length": pa.int64(), "packing": pa.string()}
)
SCHEMA = pa.schema(
    [("key", pa.string()), ("hash", HASH_TYPE), *LOCATION, ("label", pa.string()), ("caption", pa.string())]
)
LABEL_FOLDER = "label_folder"  # the image's folder, if its name may stand in for a label
SCAN_COLUMNS = ("stamp", "failure", LABEL_FOLDER)
BLOCK_ROWS = 4096

CAPTION_HEADINGS = [{"caption"}, {"text", "txt"}]
_RESERVED = {*SCHEMA.names, *SCAN_COLUMNS, "embedding", "view"}
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, UnicodeError, TypeError)


class Failure(NamedTuple):
    """A file that was left out. `space` is set when one space gave it a non-finite vector."""

    key: str
    reason: str
    space: str | None = None
    hash: bytes | None = None


def cannot_read(error: OSError) -> str:
    return f"it cannot be read: {error.strerror or error}"


def user_columns(table: pa.Table, label_headings: list[set[str]] = LABEL_HEADINGS) -> pa.Table:
    """The user's columns, with `label` and `caption` under those names and none under a name of ours."""
    columns = {
        name: column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
    named = {}
    for ours, ranked in (("label", label_headings), ("caption", CAPTION_HEADINGS)):
        plain = [name for name, column in columns.items() if not pa.types.is_nested(column.type)]
        if theirs := next((name for group in ranked for name in plain if heading(name) in group), None):
            text = text_column(columns.pop(theirs))
            named[ours] = pc.if_else(pc.equal(text, ""), None, text)
    for name, column in columns.items():
        while name in _RESERVED or name in named:
            name = f"source_{name}"
        named[name] = column
    return pa.table(named)


def text_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Plain values of any type as text. NaN is a gap."""
    if column.type == pa.uuid():  # a cast would take its 16 bytes for text
        return pa.chunked_array([[value and str(value) for value in column.to_pylist()]], pa.string())
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_null(column, nan_is_null=True), None, column)
    return _as_type(column, pa.string())


def parse_record(text: str, label_headings: list[set[str]] = LABEL_HEADINGS) -> Any:
    """JSON, with an object's label as it was spelt: 1.10 and 1.1 are two classes, and 1.0 is 1."""
    record = json.loads(text)
    if isinstance(record, dict) and float in map(type, record.values()):
        label = next((name for group in label_headings for name in record if heading(name) in group), None)
        if isinstance(record.get(label), float):
            spelt = json.loads(text, parse_float=str, parse_constant=lambda _: "")[label]
            record[label] = re.sub(r"\.0+$", "", spelt) or None
    return record


def from_records(records: Sequence[dict[str, Any]]) -> pa.Table:
    """JSON objects as columns. One whose values are nested or of mixed types holds their JSON."""
    columns = {}
    for name in dict.fromkeys(name for record in records for name in record):
        values = [record.get(name) for record in records]
        try:
            column = None if any(isinstance(value, dict | list) for value in values) else pa.array(values)
        except _CONVERSION_ERRORS:
            column = None
        columns[_as_text(name)] = pa.array(map(_as_text, values), pa.string()) if column is None else column
    return pa.table(columns)


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Room for the columns of all. Where their types cannot be joined, a column is text."""
    types: dict[str, dict[pa.DataType, None]] = {}
    for schema in schemas:
        for field in schema:
            types.setdefault(field.name, {})[field.type] = None
    fields = []
    for name, kinds in types.items():
        try:
            fields += pa.unify_schemas(
                [pa.schema({name: kind}) for kind in kinds], promote_options="permissive"
            )
        except pa.ArrowException:
            fields.append(pa.field(name, pa.string()))
    return pa.schema(fields)


def conform(table: pa.Table, schema: pa.Schema, n_rows: int | None = None) -> pa.Table:
    """`n_rows` is needed if the table may have no columns."""
    held = set(table.column_names)
    columns = [
        _as_type(table[field.name], field.type)
        if field.name in held
        else pa.nulls(n_rows or len(table), field.type)
        for field in schema
    ]
    return pa.table(columns, schema=schema)


def stack(tables: Sequence[pa.Table]) -> pa.Table:
    schema = common_schema(table.schema for table in tables)
    return pa.concat_tables(conform(table, schema) for table in tables)


def made_unique(keys: pa.ChunkedArray) -> pa.ChunkedArray:
    """A key that came before gets #2, #3 and so on."""
    if pc.count_distinct(keys).as_py() == len(keys):
        return keys
    texts, counts = keys.to_pylist(), dict[str, int]()
    taken = set(texts)
    for row, key in enumerate(texts):
        counts[key] = counts.get(key, 0) + 1
        if counts[key] > 1:
            while (numbered := f"{key}#{counts[key]}") in taken:
                counts[key] += 1
            texts[row] = numbered
    return pa.chunked_array([pa.array(texts, pa.string())])


def row_numbers(count: int) -> pa.ChunkedArray:
    return pa.chunked_array([pa.array(np.arange(count)).cast(pa.string())])


def _as_type(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    if column.type == kind:
        return column
    try:
        return column.cast(kind, safe=kind == pa.string())
    except pa.ArrowException:
        return pa.chunked_array([pa.array(map(_as_text, column.to_pylist()), pa.string())])


def _as_text(value: Any) -> Any:
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
