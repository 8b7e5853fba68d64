"""A part of a source: an archive, a Parquet file or a run of loose files. It is scanned as a whole."""

import hashlib
import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.io.files import printable
from embedstore.sources.rows import (
    BLOCK_ROWS,
    LABEL_FOLDER,
    LOCATION,
    SCHEMA,
    Failure,
    common_schema,
    conform,
    made_unique,
)
from embedstore.sources.sidecars import SIDECAR_SCHEMA, join_sidecars, sample_of, sidecar_text
from embedstore.store.keys import HASH_TYPE

GUESSED_IMAGE_BYTES = 100_000  # for progress through an archive that has not been counted
MAX_FILE_BYTES = 512 * 2**20
IMAGE_SUFFIXES = frozenset({
    "jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "gif", "bmp", "webp", "avif", "avifs",
    "heic", "heif", "hif", "tif", "tiff", "jp2", "pbm", "pgm", "ppm", "pnm",
})  # fmt: skip

_MEMBER_SCHEMA = pa.schema(
    [("key", pa.string()), ("hash", HASH_TYPE), *LOCATION, ("stamp", pa.string()), ("failure", pa.string())]
)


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
    """A caption, class or JSON record for the image of the same stem. It has `data` or a `failure`."""

    name: str
    data: bytes | None
    failure: str | None = None
    may_pass: bool = False


class Part(ABC):
    """`id` is stable within the source. `prefix` goes in front of its images' names to make keys."""

    id: str
    prefix = ""

    @abstractmethod
    def size(self) -> tuple[int, int]:
        """The number of images known to be here, and the bytes that hold an unknown number."""

    @abstractmethod
    def stamps(self) -> list[str]:
        """While these stay the same, and none is empty, so does the result of a scan."""

    @abstractmethod
    def members(self, stamps: list[str], earlier: pa.Table | None) -> Iterator[Image | Sidecar]:
        """Reads the part. `earlier` is the table of the scan before, if there was one."""

    def columns(self, names: pa.ChunkedArray) -> pa.Table | None:
        """The user's columns for the images that `members` gave. Only without any are folders labels."""
        return None

    def absent(self, names: pa.ChunkedArray) -> list[Failure]:
        """The images that the part's own metadata names, and `members` did not give. Ask before `columns`."""
        return []


class Scan:
    """Iterating reads a part and yields each image that was read, hashed. `table` then describes all."""

    def __init__(self, part: Part, stamps: list[str], earlier: pa.Table | None) -> None:
        self._part, self._members = part, part.members(stamps, earlier)
        self._images, self._sidecars = _Collector(_MEMBER_SCHEMA), _Collector(SIDECAR_SCHEMA)
        self._samples = array("q")
        self.is_final = all(stamps)

    def __iter__(self) -> Iterator[Image]:
        sample, stem, taken = 0, "", set[str]()
        for member in self._members:
            name = printable(member.name)
            if name in taken or sample_of(name) != stem:  # a sample is a run of members, as in WebDataset
                sample, stem, taken = sample + 1, sample_of(name), set()
            taken.add(name)
            self.is_final &= not member.may_pass
            if isinstance(member, Sidecar):
                suffix, data = suffix_of(name), member.data
                text, failure = (None, member.failure) if data is None else sidecar_text(suffix, data)
                self._sidecars.add((name.rpartition(".")[0], suffix, text, name, failure, sample))
                continue
            digest = member.hash or (None if member.data is None else hashlib.sha256(member.data).digest())
            location = os.fsencode(member.path), member.offset, member.length, member.packing
            self._images.add((name, digest, *location, member.stamp, member.failure))
            self._samples.append(sample)
            if member.data is not None:
                yield member._replace(hash=digest)

    def table(self) -> pa.Table:
        images = self._images.table()
        names = images["key"]
        columns = dict(zip(images.column_names, images.columns, strict=True))
        sidecars = join_sidecars(names, self._samples, self._sidecars.table())
        failures = sidecars.failures + self._part.absent(names)
        described = self._part.columns(names)
        for given in (described, sidecars.columns):
            if given is not None:
                columns = dict(zip(given.column_names, given.columns, strict=True)) | columns
        if described is None and not {"url", "status"} <= set(columns):  # img2dataset's folders are shards
            folders = pc.struct_field(pc.extract_regex(names, r"(?s)^(?P<folder>.*[^/])/[^/]*$"), 0)
            lost = pc.and_(sidecars.label_lost, columns.get("label", pa.nulls(len(names))).is_null())
            columns[LABEL_FOLDER] = pc.if_else(lost, None, folders)
        table = pa.table(columns)
        if failures:
            skipped = pa.Table.from_pylist([{"key": f.key, "failure": f.reason} for f in failures])
            table = pa.concat_tables([table, conform(skipped, table.schema)])
        keys = pc.binary_join_element_wise(printable(self._part.prefix), made_unique(table["key"]), "")
        table = table.set_column(table.column_names.index("key"), "key", keys)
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
