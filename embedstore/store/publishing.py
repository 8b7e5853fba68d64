"""Adding a version to a dataset."""

import hashlib
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embedstore.sources.rows import Failure
from embedstore.spaces import Space
from embedstore.store.checksums import checksum_of
from embedstore.store.datasets import BLOCK_ROWS, Dataset, TableFile, latest_name, version_name
from embedstore.store.keys import HASH_TYPE, items_from_arrow
from embedstore.store.layout import Layout
from embedstore.store.shelf import naming_a_full_disk

_FAILURE_SCHEMA = pa.schema(
    {"key": pa.string(), "reason": pa.string(), "space": pa.string(), "hash": HASH_TYPE}
)


@dataclass(frozen=True)
class Draft:
    """A version's tables, in temporary files."""

    rows: int
    fingerprint: str
    paths: dict[str, Path]

    def item_blocks(self) -> Iterator[np.ndarray]:
        with pq.ParquetFile(self.paths["rows"], pre_buffer=False) as file:
            for batch in file.iter_batches(BLOCK_ROWS, columns=["hash"]):
                yield items_from_arrow(pa.table(batch)["hash"])


@contextmanager
def drafted(
    schema: pa.Schema, blocks: Iterable[pa.Table], failures: Sequence[Failure] = ()
) -> Iterator[Draft]:
    """Writes the rows a block at a time. `failures` is read afterwards, so it may grow until then."""
    with tempfile.TemporaryDirectory(prefix="embedstore-") as folder:
        paths, rows = {"rows": Path(folder, "rows.parquet")}, 0
        digests = [
            hashlib.sha256() for _ in range(3)
        ]  # one a stream, so that the blocks' sizes do not matter
        with naming_a_full_disk(Path(folder).parent):
            with _writer(paths["rows"], schema) as file:
                for block in filter(len, blocks):
                    file.write_table(block, BLOCK_ROWS)
                    rows += len(block)
                    keys = pa.LargeListArray.from_arrays([0, len(block)], block["key"].combine_chunks())
                    digests[0].update(items_from_arrow(block["hash"]).data)
                    digests[1].update(pc.binary_length(block["key"]).to_numpy().astype("<i4").data)
                    digests[2].update(pc.binary_join(keys, "")[0].as_buffer())
            if failures:
                paths["failures"] = Path(folder, "failures.parquet")
                with _writer(paths["failures"], _FAILURE_SCHEMA) as file:
                    file.write_table(pa.table(list(zip(*failures, strict=True)), schema=_FAILURE_SCHEMA))
        yield Draft(rows, hashlib.sha256(b"".join(d.digest() for d in digests)).hexdigest()[:16], paths)


def publish_draft(
    layout: Layout,
    name: str,
    draft: Draft,
    *,
    after: Dataset | None,
    source: str | None,
    root: str | None,
    spaces: Sequence[Space],
    complete: bool = True,
    imports: dict[str, str] | None = None,
    selected_from: str | None = None,
) -> Dataset | None:
    """Like `publish`. A table that `after` has already is not stored again."""
    files: dict[str, TableFile] = {}
    stored = []
    for role, path in draft.paths.items():
        checksum = checksum_of(path)
        if after is not None and role in after.files and after.files[role]["checksum"] == checksum:
            files[role] = after.files[role]
            continue
        files[role] = {"name": f"{role}-{secrets.token_hex(8)}.parquet", "checksum": checksum}
        stored.append(f"datasets/{name}/{files[role]['name']}")
        layout.create()
        with layout.shelf.staged(stored[-1]) as target:
            shutil.copyfile(path, target)
    dataset = Dataset(
        layout,
        name,
        0,
        draft.rows,
        source,
        root,
        tuple(spaces),
        complete,
        draft.fingerprint,
        imports or {},
        files,
        selected_from,
    )
    published = publish(dataset, after)
    for unused in stored if published is None else ():
        layout.shelf.delete(unused)
    return published


def publish(dataset: Dataset, after: Dataset | None) -> Dataset | None:
    """Adds the version that follows `after`, unless that says the same.

    None means that another writer added it first: look at theirs and try again.
    """
    if after is not None and after.to_json() == dataset.to_json():
        return after
    version = 1 if after is None else after.version + 1
    if not dataset.layout.write_record(version_name(dataset.name, version), dataset.to_json()):
        return None
    note = {"version": version, "imported": dataset.is_imported}
    dataset.layout.write_record(latest_name(dataset.name), note, replace=True)
    return replace(dataset, version=version)


def _writer(path: Path, schema: pa.Schema) -> pq.ParquetWriter:
    return pq.ParquetWriter(path, schema, compression="zstd", write_page_checksum=True)
