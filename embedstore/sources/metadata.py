"""The metadata files of a Hugging Face imagefolder, joined to images by name."""

import posixpath

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import InputError
from embedstore.sources.lists import NAME_HEADINGS, read_list
from embedstore.sources.rows import Failure

_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_HEADINGS = [{"filename"}, {"imagefilename"}, *NAME_HEADINGS]

UNJOINABLE = "no column of it names the images, so its labels are not used (call that one file_name)"


def is_metadata(path: str) -> bool:
    return posixpath.basename(path).lower() in _FILES


def read_metadata(address: str, size: int, folder: str, data: bytes | None = None) -> pa.Table | None:
    """The user's columns, and each image's `path` with `folder` in front. None if no column names images."""
    listed = read_list(address, size, _HEADINGS, data)
    if listed is None:
        return None
    paths = [posixpath.normpath(posixpath.join(folder, path)) for path in listed.paths.to_pylist()]
    columns = dict(zip(listed.columns.column_names, listed.columns.columns, strict=True))
    table = pa.table(columns | {"path": comparable(pa.array(paths, pa.string()))})
    counts = pc.value_counts(table["path"])
    if len(repeated := counts.filter(pc.greater(counts.field("counts"), 1))):
        raise InputError(f"{address} has more than one row for {repeated[0]['values']}; keep one of them.")
    return table


def rows_for(names: pa.ChunkedArray, metadata: pa.Table) -> pa.Table:
    return metadata.take(pc.index_in(comparable(names), metadata["path"].combine_chunks())).drop_columns(
        "path"
    )


def without(paths: pa.ChunkedArray, names: pa.ChunkedArray) -> pa.ChunkedArray:
    return paths.filter(pc.invert(pc.is_in(paths, comparable(names).combine_chunks())))


def no_such_images(paths: pa.ChunkedArray) -> list[Failure]:
    return [
        Failure(path, "a metadata file names it, and there is no such image") for path in paths.to_pylist()
    ]


def comparable(names: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Systems differ in how they spell accents."""
    return pc.utf8_normalize(names, "NFD")
