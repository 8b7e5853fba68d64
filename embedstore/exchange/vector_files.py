"""Files of vectors that other tools wrote: .npy, Parquet and clip-retrieval folders."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embedstore.arrays import blocks_of
from embedstore.errors import InputError
from embedstore.io.user_tables import PATH_HEADINGS, Row, check_distinct, find_column, read_rows
from embedstore.sources.rows import (
    SCHEMA,
    common_schema,
    conform,
    made_unique,
    row_numbers,
    stack,
    text_column,
    user_columns,
)
from embedstore.sources.text_tables import text_table, with_numbers

PARQUET_BATCH_ROWS = 8192

_KEY_HEADINGS = [{"key"}, *PATH_HEADINGS, {"id"}]
_FLOATS = ("float16", "float32", "float64")


@dataclass(frozen=True)
class VectorFile:
    """`table` has the keys, and whatever else the file says of each row. `blocks` reads the vectors."""

    table: pa.Table
    shape: tuple[int, ...]
    dtype: str
    blocks: Callable[[], Iterator[np.ndarray]]


def open_vectors(path: Path, column: str | None) -> VectorFile:
    """`column` chooses among a Parquet file's columns, or between img_emb and text_emb."""
    if (path / (column or "img_emb")).is_dir():
        return _clip_retrieval(path, column or "img_emb")
    if files := _listed(path, ".parquet") if path.is_dir() else [path] * (path.suffix.lower() == ".parquet"):
        return _parquet(files, column)
    if not path.is_file():
        raise InputError(
            f"{path} holds no vectors; give a .npy or .parquet file, or a clip-retrieval folder."
        )
    array = _open_npy(path)
    return _from_array(array, _keys_beside(path, len(array)))


def keys_file(npy: Path) -> Path:
    return npy.with_suffix(".keys.csv")


def _listed(folder: Path, suffix: str) -> list[Path]:
    """part-2 comes before part-10."""
    files = folder.glob(f"[!._]*{suffix}")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))


def _keys_beside(path: Path, n_rows: int) -> pa.Table | None:
    if not keys_file(path).is_file():
        return None
    rows = read_rows(keys_file(path), lambda row: "key" in row.headings)
    if (header := next(rows, None)) is None:
        raise InputError(f"{keys_file(path)} needs a `key` column with a row for each of {n_rows:,} vectors.")
    table = text_table(header, rows)
    if len(table) != n_rows:
        raise InputError(
            f"{keys_file(path)} has {len(table):,} rows; it needs a row for each of {n_rows:,} vectors."
        )
    return table.select([column for column, name in enumerate(header.cells) if name])


