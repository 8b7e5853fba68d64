"""Writing one space of a dataset as .npy, Parquet or a clip-retrieval folder."""

import json
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embedstore.arrays import blocks_of, unit_length
from embedstore.errors import InputError
from embedstore.exchange.vector_files import keys_file
from embedstore.io.outputs import check_output_file, check_output_folder, output_file, output_folder
from embedstore.io.tables import write_csv
from embedstore.sources.fetching import FETCHED_COLUMNS
from embedstore.spaces import Space
from embedstore.store.datasets import Dataset
from embedstore.store.vectors import Vectors

PARTITION_ROWS = 1_000_000
FOLDER_KIND = "clip-retrieval"


def check_export_path(out: Path) -> list[Path]:
    """What an export to `out` writes. A .npy file has no room for keys, so they go beside it."""
    if _is_folder(out):
        check_output_folder(out, FOLDER_KIND)
        return [out]
    if out.suffix.lower() not in (".parquet", ".npy"):
        raise InputError(
            f"--out must end in .parquet or .npy, or be a folder for clip-retrieval; {out} is neither."
        )
    paths = [out, keys_file(out)] if out.suffix.lower() == ".npy" else [out]
    for path in paths:
        check_output_file(path)
    return paths


def export_vectors(dataset: Dataset, space: Space, out: Path) -> list[Path]:
    paths = check_export_path(out)
    vectors = dataset.vectors(space, checked=True)  # no checksum follows them out
    if _is_folder(out):
        with output_folder(out, FOLDER_KIND) as folder:
            _write_clip_retrieval(_described(dataset), vectors, folder)
        return paths
    with output_file(out) as draft:
        if out.suffix.lower() == ".parquet":
            _write_parquet(_described(dataset), vectors, draft)
        else:
            _write_npy(vectors, range(len(vectors)), vectors.dtype, draft)
            with output_file(paths[1]) as keys_draft:
                write_csv(pa.table({"key": dataset.column("key")}), keys_draft)
    return paths


def _is_folder(out: Path) -> bool:
    return out.suffix.lower() not in (".parquet", ".npy") and (not out.suffix or out.is_dir())


def _described(dataset: Dataset) -> pa.Table:
    """The keys, and those of label, caption and the user's columns that hold anything."""
    columns = {name: dataset.column(name) for name in dataset.schema.names if name not in FETCHED_COLUMNS}
    return pa.table({name: column for name, column in columns.items() if column.null_count < len(column)})


def _write_npy(
    vectors: Vectors,
    rows: range,
    dtype: np.dtype,
    path: Path,
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> None:
    with path.open("wb") as file:
        header = {"descr": dtype.str, "fortran_order": False, "shape": (len(rows), *vectors.shape[1:])}
        np.lib.format.write_array_header_1_0(file, header)
        for block in blocks_of(vectors, rows):
            file.write(np.ascontiguousarray(convert(vectors[block]), dtype).data)


def _write_parquet(table: pa.Table, vectors: Vectors, path: Path) -> None:
    # Many Parquet readers lack float16, and widening it loses nothing.
    dtype, width = np.promote_types(vectors.dtype, np.float32), math.prod(vectors.shape[1:])
    field = pa.field("embedding", pa.list_(pa.from_numpy_dtype(dtype), width))
    about = {"embedstore": json.dumps(vectors.space.to_json() | {"folder": None})}
    with pq.ParquetWriter(
        path, table.schema.insert(1, field).with_metadata(about), use_dictionary=False
    ) as file:
        for block in blocks_of(vectors):
            embeddings = pa.FixedSizeListArray.from_arrays(vectors[block].astype(dtype).ravel(), width)
            file.write_table(table[block].add_column(1, field, embeddings))


def _write_clip_retrieval(table: pa.Table, vectors: Vectors, folder: Path) -> None:
    if vectors.ndim != 2:
        raise InputError(
            f"Rows of '{vectors.space.name}' are not single vectors; export them to a .npy file."
        )
    renamed = {"key": "image_path", "image_path": "source_image_path"}
    table = table.rename_columns([renamed.get(name, name) for name in table.column_names])
    starts = range(0, len(vectors), PARTITION_ROWS)
    (folder / "img_emb").mkdir()
    (folder / "metadata").mkdir()
    for number, start in enumerate(starts):
        partition, rows = (
            str(number).zfill(len(str(len(starts)))),
            range(len(vectors))[start:][:PARTITION_ROWS],
        )
        _write_npy(
            vectors, rows, np.dtype("<f2"), folder / "img_emb" / f"img_emb_{partition}.npy", unit_length
        )
        pq.write_table(table[rows.start : rows.stop], folder / "metadata" / f"metadata_{partition}.parquet")
