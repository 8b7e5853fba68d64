"""Datasets: named tables of images, in numbered, create-only versions."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embedstore.errors import DamagedStoreError, InputError
from embedstore.files import content_id, published
from embedstore.images.folder import Failure, read_file
from embedstore.spaces import Space
from embedstore.store.keys import HASH_TYPE, Keys, items_from_arrow
from embedstore.store.layout import Layout
from embedstore.store.segments import SpaceFolder
from embedstore.store.vectors import Snapshot, Vectors
from embedstore.views import WHOLE_IMAGE, View

SCHEMA = pa.schema({"key": pa.string(), "hash": HASH_TYPE, "path": pa.binary(), "label": pa.string()})
_FAILURE_SCHEMA = pa.schema(
    {"key": pa.string(), "reason": pa.string(), "space": pa.string(), "hash": HASH_TYPE}
)
_METADATA_KEY = b"embedstore"
_MAX_NAME_LENGTH = 60
_FORBIDDEN_IN_NAMES = re.compile(r'^[.\s]|[\x00-\x1f/\\:*?"<>|\ud800-\udfff]|[.\s]$')


@dataclass(frozen=True)
class EmbedCounts:
    """`images` and `failed` count files; `computed` and `cached` count vectors."""

    images: int
    failed: int
    computed: int
    cached: int


@dataclass(frozen=True, eq=False)
class Dataset:
    """One version of a dataset. Every row has a vector in each of `spaces`.

    `source` is the folder of the images, and None for imported vectors. `counts` is set by the call that
    embedded the source.
    """

    layout: Layout = field(repr=False)
    name: str
    version: int
    rows: int
    source: Path | None
    spaces: tuple[Space, ...]
    fingerprint: str
    checksums: dict[str, str] = field(repr=False)  # of each imported array, by space id
    failures_file: str | None = field(repr=False)
    counts: EmbedCounts | None = None

    def __len__(self) -> int:
        return self.rows

    @cached_property
    def table(self) -> pa.Table:
        """Columns `key`, `hash`, `path` and `label`, in key order."""
        return _read_table(_version_path(self.layout, self.name, self.version))

    @cached_property
    def keys(self) -> list[str]:
        return self.table["key"].to_pylist()

    @cached_property
    def labels(self) -> list[str | None]:
        """The name of each image's folder. Only scoring reads these."""
        return self.table["label"].to_pylist()

    @cached_property
    def failures(self) -> list[Failure]:
        if self.failures_file is None:
            return []
        table = _read_table(self.layout.datasets / self.name / self.failures_file)
        return [Failure(**row) for row in table.to_pylist()]

    def space(self, model: str | Space | None = None) -> Space:
        """One of `spaces`, by name or by value; without either, the first."""
        for space in self.spaces:
            if model is None or model in (space, space.name) or str(model) == space.folder:
                return space
        held = ", ".join(space.name for space in self.spaces)
        name = model.name if isinstance(model, Space) else model
        raise InputError(f"The dataset '{self.name}' has no vectors of '{name}'; it has {held}.")

    def content(self, spaces: Sequence[Space]) -> str:
        """Changes whenever the keys, or their vectors in these spaces, do."""
        return content_id([self.fingerprint, [[space.id, self.checksums.get(space.id)] for space in spaces]])

    def vectors(self, model: str | Space | None = None, view: View = WHOLE_IMAGE) -> Vectors:
        """A lazy array, aligned with `keys`."""
        return Snapshot(SpaceFolder(self.layout, self.space(model))).vectors(self.vector_keys(view))

    def vector_keys(self, view: View = WHOLE_IMAGE) -> Keys:
        return Keys.of(items_from_arrow(self.table["hash"]), view.id)

    def image_path(self, row: int) -> Path:
        if self.source is None:
            raise InputError(f"The dataset '{self.name}' was imported as vectors and has no images.")
        return self.source / os.fsdecode(self.table["path"][row].as_py())

    def image_bytes(self, row: int) -> bytes:
        """The very bytes that were embedded, or UnreadableImageError."""
        return read_file(self.image_path(row), self.table["hash"][row].as_py())


def check_name(name: str) -> str:
    if name != as_name(name):
        raise InputError(
            f"{name!r} cannot name a dataset; use a file name of 1 to {_MAX_NAME_LENGTH} characters."
        )
    return name


