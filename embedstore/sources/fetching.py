"""Getting an image's bytes back from its source, with one ranged read."""

import bisect
import hashlib
import itertools
import os
import threading
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from embedstore.images.decoding import UnreadableImageError
from embedstore.io import places
from embedstore.sources import parquet
from embedstore.sources.archives import DEFLATE, inflate
from embedstore.sources.parts import MAX_FILE_BYTES
from embedstore.sources.rows import LOCATION, cannot_read

FETCHED_COLUMNS = ["hash", *LOCATION.names]


class Fetcher:
    """Threads may share one. Parquet is read a row group at a time, so ask for rows in their order."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._parquet_turn = threading.Lock()
        self._footer = lru_cache(64)(_read_footer)
        self._row_group = lru_cache(2)(self._read_row_group)

    def address(self, row: dict[str, Any]) -> str:
        return places.join(self._root, os.fsdecode(row["path"]))

    def fetch(self, row: dict[str, Any]) -> bytes:
        """The very bytes that were hashed, or UnreadableImageError. `row` has the FETCHED_COLUMNS."""
        try:
            data = self._read(self.address(row), row["offset"], row["length"], row["packing"])
        except OSError as error:
            raise UnreadableImageError(cannot_read(error)) from error
        except (pa.ArrowException, IndexError):
            data = None
        if data is None or hashlib.sha256(data).digest() != row["hash"]:
            raise UnreadableImageError("the file has changed since it was listed")
        return data

    def _read(self, address: str, offset: int | None, length: int, packing: str | None) -> bytes | None:
        if offset is None:
            return places.read(address, MAX_FILE_BYTES)
        if packing in (None, DEFLATE):
            data = places.read_part(address, offset, length)
            return inflate(data) if packing else data
        assert packing is not None
        with self._parquet_turn:
            starts = self._footer(address)[2]
            group = bisect.bisect_right(starts, offset) - 1
            return self._row_group(address, group, packing.removeprefix(parquet.PACKING))[
                offset - starts[group]
            ]

    def _read_row_group(self, address: str, group: int, column: str) -> list[bytes | None]:
        size, footer, _ = self._footer(address)
        with parquet.open_parquet(address, size, footer) as file:
            return parquet.image_cells(file.read_row_group(group, [column]))


def _read_footer(address: str) -> tuple[int, pq.FileMetaData, list[int]]:
    """The file's size, its footer, and the first row of each row group."""
    size = places.status(address).size
    with parquet.open_parquet(address, size) as file:
        footer = file.metadata
    counts = (footer.row_group(group).num_rows for group in range(footer.num_row_groups - 1))
    return size, footer, list(itertools.accumulate(counts, initial=0))
