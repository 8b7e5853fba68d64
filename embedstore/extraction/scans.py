"""What each part of a source held when it was last read, so that an unchanged one is not read again.

Scans are only a shortcut, and are safe to lose. They are also how shards learn of each other's rows.
"""

import hashlib
import io

import pyarrow as pa
import pyarrow.parquet as pq

from embedstore.io.files import content_id
from embedstore.sources.parts import Part
from embedstore.store.layout import Layout

_STAMP, _RULES = b"stamp", b"rules"
_CURRENT_RULES = b"2"  # raise it when the same files come to give other rows


def scans_folder(source: str) -> str:
    return f"scans/{content_id(source)}"


class Scans:
    """Sees the scans that were there when it was made."""

    def __init__(self, layout: Layout, source: str) -> None:
        self._layout, self._folder = layout, scans_folder(source)
        self._files = layout.shelf.files(self._folder)

    def read(self, part: Part, columns: list[str] | None = None) -> pa.Table | None:
        try:
            with self._open(part) as file:
                return file.read(columns, use_threads=False)
        except (FileNotFoundError, pa.ArrowException):
            return None
        except OSError as error:
            if error.errno is None:  # how Arrow reports a failed checksum
                return None
            raise

    def schema(self, part: Part) -> pa.Schema | None:
        try:
            with self._open(part) as file:
                return file.schema_arrow
        except (OSError, pa.ArrowException):
            return None

    def save(self, part: Part, table: pa.Table, stamps: list[str] | None, earlier: pa.Table | None) -> None:
        """Without `stamps`, the next run reads the part again."""
        table = table.replace_schema_metadata(
            {_STAMP: _digest(stamps) if stamps else b"", _RULES: _CURRENT_RULES}
        )
        if earlier is None or not table.equals(earlier) or table.schema.metadata != earlier.schema.metadata:
            pq.write_table(table, buffer := io.BytesIO(), compression="zstd", write_page_checksum=True)
            self._layout.create()
            self._layout.shelf.write(self._name(part), buffer.getvalue(), replace=True)

    def keep_only(self, parts: list[Part]) -> None:
        for name in self._files.keys() - set(map(self._name, parts)):
            if name.endswith(".parquet"):
                self._layout.shelf.delete(name)

    def _open(self, part: Part) -> pq.ParquetFile:
        name = self._name(part)
        if name not in self._files:
            raise FileNotFoundError(name)
        path = self._layout.shelf.local(name, self._files[name].tag)
        return pq.ParquetFile(path, page_checksum_verification=True, pre_buffer=False)

    def _name(self, part: Part) -> str:
        return f"{self._folder}/{content_id(part.id)}.parquet"


def is_current(scan: pa.Table, stamps: list[str]) -> bool:
    notes = scan.schema.metadata or {}
    return notes.get(_RULES) == _CURRENT_RULES and notes.get(_STAMP) == _digest(stamps)


def is_outdated(scan: pa.Table, part: Part) -> bool:
    """A scan without stamps, or by older rules, stands until the shard that owns it has made another."""
    stamp = (scan.schema.metadata or {}).get(_STAMP)
    return bool(stamp) and stamp != _digest(part.stamps())


def _digest(stamps: list[str]) -> bytes:
    return hashlib.sha256("\n".join(stamps).encode()).hexdigest().encode()
