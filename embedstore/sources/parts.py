"""A part of a source: an archive, a Parquet file or a run of loose files. It is scanned as a whole."""

import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.io.files import printable
from embedstore.sources.rows import (
    LOCATION,
    SCHEMA,
    common_schema,
    conform,
    from_records,
    made_unique,
    stack,
    user_columns,
)
from embedstore.store.keys import HASH_TYPE

MAX_FILE_BYTES = 512 * 2**20
MAX_SIDECAR_BYTES = 2**20
MAX_SIDECAR_COLUMNS = 200
BLOCK_ROWS = 4096
IMAGE_SUFFIXES = frozenset({
    "jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "gif", "bmp", "webp", "avif", "avifs",
    "heic", "heif", "hif", "tif", "tiff", "jp2", "pbm", "pgm", "ppm", "pnm",
})  # fmt: skip
SIDECAR_SUFFIXES = ("txt", "cls", "json")

_MEMBER_SCHEMA = pa.schema(
    [("key", pa.string()), ("hash", HASH_TYPE), *LOCATION, ("stamp", pa.string()), ("failure", pa.string())]
)
_SIDECAR_SCHEMA = pa.schema({"stem": pa.string(), "suffix": pa.string(), "text": pa.string()})


def suffix_of(path: str) -> str:
    _, dot, suffix = path.rpartition(".")
    return suffix.lower() if dot else ""


class Image(NamedTuple):
    """An image in a part. It has its `data`, a `hash` that is known already, or a `failure`."""

    name: str
    path: str
    offset: int | None = None
    length: int | None = None
    packing: str | None = None
    data: bytes | None = None
    hash: bytes | None = None
    stamp: str | None = None
    failure: str | None = None
    may_pass: bool = False  # whether the failure is one of I/O, and worth another try


class Sidecar(NamedTuple):
    """A caption, class or JSON record for the image of the same stem. No `data`: it could not be read."""

    name: str
    data: bytes | None


class Part(ABC):
    """`id` is stable within the source. `prefix` goes in front of its images' names to make keys."""

    id: str
    prefix = ""
    folders_are_labels = True

    @abstractmethod
    def size(self) -> tuple[int, int]:
        """The number of images known to be here, and the bytes that hold an unknown number."""

    @abstractmethod
    def stamps(self) -> list[str]:
        """While these stay the same, and none is empty, so does the result of a scan."""

    @abstractmethod
    def members(self, stamps: list[str], earlier: pa.Table | None) -> Iterator[Image | Sidecar]:
        """Reads the part. `earlier` is the table of the scan before, if there was one."""

    def columns(self) -> pa.Table | None:
        """The user's columns, with a row for each image that `members` gave."""
        return None


class Scan:
    """Iterating reads a part and yields each image that was read, hashed. `table` then describes all."""

    def __init__(self, part: Part, stamps: list[str], earlier: pa.Table | None) -> None:
        self._part, self._members = part, part.members(stamps, earlier)
        self._images, self._sidecars = _Collector(_MEMBER_SCHEMA), _Collector(_SIDECAR_SCHEMA)
        self.is_final = all(stamps)

    def __iter__(self) -> Iterator[Image]:
        for member in self._members:
            name = printable(member.name)
            if isinstance(member, Sidecar):
                self.is_final &= member.data is not None
                text = (member.data or b"").decode("utf-8-sig", "replace").strip()
                self._sidecars.add((name.rpartition(".")[0], suffix_of(name), text))
                continue
            digest = member.hash or (None if member.data is None else hashlib.sha256(member.data).digest())
            location = os.fsencode(member.path), member.offset, member.length, member.packing
            self._images.add((name, digest, *location, member.stamp, member.failure))
            self.is_final &= not member.may_pass
            if member.data is not None:
                yield member._replace(hash=digest)

    def table(self) -> pa.Table:
        images = self._images.table()
        names = images["key"]
        columns = dict(zip(images.column_names, images.columns, strict=True))
        for given in (self._part.columns(), _sidecar_columns(names, self._sidecars.table())):
            if given is not None:
                columns = dict(zip(given.column_names, given.columns, strict=True)) | columns
        # img2dataset's folders are its shards.
        if self._part.folders_are_labels and "label" not in columns and not {"url", "status"} <= set(columns):
            columns["label"] = pc.struct_field(pc.extract_regex(names, r"(?P<folder>[^/]+)/[^/]*$"), 0)
        keys = pc.binary_join_element_wise(printable(self._part.prefix), made_unique(names), "")
        table = pa.table(columns | {"key": keys})
        return conform(table, common_schema([SCHEMA, table.schema]))


class _Collector:
    """Gathers rows into Arrow, so that a tar of millions does not become millions of Python objects."""

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema
        self._rows: list[tuple[Any, ...]] = []
        self._blocks = [schema.empty_table()]

    def add(self, row: tuple[Any, ...]) -> None:
        self._rows.append(row)
        if len(self._rows) == BLOCK_ROWS:
            self._convert()

    def table(self) -> pa.Table:
        self._convert()
        return pa.concat_tables(self._blocks)

    def _convert(self) -> None:
        if self._rows:
            self._blocks.append(pa.table(list(zip(*self._rows, strict=True)), schema=self._schema))
            self._rows = []


def _sidecar_columns(names: pa.ChunkedArray, sidecars: pa.Table) -> pa.Table | None:
    if not len(sidecars) or not len(names):
        return None
    # a.b.jpg goes with a.b.txt, or else, by WebDataset's rule of the first dot, with a.txt.
    stems = [pc.replace_substring_regex(names, ending, "") for ending in (r"\.[^./]*$", r"\.[^/]*$")]
    texts = {}
    for suffix in SIDECAR_SUFFIXES:
        found = sidecars.filter(pc.equal(sidecars["suffix"], suffix))
        rows = pc.coalesce(*(pc.index_in(stem, found["stem"].combine_chunks()) for stem in stems))
        texts[suffix] = found["text"].take(rows)
    blocks = pa.table(texts).to_batches(BLOCK_ROWS)
    table = stack([_describe(block.to_pylist()) for block in blocks if len(block)])
    return table.select([name for name in table.column_names if table[name].null_count < len(table)])


def _describe(samples: list[dict[str, str | None]]) -> pa.Table:
    records = [_json_record(sample["json"]) for sample in samples]
    if len({name for record in records for name in record}) > MAX_SIDECAR_COLUMNS:
        records = [{"json": sample["json"]} for sample in samples]
    for record, sample in zip(records, samples, strict=True):
        record.setdefault("json", None)  # so that a block with no sidecars still has its rows
        record |= {
            name: sample[suffix] for name, suffix in (("caption", "txt"), ("label", "cls")) if sample[suffix]
        }
    return user_columns(from_records(records))


def _json_record(text: str | None) -> dict[str, Any]:
    try:
        record = json.loads(text or "{}")
    except (ValueError, RecursionError):
        record = None
    return record if isinstance(record, dict) else {"json": text}
