"""The largest requests that the service allows, all at once, to a server whose memory is capped.

Prints each kind's replies and the server's peak memory. It needs Linux, and no network or data.
"""

import argparse
import asyncio
import io
import itertools
import resource
import secrets
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from PIL import Image

from embedstore.service import limits
from harness import own_megabytes, tiny_model
from load import Connection, call, embedding_request, embedstore, request

_serial = itertools.count()


def picture(mode, pixels, kind):
    side = int(pixels**0.5)
    Image.new(mode, (side, side), "teal").save(file := io.BytesIO(), kind)
    return file.getvalue()


def distinct(image, count):
    """Decoders ignore what follows an image, and the cache does not."""
    return embedding_request([image + b"%d" % next(_serial) for _ in range(count)], "tiny")


def loads():
    """For each kind of load, the requests that are sent together."""
    largest, most = picture("RGBA", limits.IMAGE_PIXELS, "PNG"), limits.REQUEST_PIXELS // limits.IMAGE_PIXELS
    small = picture("RGB", 64**2, "JPEG")
    heavy = small + bytes(limits.BODY_BYTES * 3 // 4 - 4096)
    hashes = [secrets.token_hex(32) for _ in range(limits.HASHES)]
    yield "most pixels", [distinct(largest, most) for _ in range(2)]
    yield "too many pixels", [distinct(largest, most + 1) for _ in range(8)]
    yield "largest bodies", [distinct(heavy, 1) for _ in range(16)]
    yield "most images", [distinct(small, limits.BATCH) for _ in range(16)]
    yield "most hashes", [request("/v1/lookup", {"hashes": hashes})] * 64
    yield "most values", [request("/embeddings", {"input": [[]] * (2 * 2**20)})] * 32
    yield "most requests", [distinct(small, 1) for _ in range(limits.REQUESTS_IN_FLIGHT + 200)]


async def statuses(port, messages):
    async def status(message):
        try:
            async with Connection(port) as connection:
                return (await connection.send(message))[0]
        except (OSError, EOFError, ValueError):
            return "closed"

    return dict(Counter(await asyncio.gather(*map(status, messages))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10, help="of writable address space, used or not")
    cap = int(parser.parse_args().gigabytes * 1e9)
    with (
        tempfile.TemporaryDirectory() as scratch,
        ThreadPoolExecutor(1) as pool,
        embedstore(Path(scratch, "store"), "--model", tiny_model(Path(scratch))) as (port, server),
    ):
        server.rlimit(resource.RLIMIT_DATA, (cap, cap))
        for name, messages in loads():
            start, peak = time.perf_counter(), 0
            replies = pool.submit(asyncio.run, statuses(port, messages))
            while wait([replies], timeout=0.02).not_done:
                peak = max(peak, own_megabytes(server))
            print(f"{name}: {replies.result()} in {time.perf_counter() - start:.1f} s, {peak:,.0f} MB")
            assert call(port, request("/health"))[0] == 200


if __name__ == "__main__":
    main()
