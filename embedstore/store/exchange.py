"""Moving vectors into and out of a store."""

import hashlib
import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embedstore.arrays import Rows, finite_rows
from embedstore.errors import InputError
from embedstore.outputs import check_output_file, output_file
from embedstore.progress import OnProgress, Progress
from embedstore.spaces import Space
from embedstore.store.datasets import SCHEMA, Dataset, check_name, find_dataset, save_dataset
from embedstore.store.keys import Keys, items_from_digests, items_to_arrow
from embedstore.store.layout import Layout
from embedstore.store.segments import SpaceFolder
from embedstore.store.vectors import Snapshot, Vectors
from embedstore.store.writer import Writer
from embedstore.tables import write_csv

BLOCK_VALUES = 2**24


def import_npy(layout: Layout, file: Path, name: str, space_name: str, on_progress: OnProgress) -> Dataset:
    if not space_name.strip():
        raise InputError("The space needs a name, such as that of the model that made the vectors.")
    array = _open_npy(file)
    space = Space(space_name, array.shape[1:], dtype=array.dtype.name, imported_as=space_name)
    _joinable(layout, check_name(name), space, len(array))

    # Nothing is written until the whole file has passed.
    keys = Keys.of(_imported_ids(name, len(array)))
    folder = SpaceFolder(layout, space)
    snapshot, checksum = Snapshot(folder), hashlib.sha256()
    present = snapshot.holds(keys)
    for block in _blocks(array):
        rows, held = np.ascontiguousarray(array[block], space.dtype), present[block]
        finite = finite_rows(rows)
        if not finite.all():
            raise InputError(
                f"Row {block.start + finite.argmin()} of {file} holds NaN or infinity; remove it."
            )
        if not np.array_equal(snapshot.vectors(keys[block][held])[:], rows[held]):
            raise _taken(name, space)
        checksum.update(rows.data)

    with Writer(folder) as writer:
        for block in _blocks(array):
            writer.add(keys[block][~present[block]], array[block][~present[block]])
            on_progress(Progress("Importing", block.stop, len(array)))

    columns = [pa.array(np.arange(len(keys))).cast(pa.string()), items_to_arrow(keys.items)]
    table = pa.table([*columns, pa.nulls(len(keys)), pa.nulls(len(keys))], schema=SCHEMA)
    while True:
        earlier = _joinable(layout, name, space, len(array))
        spaces = list(dict.fromkeys([*(earlier.spaces if earlier else ()), space]))
        checksums = dict(earlier.checksums if earlier else {})
        if checksums.setdefault(space.id, checksum.hexdigest()) != checksum.hexdigest():
            raise _taken(name, space)
        if dataset := save_dataset(
            layout, name, table, after=earlier, source=None, spaces=spaces, checksums=checksums
        ):
            return dataset


def _joinable(layout: Layout, name: str, space: Space, n_rows: int) -> Dataset | None:
    """The dataset of that name, if there is one. It must have room for this space."""
    earlier = find_dataset(layout, name)
    if earlier and (earlier.source or len(earlier) != n_rows):
        held = (
            f"the images of {earlier.source}" if earlier.source else f"{len(earlier):,} rows, not {n_rows:,}"
        )
        raise InputError(f"The dataset '{name}' holds {held}; choose another --name.")
    if earlier and any(other.name == space.name and other != space for other in earlier.spaces):
        raise _taken(name, space)
    return earlier


def _taken(name: str, space: Space) -> InputError:
    return InputError(
        f"An earlier import, finished or not, put other vectors under '{name}' and '{space.name}'; "
        "choose another --name or --space."
    )


def check_export_path(out: Path) -> list[Path]:
    """The files that an export to `out` writes. A .npy file has no room for keys, so they go beside it."""
    if out.suffix.lower() not in (".parquet", ".npy"):
        raise InputError(f"--out must end in .parquet or .npy, and {out} does not.")
    paths = [out, out.with_suffix(".keys.csv")] if out.suffix.lower() == ".npy" else [out]
    for path in paths:
        check_output_file(path)
    return paths


def export_vectors(dataset: Dataset, space: Space, out: Path) -> list[Path]:
    paths = check_export_path(out)
    vectors = dataset.vectors(space)
    with output_file(out) as draft:
        if out.suffix.lower() == ".parquet":
            _write_parquet(dataset.table["key"], vectors, draft)
        else:
            _write_npy(vectors, draft)
            with output_file(paths[1]) as keys_draft:
                write_csv(dataset.table.select(["key"]), keys_draft)
    return paths


def _open_npy(file: Path) -> np.ndarray:
    if not file.is_file():
        raise InputError(f"{file} is not a file; give a .npy array with one row per image.")
    try:
        array = np.lib.format.open_memmap(file, mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(
            f"{file} is not a whole .npy array of numbers ({error}); save it with numpy.save."
        ) from error
    if array.ndim < 2 or array.size == 0:
        raise InputError(f"{file} has shape {array.shape}; it needs one row of values per image.")
    if array.dtype.name not in ("float16", "float32", "float64"):
        raise InputError(f"{file} holds {array.dtype} values; convert them to float16, float32 or float64.")
    return array


def _imported_ids(name: str, n_rows: int) -> np.ndarray:
    """Imported rows have no bytes to hash, so their ids come from the dataset's name and the row number."""
    items = items_from_digests([hashlib.sha256(f"import:{name}".encode()).digest()]).repeat(n_rows, axis=0)
    items[:, 0] ^= np.arange(n_rows, dtype=np.uint64)
    return items


def _blocks(array: Rows) -> Iterator[slice]:
    step = max(1, BLOCK_VALUES // math.prod(array.shape[1:]))
    return (slice(start, min(start + step, len(array))) for start in range(0, len(array), step))


def _write_npy(vectors: Vectors, path: Path) -> None:
    with path.open("wb") as file:
        header = {"descr": vectors.dtype.str, "fortran_order": False, "shape": vectors.shape}
        np.lib.format.write_array_header_1_0(file, header)
        for block in _blocks(vectors):
            file.write(vectors[block].data)


def _write_parquet(keys: pa.ChunkedArray, vectors: Vectors, path: Path) -> None:
    # Many Parquet readers lack float16, and widening it loses nothing.
    dtype, width = np.promote_types(vectors.dtype, np.float32), math.prod(vectors.shape[1:])
    schema = pa.schema(
        {"key": pa.string(), "embedding": pa.list_(pa.from_numpy_dtype(dtype), width)},
        metadata={"embedstore": json.dumps(vectors.space.to_json() | {"folder": None})},
    )
    with pq.ParquetWriter(path, schema, use_dictionary=False) as file:
        for block in _blocks(vectors):
            embeddings = pa.FixedSizeListArray.from_arrays(vectors[block].astype(dtype).ravel(), width)
            file.write_table(pa.table([keys[block], embeddings], schema=schema))
