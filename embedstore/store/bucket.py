"""A store's files in S3, Google Cloud Storage or Azure, with copies on the local disk to map."""

import copy
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from embedstore.errors import InputError
from embedstore.io.files import cache_folder, content_id, published
from embedstore.io.remote import request
from embedstore.store.shelf import Disk, Shelf, Stored, naming_a_full_disk, remove

DEFAULT_CACHE_GB = 50
TRIM_AFTER_BYTES = 2**28
# A copy that was asked for this recently may be about to be opened.
IN_USE_SECONDS = 60
ABANDONED_SECONDS = 24 * 3600
LEASE_SECONDS = 20.0

_WORKSHOPS = "uploading"


class Bucket(Shelf):
    def __init__(self, url: str) -> None:
        self.address = url
        self._cache = Cache(url)
        self._trusts_cache = True

    def uncached(self) -> Self:
        twin = copy.copy(self)
        twin._trusts_cache = False
        return twin

    def names(self, folder: str) -> list[str]:
        with request(self.where(folder)) as (client, prefix):
            listing = client.list_with_delimiter(prefix)
        paths = [*listing["common_prefixes"], *(found["path"] for found in listing["objects"])]
        names = {path[len(prefix) :].strip("/") for path in paths}
        return sorted(name for name in names if name[:1] not in ("", "."))

    def files(self, folder: str) -> dict[str, Stored]:
        with request(self.where(folder)) as (client, prefix):
            root = len(prefix) - len(folder)  # the prefix ends in a slash if the folder is the whole store
            return {
                found["path"][root:]: Stored(
                    found["size"], found["last_modified"].timestamp(), found["e_tag"]
                )
                for page in client.list(prefix, chunk_size=1000)
                for found in page
            }

    def read(self, name: str) -> bytes:
        with request(self.where(name)) as (client, path):
            return bytes(client.get(path).bytes())

    def local(self, name: str, tag: str = "") -> Path:
        path = self._cache.folder / (f"{name}@{content_id(tag)}" if tag else name)
        if self._trusts_cache:
            with suppress(FileNotFoundError):
                os.utime(path)
                return path
        with naming_a_full_disk(self._cache.folder), published(path, replace=True) as draft:
            with request(self.where(name)) as (client, key), draft.open("wb") as file:
                file.writelines(client.get(key).stream())
            self._cache.grew(draft.stat().st_size)
        return path

    def write(self, name: str, data: bytes, *, replace: bool = False) -> None:
        try:
            with request(self.where(name)) as (client, path):
                client.put(path, data, mode="overwrite" if replace else "create")
        except FileExistsError:
            if self.read(name) != data:  # else it is our own first try, whose reply was lost
                raise

    @contextmanager
    def staged(self, name: str) -> Iterator[Path]:
        with self._cache.workshop() as folder, Disk(folder).staged(name) as path:
            yield path
            for file in [file for file in (path, *path.rglob("*")) if file.is_file()]:
                relative, size = file.relative_to(folder).as_posix(), file.stat().st_size
                with request(self.where(relative)) as (client, key):
                    client.put(key, file)
                with published(self._cache.folder / relative, replace=True) as draft:
                    os.link(file, draft)
                self._cache.grew(size)

    def delete(self, name: str) -> None:
        remove(self._cache.folder / name)
        for file in self.files(name) or [name]:
            with suppress(FileNotFoundError), request(self.where(file)) as (client, path):
                client.delete(path)

    @contextmanager
    def lease(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """The holder keeps rewriting a numbered file. If that stops, the next number is up for the taking."""
        name = self._take_lease(on_wait)
        done = threading.Event()

        def renew() -> None:
            while not done.wait(LEASE_SECONDS / 4):
                with suppress(OSError):
                    self.write(name, secrets.token_bytes(16), replace=True)

        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
            renewer.join()
            self.write(name, b"", replace=True)

    def _take_lease(self, on_wait: Callable[[], None]) -> str:
        seen: Any = None
        seen_at = time.monotonic()  # no two machines' clocks are compared
        while True:
            leases = self.files("leases")
            latest = max(leases.items(), default=None)
            if latest != seen:
                seen, seen_at = latest, time.monotonic()
            if latest and latest[1].bytes and time.monotonic() - seen_at < LEASE_SECONDS:
                on_wait()
                time.sleep(LEASE_SECONDS / 20)
                continue
            name = f"leases/{int(latest[0].removeprefix('leases/')) + 1 if latest else 1:08d}"
            with suppress(FileExistsError):
                self.write(name, secrets.token_bytes(16))
                for old in sorted(leases)[:-1]:
                    self.delete(old)
                return name


class Cache:
    """Copies of one bucket's files. Past a limit on all such copies, the longest unused go."""

    def __init__(self, url: str) -> None:
        self._root = cache_folder() / "embedstore-buckets"  # nothing outside this is ever deleted
        self.folder = self._root / content_id(url)
        setting = os.environ.get("EMBEDSTORE_CACHE_GB") or DEFAULT_CACHE_GB
        try:
            self._limit = float(setting) * 1e9
        except ValueError:
            raise InputError(f"EMBEDSTORE_CACHE_GB must be a number, not '{setting}'.") from None
        self._added = TRIM_AFTER_BYTES

    @contextmanager
    def workshop(self) -> Iterator[Path]:
        """A folder for files on their way up, which trimming leaves alone."""
        folder = self._root / _WORKSHOPS / secrets.token_hex(8)
        try:
            yield folder
        finally:
            remove(folder)

    def grew(self, size: int) -> None:
        self._added += size
        if self._added < TRIM_AFTER_BYTES:
            return
        self._added, copies = 0, Disk(self._root).files("")
        excess = sum(stored.bytes for stored in copies.values()) - self._limit
        for name, stored in sorted(copies.items(), key=lambda pair: pair[1].modified):
            if excess <= 0 or stored.modified > time.time() - IN_USE_SECONDS:
                return
            if not name.startswith(_WORKSHOPS) or stored.modified < time.time() - ABANDONED_SECONDS:
                remove(self._root / name)
                excess -= stored.bytes
