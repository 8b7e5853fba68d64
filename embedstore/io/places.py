"""Reading files by address: an absolute path, or a URL."""

import errno
import io
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast
from urllib.parse import quote

from embedstore.io.files import user_path
from embedstore.io.remote import RemoteFile, StreamedFile, check_url, is_url, is_web, read_range, request

# A file's clock ticks coarsely, so one written this recently could change again and keep its stamp.
SETTLE_SECONDS = 2


class Status(NamedTuple):
    """`stamp` changes whenever the file's bytes may have. It is empty where nothing vouches for that."""

    size: int
    stamp: str


def absolute(address: str | Path) -> str:
    """One spelling for each place. A link to a file keeps its name, which tells the file's kind."""
    if is_url(str(address)):
        return check_url(str(address))
    path = user_path(address)
    return str(path.resolve() if os.path.isdir(path) else path.parent.resolve() / path.name)  # noqa: PTH112


def join(root: str, path: str) -> str:
    """`path` is relative to `root`, or an address itself. An empty one means `root`."""
    if not path or is_url(path):
        return path or root
    if is_url(root) and not os.path.isabs(path):  # noqa: PTH117
        return f"{root}/{quote(path) if is_web(root) else path}"
    return os.path.join(root, path)  # noqa: PTH118


def split(address: str) -> tuple[str, str]:
    """The folder, and the name in it."""
    return (
        (address.rpartition("/")[0], address.rpartition("/")[2])
        if is_url(address)
        else os.path.split(address)
    )


def is_gone(address: str) -> bool:
    """Says so of local paths only: a server's silence proves nothing."""
    return not is_url(address) and not os.path.exists(address)  # noqa: PTH110


def status(address: str) -> Status:
    if is_url(address):
        with request(address) as (client, path):
            return _object_status(client.head(path), trust_tag=not is_web(address))
    found = os.stat(address)  # noqa: PTH116
    if not stat.S_ISREG(found.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file", address)
    stamp = f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns} {found.st_ino}"
    return Status(found.st_size, stamp if _has_settled(found.st_ctime) else "")


def read(address: str, limit: int) -> bytes:
    """The whole file, unless it has more than `limit` bytes."""
    if is_url(address):
        with request(address) as (client, path):
            reply = client.get(path)
            if reply.meta["size"] <= limit:
                return bytes(reply.bytes())
    elif status(address).size <= limit:
        with open(address, "rb") as file:  # noqa: PTH123
            return file.read()
    raise too_large(limit, address)


def too_large(limit: int, address: str | None = None) -> OSError:
    return OSError(errno.EFBIG, f"Larger than the limit of {limit // 2**20} MB", address)


def read_part(address: str, offset: int, length: int) -> bytes:
    if is_url(address):
        return read_range(address, offset, length)
    with Path(address).open("rb") as file:
        file.seek(offset)
        return file.read(length)


def open_file(address: str, size: int, *, in_order: bool = False) -> BinaryIO:
    """A seekable file. Say `in_order` if most of it will be read, from front to back."""
    if not is_url(address):
        return Path(address).open("rb")
    if in_order:
        return io.BufferedReader(StreamedFile(address, size), 2**16)
    return cast(BinaryIO, RemoteFile(address, size))


def is_hidden(path: str) -> bool:
    return any(
        (part[:1] == "." and part not in (".", "..")) or part == "__MACOSX" for part in path.split("/")
    )


def walk(root: str) -> Iterator[tuple[str, Status | OSError | None]]:
    """The files under a folder that are not hidden, in order of their relative paths.

    With each comes its status if the listing gave that, or the reason why it could not be listed.
    """
    if not is_url(root):
        yield from _walk_disk(root, "", (root,))
        return
    with request(root) as (client, prefix):
        for page in client.list(prefix, chunk_size=1000):
            for found in page:
                path = found["path"][len(prefix) :].lstrip("/")
                if not is_hidden(path):
                    yield path, _object_status(found, trust_tag=True)


def _walk_disk(folder: str, prefix: str, ancestors: tuple[str, ...]) -> Iterator[tuple[str, OSError | None]]:
    try:
        with os.scandir(folder) as listing:
            names = sorted(
                f"{e.name}/" if _is_folder(e) else e.name for e in listing if not is_hidden(e.name)
            )
    except OSError as error:
        yield prefix or "./", error
        return
    for name in names:
        if name[-1] != "/":
            yield prefix + name, None
            continue
        real = os.path.realpath(join(folder, name))
        if not any(Path(ancestor).is_relative_to(real) for ancestor in ancestors):  # a link back up
            yield from _walk_disk(real, prefix + name, (*ancestors, real))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a loop of links; reading it will say so
        return False


def _object_status(found: Any, *, trust_tag: bool) -> Status:
    """A bucket's ETag follows the bytes. A web server often makes its own from the size and the clock."""
    modified = found["last_modified"].timestamp()  # 0 if the server gave none
    vouched = (found["e_tag"] or modified) and (trust_tag or _has_settled(modified))
    return Status(found["size"], f"{found['size']} {found['e_tag']} {int(modified)}" if vouched else "")


def _has_settled(changed_at: float) -> bool:
    return changed_at <= time.time() - SETTLE_SECONDS
