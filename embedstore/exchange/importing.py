"""Taking in vectors that were computed elsewhere."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.arrays import finite_rows
from embedstore.errors import EmbedstoreError, InputError
from embedstore.exchange.vector_files import VectorFile, open_vectors
from embedstore.progress import OnProgress, Progress
from embedstore.spaces import Space
from embedstore.store.datasets import BLOCK_ROWS, Dataset, check_name, find_dataset
from embedstore.store.keys import ItemSet, Keys, items_from_digests, items_to_arrow
from embedstore.store.layout import Layout
from embedstore.store.publishing import drafted, publish_draft
from embedstore.store.segments import SpaceFolder
from embedstore.store.vectors import Snapshot
from embedstore.store.writer import Writer

ATTEMPTS = 3


def import_vectors(
    layout: Layout, path: Path, name: str, space_name: str, column: str | None, on_progress: OnProgress
) -> Dataset:
    if not space_name.strip():
        raise InputError("The space needs a name, such as that of the model that made the vectors.")
    check_name(name)
    file = open_vectors(path, column)
    space = Space(space_name, file.shape, dtype=file.dtype, imported_as=space_name)
    keys, folder = Keys.of(_imported_ids(name, file.table["key"])), SpaceFolder(layout, space)
    for _ in range(ATTEMPTS):
        dataset = _import(folder, path, name, file, keys, on_progress)
        if not dataset.count_missing(space):  # else `rm` took some that this had found there
            return dataset
    raise EmbedstoreError(f"Vectors of {path} keep vanishing from the store; run `embedstore verify`.")


def _import(
    folder: SpaceFolder, path: Path, name: str, file: VectorFile, keys: Keys, on_progress: OnProgress
) -> Dataset:
    layout, space = folder.layout, folder.space
    _joinable(layout, name, space, keys)

    # Nothing is written until the whole file has passed.
    snapshot, checksum = Snapshot(folder), hashlib.sha256()
    present = snapshot.holds(keys)
    for block, rows in _numbered_blocks(file):
        if not (finite := finite_rows(rows)).all():
            raise InputError(
                f"Row {block.start + finite.argmin()} of {path} holds NaN or infinity; remove it."
            )
        if not np.array_equal(snapshot.vectors(keys[block][present[block]])[:], rows[present[block]]):
            raise _taken(name, space)
        checksum.update(rows.data)

    with Writer(folder) as writer:
        for block, rows in _numbered_blocks(file):
            writer.add(keys[block][~present[block]], rows[~present[block]])
            on_progress(Progress("Importing", block.stop, len(keys)))

    while True:
        earlier = _joinable(layout, name, space, keys)
        imports = {space.id: checksum.hexdigest()} | ({} if earlier is None else earlier.imports)
        if imports[space.id] != checksum.hexdigest() and not present.all():  # a racing import got there first
            raise _taken(name, space)
        if (dataset := _record(layout, name, earlier, file, keys, space, imports)) is not None:
            return dataset


def _record(
    layout: Layout,
    name: str,
    earlier: Dataset | None,
    file: VectorFile,
    keys: Keys,
    space: Space,
    imports: dict[str, str],
) -> Dataset | None:
    spaces = list(dict.fromkeys([*(() if earlier is None else earlier.spaces), space]))
    table, whole = file.table.set_column(1, "hash", items_to_arrow(keys.items)), spaces
    if earlier is not None and earlier.complete:
        table = _with_new_columns(earlier.table, table)
    else:
        whole = [s for s in spaces if s == space or Snapshot(SpaceFolder(layout, s)).holds(keys).all()]
    with drafted(table.schema, map(pa.table, table.to_batches(BLOCK_ROWS))) as draft:
        return publish_draft(
            layout, name, draft, after=earlier, source=None, root=None, spaces=whole, imports=imports
        )


def _with_new_columns(held: pa.Table, offered: pa.Table) -> pa.Table:
    """The first import's order stands, and so does each of its columns that holds anything."""
    columns = dict(zip(held.column_names, held.columns, strict=True))
    filled = [{name for name in t.column_names if t[name].null_count < len(t)} for t in (held, offered)]
    if new := [name for name in offered.column_names if name in filled[1] - filled[0]]:
        rows = pc.index_in(held["key"], offered["key"].combine_chunks())
        columns |= {name: offered[name].take(rows) for name in new}
    return pa.table(columns)


def _joinable(layout: Layout, name: str, space: Space, keys: Keys) -> Dataset | None:
    """The dataset of that name, if there is one. It must have these keys, and room for this space."""
    earlier = find_dataset(layout, name)
    if earlier is None:
        return None
    if origin := earlier.source or earlier.selected_from:
        raise InputError(f"The dataset '{name}' holds the images of {origin}; choose another --name.")
    if earlier.complete and len(earlier) != len(keys):
        raise InputError(
            f"The dataset '{name}' holds {len(earlier):,} rows, not {len(keys):,}; choose another --name."
        )
    if not (shared := ItemSet(keys.items).contains(earlier.vector_keys().items)).all():
        key = earlier.column("key")[int(shared.argmin())]
        raise InputError(
            f"The dataset '{name}' has the key '{key}', and this file does not; choose another --name."
        )
    if any(other.name == space.name and other != space for other in earlier.spaces):
        raise _taken(name, space)
    return earlier


def _taken(name: str, space: Space) -> InputError:
    return InputError(
        f"An earlier import, finished or not, put other vectors under '{name}' and '{space.name}'; "
        "choose another --name or --space, or remove it (`embedstore rm --unused` if it never finished)."
    )


def _numbered_blocks(file: VectorFile) -> Iterator[tuple[slice, np.ndarray]]:
    start = 0
    for rows in file.blocks():
        yield slice(start, start + len(rows)), np.ascontiguousarray(rows, file.dtype)
        start += len(rows)


def _imported_ids(name: str, keys: pa.ChunkedArray) -> np.ndarray:
    """Imported rows have no bytes to hash, so their ids come from the dataset's name and their keys."""
    prefix, keys = f"import:{name}/".encode(), keys.cast(pa.binary())
    blocks = (keys[start : start + BLOCK_ROWS].to_pylist() for start in range(0, len(keys), BLOCK_ROWS))
    return np.concatenate(
        [items_from_digests(hashlib.sha256(prefix + key).digest() for key in b) for b in blocks]
    )
