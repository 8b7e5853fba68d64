"""What a store needs of the place where it lives, and how a disk provides that."""

import errno
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from embedstore.errors import EmbedstoreError
from embedstore.io.files import published, sync

NETWORK_GRACE_SECONDS = 24 * 3600
RESERVE_BYTES = 64 * 1024

_RESERVE = ".reserve"
_NETWORK_FILE_SYSTEM = re.compile(r"nfs\d?|cifs|smb\d?|lustre|gpfs|ceph|beegfs|wekafs|panfs|afs|9p|fuse\..*")


class Stored(NamedTuple):
    """`tag` changes when a file is replaced."""

    bytes: int
    modified: float
    tag: str


class Shelf(ABC):
    """Files by POSIX name. Each appears whole or not at all. Failures are OSError."""

    address: str

    def where(self, name: str) -> str:
        """For messages."""
        return f"{self.address}/{name}"

    @property
    def grace_seconds(self) -> float:
        """How long a retired file must stay for the readers that have it open."""
        return 0

    def uncached(self) -> Self:
        """The same shelf, with `local` giving what is really there."""
        return self

    def keep_reserve(self) -> None:  # noqa: B027
        """Sets aside room for the records that `rm` writes before it can free any. A lease uses it up."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The files and folders directly inside, sorted. Hidden ones are left out."""

    @abstractmethod
    def files(self, folder: str) -> dict[str, Stored]:
        """Every file at any depth, by its whole name."""

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def local(self, name: str, tag: str = "") -> Path:
        """A path to read the file at. A file that can be replaced needs its `tag`."""

    @abstractmethod
    def write(self, name: str, data: bytes, *, replace: bool = False) -> None:
        """Unless `replace` is set this is create-only: the loser of a race gets FileExistsError."""

    @abstractmethod
    def staged(self, name: str) -> AbstractContextManager[Path]:
        """Yields a path at which to make a file or folder, which is durable once the block ends.

        Nobody else may know the name yet, as its files appear one by one.
        """

    @abstractmethod
    def delete(self, name: str) -> None:
        """A file or a folder, if it is there."""

    @abstractmethod
    def lease(self, on_wait: Callable[[], None]) -> AbstractContextManager[None]:
        """One holder at a time. It lapses if the holder dies."""


class Disk(Shelf):
    def __init__(self, root: Path) -> None:
        self.root, self.address = root, str(root)

    @cached_property
    def grace_seconds(self) -> float:
        """A local disk keeps a deleted file for whoever maps it. A file server does not, and they crash."""
        with suppress(OSError):
            mounts = [line.split()[1:3] for line in Path("/proc/self/mounts").read_bytes().splitlines()]
            kinds = {os.fsdecode(point.replace(b"\\040", b" ")): kind.decode() for point, kind in mounts}
            kind = next(
                (kinds[str(path)] for path in (self.root, *self.root.parents) if str(path) in kinds), ""
            )
            return NETWORK_GRACE_SECONDS if _NETWORK_FILE_SYSTEM.fullmatch(kind) else 0
        return 0

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(name for name in os.listdir(self.root / folder) if name[0] != ".")  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self, folder: str) -> dict[str, Stored]:
        found = {}
        for parent, _, names in os.walk(self.root / folder):
            for path in (Path(parent, name) for name in names):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    found[path.relative_to(self.root).as_posix()] = Stored(
                        status.st_size, status.st_mtime, ""
                    )
        return found

    def read(self, name: str) -> bytes:
        try:
            return (self.root / name).read_bytes()
        except NotADirectoryError as error:  # a stray file, such as Thumbs.db, where a folder is expected
            raise FileNotFoundError(*error.args) from None

    def local(self, name: str, tag: str = "") -> Path:
        return self.root / name

    def write(self, name: str, data: bytes, *, replace: bool = False) -> None:
        with naming_a_full_disk(self.root), published(self.root / name, replace=replace) as draft:
            draft.write_bytes(data)

    @contextmanager
    def staged(self, name: str) -> Iterator[Path]:
        path = self.root / name
        try:
            with naming_a_full_disk(self.root):
                path.parent.mkdir(parents=True, exist_ok=True)
                yield path
                for written in (*path.rglob("*"), path, *path.parents[: name.count("/") + 1]):
                    sync(written)
        except BaseException:
            self.delete(name)
            raise

    def delete(self, name: str) -> None:
        remove(self.root / name)

    def keep_reserve(self) -> None:
        with suppress(OSError):
            (self.root / _RESERVE).write_bytes(os.urandom(RESERVE_BYTES))  # random, lest it be compressed

    @contextmanager
    def lease(self, on_wait: Callable[[], None]) -> Iterator[None]:
        from filelock import FileLock, Timeout

        self.delete(_RESERVE)
        lock = FileLock(self.root / ".maintenance.lock", timeout=1)
        while not lock.is_locked:
            try:
                lock.acquire()
            except Timeout:
                on_wait()
        try:
            yield
        finally:
            self.keep_reserve()
            lock.release()


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)  # Windows keeps mapped files; a later sweep gets them
    else:
        path.unlink(missing_ok=True)


@contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise EmbedstoreError(
            f"The disk that holds {folder} is full ({os.strerror(error.errno)}); "
            "free some space and run this again: finished work is kept."
        ) from error
