"""Parquet files with the images' bytes in a column, as Hugging Face and img2dataset write them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embedstore.errors import InputError
from embedstore.io import places
from embedstore.io.user_tables import check_distinct
from embedstore.sources.containers import Container
from embedstore.sources.parts import IMAGE_SUFFIXES, MAX_FILE_BYTES, Image
from embedstore.sources.rows import cannot_read, row_numbers, text_column, user_columns

PACKING = "parquet:"
BATCH_ROWS = 64

_USUAL_NAMES = {"image", "img", "image_bytes", "image_data", *IMAGE_SUFFIXES}


class ImageParquet(Container):
    """One with no column of images has no members."""

    _given: pa.Table | None = None
    _rows: list[int | None]

    def columns(self, names: pa.ChunkedArray) -> pa.Table | None:
        given, self._given = self._given, None
        return pa.table({}) if given is None else given.take(pa.array(self._rows, pa.int64()))

    def members(self, stamps: list[str], earlier: pa.Table | None) -> Iterator[Any]:
        self._rows = []
        for image in super().members(stamps, earlier):
            self._rows.append(image.offset if isinstance(image, Image) else None)
            yield image

    def _members(self) -> Iterator[Image]:
        with open_parquet(self.address, self.status.size) as file:
            column = image_column(file.schema_arrow, self.address)
            if column is None:
                if others := [field.name for field in file.schema_arrow if _is_bytes(field.type)]:
                    yield self._whole()._replace(failure=f"if '{others[0]}' holds images, call it 'image'")
                return
            table = read_described(file, self.address)
            names = _names(file, table, column)
            self._given = user_columns(table) if table.num_columns else None
            # img2dataset keeps a row for each download that failed. Its other layouts have no file for those.
            statuses = table["status"].to_pylist() if "status" in table.column_names else [None] * len(names)
            batches = file.iter_batches(_batch_rows(file.metadata, column), columns=[column])
            cells = (cell for batch in batches for cell in image_cells(batch))
            for row, (name, status, data) in enumerate(zip(names, statuses, cells, strict=True)):
                image = Image(name, self.path, row, packing=PACKING + column)
                if data is not None and len(data) > MAX_FILE_BYTES:
                    yield image._replace(failure=cannot_read(places.too_large(MAX_FILE_BYTES)))
                elif data is not None:
                    yield image._replace(length=len(data), data=data)
                elif not str(status).startswith("failed"):
                    yield image._replace(failure="its row holds no bytes")


@contextmanager
def open_parquet(address: str, size: int, footer: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
    with (
        places.open_file(address, size) as source,
        pq.ParquetFile(source, metadata=footer, pre_buffer=False) as file,
    ):
        yield file


def image_column(schema: pa.Schema, address: str) -> str | None:
    """The path of the column that holds the images' bytes."""
    structs = [field for field in schema if pa.types.is_struct(field.type) and "bytes" in field.type.names]
    # A column in which no row has bytes may have been given no type.
    paths = {
        f.name: f"{f.name}.bytes"
        for f in structs
        if _is_bytes(f.type["bytes"].type) or pa.types.is_null(f.type["bytes"].type)
    }
    paths |= {f.name: f.name for f in schema if _is_bytes(f.type) and f.name.lower() in _USUAL_NAMES}
    usual = [name for name in paths if name.lower() in _USUAL_NAMES] or list(paths)
    if len(usual) > 1:
        raise InputError(
            f"{address} has images in {' and '.join(usual)}; call one 'image' and rename the rest."
        )
    return paths[usual[0]] if usual else None


def image_cells(columns: pa.RecordBatch | pa.Table) -> list[bytes | None]:
    column = columns.column(0)
    return (pc.struct_field(column, 0) if pa.types.is_struct(column.type) else column).to_pylist()


def read_described(file: pq.ParquetFile, address: str) -> pa.Table:
    """All columns but those of bytes, with Hugging Face's class numbers turned into names."""
    check_distinct(file.schema_arrow.names, address)
    table = file.read([field.name for field in file.schema_arrow if "binary" not in str(field.type)])
    for position, field in enumerate(table.schema):
        if field.type == pa.string_view():  # as Polars writes text; few of Arrow's functions take it
            table = table.set_column(position, field.name, table[position].cast(pa.string()))
    for name, classes in _class_names(file.schema_arrow).items():
        if name in table.column_names and pa.types.is_integer(table[name].type):
            numbers = pc.index_in(table[name].cast(pa.int64()), pa.array(range(len(classes))))  # -1: no label
            table = table.set_column(table.column_names.index(name), name, pa.array(classes).take(numbers))
    return table.replace_schema_metadata()


def _batch_rows(footer: pq.FileMetaData, column: str) -> int:
    """A repeated cell is stored once, so each cell may be as large as its row group's whole column."""
    leaves = [leaf for leaf in range(footer.num_columns) if footer.schema.column(leaf).path == column]
    groups = map(footer.row_group, range(footer.num_row_groups))
    sizes = [group.column(leaf).total_uncompressed_size for group in groups for leaf in leaves]
    return max(1, min(BATCH_ROWS, MAX_FILE_BYTES // max([1, *sizes])))


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            name: list(map(str, feature["names"]))
            for name, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}


def _names(file: pq.ParquetFile, table: pa.Table, column: str) -> list[str]:
    """The name that each image had as a file, or else its row's number."""
    numbers, path = row_numbers(file.metadata.num_rows), column.removesuffix("bytes") + "path"
    if column in IMAGE_SUFFIXES and "key" in table.column_names:
        names = pc.binary_join_element_wise(text_column(table["key"]), column, ".")
    elif any(leaf.path == path for leaf in file.schema):
        names = pc.struct_field(file.read([path]).column(0), 0).cast(pa.string())
    else:
        names = numbers
    return pc.coalesce(names, numbers).to_pylist()


def _is_bytes(kind: pa.DataType) -> bool:
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)