def _open_npy(file: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(file, mode="r")
    except (ValueError, EOFError, OverflowError, SyntaxError, TokenError, TypeError) as error:
        raise InputError(
            f"{file} is not a whole .npy array of numbers ({error}); save it with numpy.save."
        ) from error
    if array.ndim < 2 or array.size == 0:
        raise InputError(f"{file} has shape {array.shape}; it needs one row of values per image.")
    if array.dtype.name not in _FLOATS:
        raise InputError(f"{file} holds {array.dtype} values; convert them to float16, float32 or float64.")
    return array


def _clip_retrieval(folder: Path, kind: str) -> VectorFile:
    """Its rows align by position only, so each partition must have metadata of the same length."""
    files, tables = _listed(folder / kind, ".npy"), []
    if not files:
        raise InputError(f"{folder / kind} holds no .npy files; check the path.")
    for file in files:
        metadata = folder / "metadata" / f"metadata_{file.stem.rpartition('_')[2]}.parquet"
        with _reading(metadata) as opened:
            tables.append(opened.read())
        array = _open_npy(file)
        if len(array) != len(tables[-1]):
            raise InputError(
                f"{file} has {len(array):,} rows and {metadata} {len(tables[-1]):,}; write them again."
            )
        if array.shape[1:] != _open_npy(files[0]).shape[1:]:
            raise InputError(f"{file} and {files[0]} hold vectors of different widths; import them apart.")
    table, first = stack(tables), _open_npy(files[0])
    dtype = np.result_type(*(_open_npy(file).dtype for file in files)).name
    # Its `key` is a bare WebDataset key at best, which `image_path` repeats.
    described = _described(table, len(table), [{"imagepath"}, *_KEY_HEADINGS])
    return VectorFile(described, first.shape[1:], dtype, lambda: _array_blocks(map(_open_npy, files)))


def _from_array(array: np.ndarray, keys: pa.Table | None) -> VectorFile:
    table = _described(pa.table({}) if keys is None else keys, len(array), _KEY_HEADINGS)
    table = with_numbers(table)
    return VectorFile(table, array.shape[1:], array.dtype.name, lambda: _array_blocks([array]))


def _array_blocks(arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    return (array[block] for array in arrays for block in blocks_of(array))


def _parquet(files: Sequence[Path], chosen: str | None) -> VectorFile:
    tables, n_rows, columns, dtypes = [], 0, {}, []
    for file in files:
        with _reading(file) as opened:
            schema = opened.schema_arrow
            columns[file] = _vector_column(file, schema, chosen)
            dtypes.append(schema.field(columns[file]).type.value_type.to_pandas_dtype())
            tables.append(
                opened.read(
                    [f.name for f in schema if not _is_vectors(f.type) and "binary" not in str(f.type)]
                )
            )
            n_rows += opened.metadata.num_rows

    def cells() -> Iterator[tuple[Path, pa.Array]]:
        for file, column in columns.items():
            with _reading(file) as opened:
                yield from (
                    (file, b[0]) for b in opened.iter_batches(PARQUET_BATCH_ROWS, columns=[column]) if len(b)
                )

    first = next(cells(), None)
    width = first and len(first[1][0].as_py() or ())
    if not width:
        raise InputError(f"{files[0]} holds no vector in its first row; remove empty rows and files.")

    def blocks() -> Iterator[np.ndarray]:
        for file, lists in cells():
            if lists.null_count or not pc.all(pc.equal(pc.list_value_length(lists), width)).as_py():
                raise InputError(
                    f"Not every row of {file} has a vector of {width:,} values; remove the others."
                )
            yield lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, width)

    described = _described(stack(tables), n_rows, _KEY_HEADINGS)
    return VectorFile(described, (width,), np.result_type(*dtypes).name, blocks)


def _vector_column(file: Path, schema: pa.Schema, chosen: str | None) -> str:
    names = [field.name for field in schema if _is_vectors(field.type)]
    if (chosen or "embedding") in names:
        return chosen or "embedding"
    if chosen is None and len(names) == 1:
        return names[0]
    cure = f"choose {' or '.join(names)} with --column" if names else "each row needs a list of floats"
    raise InputError(f"{file} has no column of vectors called '{chosen or 'embedding'}'; {cure}.")


def _is_vectors(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return is_list and pa.types.is_floating(kind.value_type)


def _described(table: pa.Table, n_rows: int, key_headings: list[set[str]]) -> pa.Table:
    """Keys are the file's own, or else row numbers."""
    column = find_column(Row("the vectors' table", table.column_names), key_headings)
    if column is None or pa.types.is_nested(table.column(column).type):
        keys = row_numbers(n_rows)
    else:
        keys, table = text_column(table.column(column)), table.remove_column(column)
    if keys.null_count or len(keys) != n_rows or (table.num_columns and len(table) != n_rows):
        raise InputError(
            "Some of these vectors have no key, or none of the others' columns; give them those."
        )
    given = user_columns(table)
    table = pa.table({"key": made_unique(keys), **dict(zip(given.column_names, given.columns, strict=True))})
    return conform(table, common_schema([SCHEMA, table.schema]))


@contextmanager
def _reading(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(file.absolute(), pre_buffer=False) as opened:
            check_distinct(opened.schema_arrow.names, str(file))
            yield opened
    except (OSError, pa.ArrowException, UnicodeError) as error:
        raise InputError(f"{file} is missing, or is not a readable Parquet file; save it again.") from error
