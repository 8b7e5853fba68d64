"""From the ways in which a request can hold an image to its bytes."""

import asyncio
import http.client
import threading
import time
from collections.abc import Callable, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar
from urllib.parse import urlsplit

import pybase64

from embedstore.errors import InputError
from embedstore.images.decoding import pixel_count
from embedstore.service import limits
from embedstore.service.limits import BusyError, TooLargeError

LOOP_BYTES = 8 * 2**20  # a few milliseconds of decoding or hashing

Result = TypeVar("Result")

_PORTS = {"http": 80, "https": 443}


class ImageReader:
    """It fetches URLs only from `hosts`, each a name, or NAME:PORT for a port other than the scheme's own."""

    def __init__(self, hosts: Sequence[str] = ()) -> None:
        if wrong := [host for host in hosts if not host or set(host) & set("/*@ ")]:
            raise InputError(f"--fetch-from takes a host's name, perhaps with :PORT, not '{wrong[0]}'.")
        self._hosts = {host.lower() for host in hosts}
        self._fetchers = ThreadPoolExecutor(limits.URLS_IN_FLIGHT, "fetch")
        self._slots = threading.Semaphore(limits.URLS_IN_FLIGHT)

    async def read(self, inputs: Sequence[str]) -> list[bytes]:
        urls = [text for text in inputs if is_link(text)]
        if len(urls) > limits.URLS:
            raise TooLargeError(f"A request may hold {limits.URLS} URLs at most.")
        fetched = await self._fetch_all(urls) if urls else {}

        def decode() -> list[bytes]:
            return [fetched[text] if is_link(text) else _decoded(text, n) for n, text in enumerate(inputs)]

        return await off_the_loop_if_large(decode, inputs)

    async def _fetch_all(self, urls: list[str]) -> dict[str, bytes]:
        """In threads of their own, as a slow host must hold up nothing else."""
        places = list(map(self._allowed, urls))
        if not all(taken := [self._slots.acquire(blocking=False) for _ in places]):
            for _ in range(sum(taken)):
                self._slots.release()
            raise BusyError(f"The server is at its limit of {limits.URLS_IN_FLIGHT} downloads; try again.")
        downloads = [self._fetchers.submit(_fetch, *place) for place in places]
        for download in downloads:
            download.add_done_callback(lambda _: self._slots.release())
        return dict(zip(urls, await asyncio.gather(*map(asyncio.wrap_future, downloads)), strict=True))

    def _allowed(self, url: str) -> tuple[str, str, int, str]:
        """The connection is made from these very parts, so no second parser can read the URL otherwise."""
        try:
            parts = urlsplit(url)
            name, port = parts.hostname or "", parts.port or _PORTS[parts.scheme]
        except ValueError:
            raise InputError("An image's URL is malformed.") from None
        host = f"[{name}]" if ":" in name else name
        if f"{host}:{port}" not in self._hosts and not (host in self._hosts and port == _PORTS[parts.scheme]):
            raise InputError(
                f"This server does not fetch from {host[:200]}:{port}; send the image as a data: URI, "
                "or ask the operator to allow that host with --fetch-from."
            )
        return parts.scheme, name, port, (parts.path or "/") + (f"?{parts.query}" if parts.query else "")


async def off_the_loop_if_large(work: Callable[[], Result], inputs: Sequence[Sized]) -> Result:
    return await asyncio.to_thread(work) if sum(map(len, inputs)) > LOOP_BYTES else work()


def is_link(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def check_pixels(images: Sequence[bytes]) -> None:
    """Reads only the headers. What is no image fails later, when it is decoded."""
    counts = list(map(pixel_count, images))
    if max(counts, default=0) > limits.IMAGE_PIXELS:
        raise TooLargeError(
            f"An image is over the limit of {limits.IMAGE_PIXELS // 10**6} megapixels; shrink it."
        )
    if sum(counts) > limits.REQUEST_PIXELS:
        raise TooLargeError(
            f"The images are over the limit of {limits.REQUEST_PIXELS // 10**6:,} megapixels in all; "
            "send fewer."
        )


def _decoded(text: str, number: int) -> bytes:
    encoded = text[text.find(";base64,", 0, 256) + len(";base64,") :] if text.startswith("data:") else text
    try:
        return pybase64.b64decode(encoded.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise InputError(
            f"Input {number} is not an image in base64; send it as data:image/jpeg;base64,..."
        ) from None


def _fetch(scheme: str, host: str, port: int, path: str) -> bytes:
    """It follows no redirect, which could lead anywhere."""
    connect = http.client.HTTPSConnection if scheme == "https" else http.client.HTTPConnection
    deadline, data = time.monotonic() + limits.URL_SECONDS, bytearray()
    try:
        with closing(connect(host, port, timeout=limits.URL_SECONDS)) as connection:
            connection.request("GET", path, headers={"User-Agent": "embedstore"})
            response = connection.getresponse()
            if response.status != 200:
                raise InputError(f"{host} answered {response.status}; give the URL of the image itself.")
            while block := response.read1(2**16):
                data += block
                if len(data) > limits.URL_BYTES:
                    raise TooLargeError(
                        f"An image at {host} is over the limit of {limits.URL_BYTES // 2**20} MB."
                    )
                if time.monotonic() > deadline:
                    raise TimeoutError
    except (OSError, http.client.HTTPException, UnicodeError) as error:
        raise InputError(
            f"Cannot fetch an image from {host} ({type(error).__name__}); check its URL."
        ) from error
    return bytes(data)
