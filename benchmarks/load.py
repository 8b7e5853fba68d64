"""A server process, and a load generator that takes as little as it can of the cores that they share."""

import asyncio
import base64
import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import numpy as np
import psutil


@contextmanager
def serving(command):
    """`command` has PORT where the number goes. Yields the port and the process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = psutil.Popen(
        [str(port if word == "PORT" else word) for word in command], stdout=subprocess.DEVNULL
    )
    try:
        while process.poll() is None:
            with suppress(OSError):
                if call(port, request("/health"))[0] == 200:
                    break
            time.sleep(0.2)
        else:
            raise SystemExit(f"{command[0]} did not start.")
        yield port, process
    finally:
        process.terminate()
        process.wait()


def embedstore(store, *arguments):
    return serving([sys.executable, "-m", "cli", "serve", "--port", "PORT", "--store", store, *arguments])


def request(path, body=None):
    content = b"" if body is None else json.dumps(body).encode()
    headers = f"Host: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
    return f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + content


def embedding_request(images, model):
    uris = [f"data:image/jpeg;base64,{base64.b64encode(data).decode()}" for data in images]
    return request(
        "/embeddings", {"model": model, "input": uris, "modality": "image", "encoding_format": "base64"}
    )


def vectors_of(body):
    return np.array(
        [np.frombuffer(base64.b64decode(row["embedding"]), np.float32) for row in json.loads(body)["data"]]
    )


class Connection:
    def __init__(self, port):
        self._port = port

    async def __aenter__(self):
        self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port, limit=2**22)
        return self

    async def __aexit__(self, *_):
        self._writer.close()

    async def send(self, message):
        """The status, the body and the seconds taken."""
        start, reader = time.perf_counter(), self._reader
        self._writer.write(message)
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        if b"content-length:" in head:
            body = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        else:
            chunks = []
            while size := int(await reader.readline(), 16):
                chunks.append(await reader.readexactly(size))
                await reader.readline()
            await reader.readline()
            body = b"".join(chunks)
        return int(head.split()[1]), body, time.perf_counter() - start


def call(port, message):
    async def once():
        async with Connection(port) as connection:
            return await connection.send(message)

    return asyncio.run(once())


async def drive(port, messages, clients=1, pause=0.0):
    """Each request's seconds. The clients share one iterator, and all replies must be 200."""
    messages, seconds = iter(messages), []

    async def client():
        async with Connection(port) as connection:
            for message in messages:
                status, body, taken = await connection.send(message)
                assert status == 200, body
                seconds.append(taken)
                await asyncio.sleep(pause)

    await asyncio.gather(*(client() for _ in range(clients)))
    return np.array(seconds)


def percentiles(seconds):
    middle, tail = 1000 * np.percentile(seconds, [50, 99])
    return f"{middle:.2f} ms, {tail:.2f} ms at p99, {1000 * seconds.max():.0f} ms at worst"