def as_name(text: str) -> str:
    """The nearest text that can name a dataset, or any folder."""
    return _FORBIDDEN_IN_NAMES.sub("_", text[:_MAX_NAME_LENGTH]) or "_"


def versions(layout: Layout, name: str) -> list[int]:
    if name != as_name(name):
        return []
    return sorted(int(path.stem) for path in (layout.datasets / name).glob("[0-9]" * 8 + ".parquet"))


def dataset_names(layout: Layout) -> list[str]:
    return sorted(folder.name for folder in layout.datasets.glob("*") if versions(layout, folder.name))


def find_dataset(layout: Layout, name: str, version: int | None = None) -> Dataset | None:
    """The given version, or the latest. Reads only the file's footer."""
    known = versions(layout, name)
    if not known or (version is not None and version not in known):
        return None
    return _open(layout, name, version or known[-1])


def save_dataset(
    layout: Layout,
    name: str,
    table: pa.Table,
    *,
    after: Dataset | None,
    source: Path | None,
    spaces: Sequence[Space],
    failures: Sequence[Failure] = (),
    checksums: Mapping[str, str] | None = None,
) -> Dataset | None:
    """Adds the version that follows `after`, unless that says the same.

    None means that another writer added it first: look at theirs and try again.
    """
    layout.create()
    about = {
        "source": source and str(source),
        "spaces": [space.to_json() for space in spaces],
        "fingerprint": fingerprint_of(table),
        "failures": _save_failures(layout.datasets / name, failures),
        "checksums": checksums or {},
    }
    metadata, version = json.dumps(about).encode(), after.version if after else 0
    if after and _read_footer(_version_path(layout, name, version))[1] == metadata:
        return after
    try:
        _write_table(
            table.replace_schema_metadata({_METADATA_KEY: metadata}), _version_path(layout, name, version + 1)
        )
    except FileExistsError:
        return None
    return _open(layout, name, version + 1)


def fingerprint_of(table: pa.Table) -> str:
    """Stands for the rows: their keys and their content, in order."""
    keys = table["key"].cast(pa.large_string()).combine_chunks()
    offsets = np.frombuffer(keys.buffers()[1], np.int64, len(keys) + 1, 8 * keys.offset)
    digest = hashlib.sha256(items_from_arrow(table["hash"]).data)
    digest.update(offsets - offsets[0])
    digest.update(keys.buffers()[2][offsets[0] : offsets[-1]])
    return digest.hexdigest()[:16]


def _open(layout: Layout, name: str, version: int) -> Dataset:
    path = _version_path(layout, name, version)
    rows, metadata = _read_footer(path)
    try:
        about = json.loads(metadata)
        spaces = tuple(Space.from_json(record) for record in about["spaces"])
        source = about["source"] and Path(about["source"])
        return Dataset(
            layout,
            name,
            version,
            rows,
            source,
            spaces,
            about["fingerprint"],
            about["checksums"],
            about["failures"],
        )
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path) from error


def _read_footer(path: Path) -> tuple[int, bytes]:
    try:
        footer = pq.read_metadata(path)
        return footer.num_rows, footer.metadata[_METADATA_KEY]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(path) from error


def _save_failures(folder: Path, failures: Sequence[Failure]) -> str | None:
    if not failures:
        return None
    path = folder / f"failures-{content_id(repr(failures))}.parquet"
    if not path.exists():
        table = pa.Table.from_pylist([failure._asdict() for failure in failures], _FAILURE_SCHEMA)
        _write_table(table, path, replace=True)  # a racing writer brings the same content
    return path.name


def _version_path(layout: Layout, name: str, version: int) -> Path:
    return layout.datasets / name / f"{version:08d}.parquet"


def _write_table(table: pa.Table, path: Path, *, replace: bool = False) -> None:
    with published(path, replace=replace) as draft:
        pq.write_table(table, draft, compression="zstd", write_page_checksum=True)


def _read_table(path: Path) -> pa.Table:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            return file.read()
    except (OSError, pa.ArrowException) as error:
        raise _damaged(path) from error


def _damaged(path: Path) -> DamagedStoreError:
    return DamagedStoreError(f"{path} is damaged; delete it, then embed or import its source again.")
