"""Datasets: named tables of images, in numbered, create-only versions."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from embedstore.errors import InputError
from embedstore.images.preprocessing import decode_view
from embedstore.io import places
from embedstore.io.files import content_id
from embedstore.sources.fetching import FETCHED_COLUMNS, Fetcher
from embedstore.sources.rows import Failure
from embedstore.spaces import Space
from embedstore.store.checksums import Checksum
from embedstore.store.keys import Keys, items_from_arrow
from embedstore.store.layout import Layout, damage
from embedstore.store.segments import SpaceFolder
from embedstore.store.vectors import Snapshot, Vectors
from embedstore.views import WHOLE_IMAGE, View

BLOCK_ROWS = 65_536
TRANSFER_COLUMNS = {"query", "draw", "origin"}

_MAX_NAME_LENGTH = 60
_FORBIDDEN_IN_NAMES = re.compile(r'^[.\s]|[\x00-\x1f\x7f/\\:*?"<>|\ud800-\udfff]|[.\s]$')
_VERSION_FILE = re.compile(r"\d{8}\.json")


class TableFile(TypedDict):
    name: str
    checksum: Checksum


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

    `source` is the address of the images, and `root` what their paths are relative to; both are None for
    imported vectors. It is not `complete` while some of the source still lacks vectors: other shards are
    at work, or a repair dropped some. `counts` is set by the call that embedded the source.
    """

    layout: Layout = field(repr=False)
    name: str
    version: int
    rows: int
    source: str | None
    root: str | None = field(repr=False)
    spaces: tuple[Space, ...]
    complete: bool
    fingerprint: str = field(repr=False)  # of the keys and hashes, in order
    imports: dict[str, str] = field(repr=False)  # the checksum of each imported array, by space id
    files: dict[str, TableFile] = field(repr=False)  # `rows`, and `failures` if there are any
    selected_from: str | None = None  # the dataset that its rows were chosen from; it has no `source`
    counts: EmbedCounts | None = None

    def __len__(self) -> int:
        return self.rows

    @property
    def is_imported(self) -> bool:
        return any(space.backbone is None for space in self.spaces)

    @property
    def is_transfer_set(self) -> bool:
        return self.selected_from is not None and set(self.schema.names) >= TRANSFER_COLUMNS

    @cached_property
    def table(self) -> pa.Table:
        """`key`, `hash`, where the bytes are, `label`, `caption` and the user's columns."""
        with self._open("rows") as file:
            return file.read()

    @cached_property
    def schema(self) -> pa.Schema:
        with self._open("rows") as file:
            return file.schema_arrow

    def column(self, name: str) -> pa.ChunkedArray:
        """Reads no other column."""
        if name not in self._columns:
            with self._open("rows") as file:
                self._columns[name] = file.read([name])[name]
        return self._columns[name]

    def blocks(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        with self._open("rows") as file:
            for batch in file.iter_batches(BLOCK_ROWS, columns=columns):
                yield pa.table(batch)

    def item_blocks(self) -> Iterator[np.ndarray]:
        return (items_from_arrow(block["hash"]) for block in self.blocks(["hash"]))

    @cached_property
    def keys(self) -> list[str]:
        return self.column("key").to_pylist()

    @cached_property
    def labels(self) -> list[str | None]:
        """From the source's label column, or the name of each image's folder. Discovery never reads these."""
        return self.column("label").to_pylist()

    @cached_property
    def failures(self) -> list[Failure]:
        if "failures" not in self.files:
            return []
        with self._open("failures") as file:
            return [Failure(**row) for row in file.read().to_pylist()]

    def space(self, model: str | Space | None = None) -> Space:
        """One of `spaces`, by name or by value; without either, the first."""
        for space in self.spaces:
            if model is None or model in (space, space.name) or space.is_model_in(model):
                return space
        held = ", ".join(space.name for space in self.spaces)
        name = model.name if isinstance(model, Space) else model
        raise InputError(f"The dataset '{self.name}' has no vectors of '{name}'; it has {held}.")

    def content(self, spaces: Sequence[Space]) -> str:
        """Changes whenever the keys, or their vectors in these spaces, do."""
        return content_id([self.fingerprint, [[space.id, self.imports.get(space.id)] for space in spaces]])

    def vectors(
        self, model: str | Space | None = None, view: View = WHOLE_IMAGE, *, checked: bool = False
    ) -> Vectors:
        """A lazy array, aligned with `keys`. With `checked`, its files must first pass their checksums."""
        snapshot = Snapshot(SpaceFolder(self.layout, self.space(model)))
        return snapshot.vectors(self.vector_keys(view), checked=checked)

    def vector_keys(self, view: View = WHOLE_IMAGE) -> Keys:
        """The rows of a transfer set may be crops already; `view` is then of the crop."""
        if "view" not in self.schema.names:
            return Keys.of(items_from_arrow(self.column("hash")), view.id)
        keys = keys_of(pa.table({name: self.column(name) for name in ("hash", "view")}))
        if view == WHOLE_IMAGE:
            return keys
        _, firsts, kinds = np.unique(keys.views, return_index=True, return_inverse=True)
        ids = np.array([view.inside(self.view(int(row))).id for row in firsts], np.uint64)
        return Keys(keys.items, ids[kinds])

    def count_missing(self, space: Space) -> int:
        snapshot = Snapshot(SpaceFolder(self.layout, space))
        blocks = self.blocks([name for name in ("hash", "view") if name in self.schema.names])
        return sum(int((~snapshot.holds(keys_of(block))).sum()) for block in blocks)

    def view(self, row: int) -> View:
        box = self.column("box")[row].as_py() if "view" in self.schema.names else None
        return WHOLE_IMAGE if box is None else View(tuple(box))

    def image(self, row: int, *, enough: int | None = None) -> Image.Image:
        """The pixels that the row stands for. They may be scaled down to about `enough` a side."""
        return decode_view(self.image_bytes(row), self.view(row), enough)

    def image_bytes(self, image: int | str) -> bytes:
        """The very bytes that were embedded, by row number or by key, or UnreadableImageError."""
        return self._fetcher.fetch(self._location(image))

    def image_file(self, image: int | str) -> str | None:
        """The address of the image's own file. None if it lies inside another, or the row is a crop."""
        location = self._location(image)
        is_whole = location["offset"] is None and self.view(self.row_of(image)) == WHOLE_IMAGE
        return self._fetcher.address(location) if is_whole else None

    def row_of(self, image: int | str) -> int:
        row = self.column("key").index(image).as_py() if isinstance(image, str) else image
        if isinstance(image, str) and row < 0:
            raise InputError(f"The dataset '{self.name}' has no image with the key '{image}'.")
        return row

    def moved_with(self, latest: "Dataset") -> "Dataset":
        """This version, with its source where `latest` has it. A selection moves with its parent instead."""
        return self if self.selected_from else replace(self, source=latest.source, root=latest.root)

    def parent(self) -> "Dataset | None":
        """The latest version of the dataset that it was chosen from, if the store has that."""
        return None if self.selected_from is None else find_dataset(self.layout, self.selected_from)

    def file_name(self, role: str) -> str:
        return f"datasets/{self.name}/{self.files[role]['name']}"

    def to_json(self) -> dict[str, Any]:
        names = ("rows", "source", "root", "complete", "fingerprint", "imports", "files", "selected_from")
        return {name: getattr(self, name) for name in names} | {"spaces": [s.to_json() for s in self.spaces]}

    def _location(self, image: int | str) -> dict[str, Any]:
        row = self.row_of(image)
        return {name: self.column(name)[row].as_py() for name in FETCHED_COLUMNS}

    @cached_property
    def _fetcher(self) -> Fetcher:
        if self.root is None:
            raise InputError(f"The dataset '{self.name}' was imported as vectors and has no images.")
        # A selection follows its parent to where that is now, once its own root is gone.
        parent = self.parent() if self.selected_from and places.is_gone(self.root) else None
        return Fetcher(self.root if parent is None else parent.root or self.root)

    @cached_property
    def _columns(self) -> dict[str, pa.ChunkedArray]:
        return {}

    @contextmanager
    def _open(self, role: str) -> Iterator[pq.ParquetFile]:
        shelf, name = self.layout.shelf, self.file_name(role)
        try:
            path = shelf.local(name)
            try:
                with pq.ParquetFile(path, page_checksum_verification=True, pre_buffer=False) as file:
                    yield file
            except (OSError, pa.ArrowException) as error:
                raise damage(shelf, name, "is damaged" if path.exists() else "is missing") from error
        except FileNotFoundError:
            raise damage(shelf, name, "is missing") from None


def keys_of(rows: pa.Table) -> Keys:
    items = items_from_arrow(rows["hash"])
    return Keys(items, rows["view"].to_numpy()) if "view" in rows.column_names else Keys.of(items)


def check_name(name: str) -> str:
    if name != as_name(name):
        raise InputError(
            f"{name!r} cannot name a dataset; use a file name of 1 to {_MAX_NAME_LENGTH} characters."
        )
    return name


def as_name(text: str) -> str:
    """The nearest text that can name a dataset, or any folder."""
    return _FORBIDDEN_IN_NAMES.sub("_", text[:_MAX_NAME_LENGTH]) or "_"


def version_name(name: str, version: int) -> str:
    return f"datasets/{name}/{version:08d}.json"


def indexes_name(name: str) -> str:
    """The folder of what can be built again from the dataset, with one folder in it for each space."""
    return f"indexes/{name}"


def latest_name(name: str) -> str:
    """A note of the last version, by which `verify` can tell that its record has been deleted."""
    return f"datasets/{name}/latest.json"


def noted_version(layout: Layout, name: str) -> int:
    try:
        return layout.read_record(latest_name(name), lambda record: record["version"])
    except FileNotFoundError:
        return 0


def versions(layout: Layout, name: str) -> list[int]:
    files = layout.shelf.names(f"datasets/{name}") if name == as_name(name) else []
    return [int(file[:8]) for file in files if _VERSION_FILE.fullmatch(file)]


def find_dataset(layout: Layout, name: str, version: int | None = None) -> Dataset | None:
    """The given version, or the latest. Reads only its record."""
    known = versions(layout, name)
    if not known or (version is not None and version not in known):
        return None
    chosen = version or known[-1]

    def parse(record: dict[str, Any]) -> Dataset:
        record["spaces"] = tuple(map(Space.from_json, record["spaces"]))
        return Dataset(layout, name, chosen, **record)

    try:
        return layout.read_record(version_name(name, chosen), parse)
    except FileNotFoundError:  # it is being removed
        return None


def latest_datasets(layout: Layout) -> list[Dataset]:
    found = (find_dataset(layout, name) for name in layout.shelf.names("datasets"))
    return [dataset for dataset in found if dataset is not None]


def all_versions(layout: Layout, name: str) -> list[Dataset]:
    found = (find_dataset(layout, name, version) for version in versions(layout, name))
    return [dataset for dataset in found if dataset is not None]


def kept_versions(layout: Layout) -> Iterator[Dataset]:
    """Of every dataset, all but the unfinished versions that a later one has overtaken."""
    for name in layout.shelf.names("datasets"):
        found = all_versions(layout, name)
        yield from (dataset for dataset in found if dataset.complete or dataset is found[-1])
