"""The SHA-256 of each file in a folder, without reading those that have not changed."""

import hashlib
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from embedstore.files import content_id, published
from embedstore.images.decoding import UnreadableImageError
from embedstore.images.folder import Failure, ImageFile, read_file
from embedstore.parallel import usable_cores
from embedstore.store.keys import HASH_TYPE
from embedstore.store.layout import Layout

# A file's clock ticks coarsely, so one written this recently could change again and keep its stamp.
SETTLE_NS = 2 * 10**9
MAX_READERS = 16

_SCHEMA = pa.schema({"path": pa.binary(), "stamp": pa.string(), "hash": HASH_TYPE})


class FolderHashes:
    """Make one before listing the folder. What it remembers is only a shortcut, and is safe to lose."""

    def __init__(self, layout: Layout, folder: Path) -> None:
        self._layout, self._folder = layout, folder
        self._path = layout.hashes / f"{content_id(str(folder))}.parquet"
        self._settled_before = time.time_ns() - SETTLE_NS
        self._remembered = self._load()
        self._learned: dict[tuple[bytes, str], bytes] = {}

    def of(self, files: Sequence[ImageFile]) -> list[bytes | Failure]:
        hashes = {file: self._remembered.get(_identity(file)) for file in files}
        unknown = [file for file in files if hashes[file] is None]
        with ThreadPoolExecutor(min(usable_cores(), MAX_READERS), "hash") as readers:
            read = dict(zip(unknown, readers.map(self._read, unknown), strict=True))
        return [hashes[file] or read[file] for file in files]

    def save(self, listed: Sequence[ImageFile]) -> None:
        if not self._learned:
            return
        known = self._remembered | self._learned
        rows = [(*identity, known[identity]) for identity in map(_identity, listed) if identity in known]
        self._layout.create()
        with published(self._path, replace=True) as draft:
            table = pa.table(list(zip(*rows, strict=True)), schema=_SCHEMA)
            pq.write_table(table, draft, compression="zstd", write_page_checksum=True)

    def _read(self, file: ImageFile) -> bytes | Failure:
        try:
            digest = hashlib.sha256(read_file(self._folder / file.path)).digest()
        except UnreadableImageError as error:
            return Failure(file.key, str(error))
        if file.changed_ns < self._settled_before:
            self._learned[_identity(file)] = digest
        return digest

    def _load(self) -> dict[tuple[bytes, str], bytes]:
        try:
            with pq.ParquetFile(self._path, page_checksum_verification=True) as file:
                paths, stamps, hashes = file.read().to_pydict().values()
        except (OSError, pa.ArrowException):
            return {}
        return dict(zip(zip(paths, stamps, strict=True), hashes, strict=True))


def _identity(file: ImageFile) -> tuple[bytes, str]:
    return os.fsencode(file.path), file.stamp
