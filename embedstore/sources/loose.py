"""Image files that lie on their own, in a folder or wherever a list says."""

import hashlib
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from embedstore.io import places
from embedstore.io.remote import is_url
from embedstore.parallel import map_ahead
from embedstore.sources.parts import MAX_FILE_BYTES, Image, Part, Sidecar
from embedstore.sources.rows import cannot_read
from embedstore.sources.sidecars import MAX_SIDECAR_BYTES

SHORTEST_RUN = 1024
READERS = 16

Item = TypeVar("Item")


@dataclass
class LooseFiles(Part):
    """`paths` holds the images, and then their sidecars. `listed` has their stamps, if a listing gave them.

    `given` has the user's columns, `names` the images' names if not their paths, and `given_stamp`
    stands for the tables that those came from.
    """

    id: str
    root: str
    paths: pa.Array
    n_images: int
    listed: pa.Array | None = None
    names: pa.ChunkedArray | None = None
    given: pa.Table | None = None
    given_stamp: str = "none"

    def size(self) -> tuple[int, int]:
        return self.n_images, 0

    def columns(self, names: pa.ChunkedArray) -> pa.Table | None:
        return self.given

    def stamps(self) -> list[str]:
        if self.listed is not None:
            stamps = self.listed.to_pylist()
        else:
            addresses = [places.join(self.root, path) for path in self._paths()]
            with ThreadPoolExecutor(READERS, "stat") as pool:
                stamps = list((pool.map if any(map(is_url, addresses)) else map)(_stamp, addresses))
        names = hashlib.sha256(b"\0".join(self.paths.to_pylist())).hexdigest()
        return [*stamps, names, self.given_stamp]

    def members(self, stamps: list[str], earlier: pa.Table | None) -> Iterator[Image | Sidecar]:
        paths, known = self._paths(), {}
        if earlier is not None:
            rows = zip(*earlier.select(["path", "stamp", "hash"]).to_pydict().values(), strict=True)
            known = {(os.fsdecode(path), stamp): digest for path, stamp, digest in rows if stamp}
        names = paths[: self.n_images] if self.names is None else self.names.to_pylist()
        images = [
            Image(name, path, hash=known.get((path, stamp)), stamp=stamp)
            for name, path, stamp in zip(names, paths, stamps, strict=False)
        ]
        with ThreadPoolExecutor(READERS, "read") as pool:
            yield from map_ahead(pool, self._read_image, images, READERS)
            yield from map_ahead(pool, self._read_sidecar, paths[self.n_images :], READERS)

    def _paths(self) -> list[str]:
        return list(map(os.fsdecode, self.paths.to_pylist()))

    def _read_image(self, image: Image) -> Image:
        if image.hash is not None:
            return image
        try:
            data = places.read(places.join(self.root, image.path), MAX_FILE_BYTES)
        except OSError as error:
            return image._replace(failure=cannot_read(error), may_pass=True)
        return image._replace(data=data, hash=hashlib.sha256(data).digest())

    def _read_sidecar(self, path: str) -> Sidecar:
        try:
            return Sidecar(path, places.read(places.join(self.root, path), MAX_SIDECAR_BYTES))
        except OSError as error:
            return Sidecar(path, None, cannot_read(error), may_pass=True)


def runs(items: Iterable[Item], name: Callable[[Item], str]) -> Iterator[tuple[str, list[Item]]]:
    """Cuts a sequence into runs, each with an id.

    A run ends at the name with the lowest checksum, so adding or removing a file leaves the
    other runs, and what is remembered of them, as they were.
    """
    run: list[Item] = []
    for item in items:
        run.append(item)
        if len(run) == 2 * SHORTEST_RUN:
            last = min(range(SHORTEST_RUN, len(run)), key=lambda at: zlib.crc32(os.fsencode(name(run[at]))))
            yield f"files to {name(run[last])}", run[: last + 1]
            run = run[last + 1 :]
    if run:
        yield "last files", run


def as_paths(paths: Iterable[str]) -> pa.Array:
    return pa.array(map(os.fsencode, paths), pa.binary())


def _stamp(address: str) -> str:
    try:
        return places.status(address).stamp
    except OSError:
        return ""
