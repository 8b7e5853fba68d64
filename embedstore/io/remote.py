"""Objects in buckets and on web servers. Failures are raised as OSError, as a disk's are."""

import errno
import io
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.parse import unquote

from embedstore.errors import InputError

BUCKET_SCHEMES = ("s3", "gs", "az")
WEB_SCHEMES = ("https", "http")
BLOCK_BYTES = 8 * 2**20
BLOCKS_AHEAD = 4

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://([^/]*)/?(.*)", re.DOTALL)


def is_url(address: str) -> bool:
    return "://" in address and _URL.match(address) is not None


def is_web(address: str) -> bool:
    return is_url(address) and _split(address)[0] in WEB_SCHEMES


def check_url(url: str) -> str:
    scheme, host, path = _split(url)
    if scheme not in BUCKET_SCHEMES + WEB_SCHEMES or not host:
        raise InputError(
            f"A URL must start with https://, s3://, gs:// or az:// and a name, not {scheme}://."
        )
    # Addresses are saved in datasets and shown in reports, so these messages do not repeat this one.
    if "@" in host or (scheme in WEB_SCHEMES and "?" in host + path):
        raise InputError(
            "A URL with a password or a query would leave that secret in the store; "
            "use a plain URL, or a bucket with its credentials in the environment."
        )
    return f"{scheme}://{host}/{path}".rstrip("/")


@contextmanager
def request(url: str) -> Iterator[tuple[Any, str]]:
    """Yields an obstore client, which retries failures that may pass, and the path to ask it for."""
    from obstore import exceptions

    scheme, host, path = _split(url)
    try:
        yield _client(scheme, host), unquote(path) if scheme in WEB_SCHEMES else path
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "No such object", url) from None
    except exceptions.AlreadyExistsError:
        raise FileExistsError(errno.EEXIST, "The object exists", url) from None
    except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError):
        raise PermissionError(errno.EACCES, "Access is denied (check the credentials)", url) from None
    except (exceptions.BaseError, ValueError) as error:
        cause = " ".join(str(error).partition("Debug source")[0].split())[:400]
        raise OSError(errno.EIO, cause, url) from error


def read_range(url: str, offset: int, length: int) -> bytes:
    with request(url) as (client, path):
        return bytes(client.get_range(path, start=offset, length=length)) if length else b""


class RemoteFile(io.RawIOBase):
    """Each read is one ranged request."""

    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "The file is too short", self._url)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position)
        data = self._read(length) if length > 0 else b""
        memoryview(buffer)[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read(self, length: int) -> bytes | memoryview:
        return read_range(self._url, self._position, length)


class StreamedFile(RemoteFile):
    """For reading from front to back. Blocks are fetched ahead, as one long reply would time out."""

    def __init__(self, url: str, size: int) -> None:
        super().__init__(url, size)
        self._pool = ThreadPoolExecutor(BLOCKS_AHEAD, "download")
        self._blocks: dict[int, Future[bytes]] = {}

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        super().close()

    def _read(self, length: int) -> memoryview:
        skipped = self._position % BLOCK_BYTES
        starts = range(self._position - skipped, self._size, BLOCK_BYTES)[:BLOCKS_AHEAD]
        self._blocks = {at: self._blocks.get(at) or self._pool.submit(self._fetch, at) for at in starts}
        return memoryview(self._blocks[starts[0]].result())[skipped : skipped + length]

    def _fetch(self, start: int) -> bytes:
        return read_range(self._url, start, min(BLOCK_BYTES, self._size - start))


def _split(url: str) -> tuple[str, str, str]:
    match = _URL.match(url)
    assert match is not None
    return match[1].lower(), match[2], match[3]


@cache
def _client(scheme: str, host: str) -> Any:
    from obstore.store import HTTPStore, from_url

    # A bucket is reached without TLS only where the user's own endpoint setting says http.
    options: Any = {"allow_http": scheme != "https", "timeout": "1h", "read_timeout": "60s"}
    # from_url would take some https hosts for buckets, and look for credentials.
    connect: Any = HTTPStore.from_url if scheme in WEB_SCHEMES else from_url
    return connect(f"{scheme}://{host}", client_options=options)
