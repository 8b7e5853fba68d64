"""The service on loopback, with CLIP B/32 and the load generator on the same cores."""

import argparse
import asyncio
import hashlib
import itertools
import json
import shlex
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa

from embedstore import Store
from embedstore.arrays import unit_length
from embedstore.store.keys import Keys, items_from_digests
from embedstore.store.segments import SpaceFolder
from harness import (
    CLIP,
    cheap_jpegs,
    peak_gflops,
    photographs,
    run_command,
    timed,
    tiny_model,
    write_folder,
    write_tars,
)
from load import (
    Connection,
    call,
    drive,
    embedding_request,
    embedstore,
    percentiles,
    request,
    serving,
    vectors_of,
)
from retrieval import build_index
from turtle_engine import discover

BATCH, REPEATED, MISSES = 32, 256, 1024
CLIENTS = 64


def batches(images, model=CLIP.name):
    return [embedding_request(images[start : start + BATCH], model) for start in range(0, len(images), BATCH)]


def per_second(port, messages, each, clients):
    return each * len(messages) / timed(lambda: asyncio.run(drive(port, messages, clients)))[1]


def embeddings(options, work):
    """Hits, beside the peer; then misses, beside the command."""
    images = list(photographs(REPEATED + MISSES, options.photos))
    repeated, new = images[:REPEATED], images[REPEATED:]
    print(f"JPEGs of {np.mean(list(map(len, images))) / 1000:.0f} kB")
    singles = [embedding_request([data], CLIP.name) for data in repeated]
    with embedstore(work / "served", "--model", CLIP.name) as (port, _):
        asyncio.run(drive(port, batches(repeated), 2))
        ours = per_second(port, batches(repeated) * 60, BATCH, 2)
        print(f"hits: {ours:,.0f} images/s; one: {percentiles(asyncio.run(drive(port, singles * 20)))}")

        async def both():
            misses = asyncio.create_task(drive(port, batches(new), 4))
            hits = itertools.takewhile(lambda _: not misses.done(), itertools.cycle(singles))
            return await drive(port, hits, pause=0.05)

        meanwhile, seconds = timed(lambda: asyncio.run(both()))
    write_folder(work / "new", new)
    write_folder(work / "few", repeated[: 2 * BATCH])
    whole, start_up = (
        run_command(work, "embed", folder, "--model", CLIP.name)[0] for folder in ("new", "few")
    )
    command = (MISSES - 2 * BATCH) / (whole - start_up)
    print(
        f"misses: {MISSES / seconds:.1f} images/s, "
        f"{MISSES / seconds / command:.0%} of the command's {command:.1f} without its start-up"
    )
    print(f"hits meanwhile: {percentiles(meanwhile)}", flush=True)
    if options.peer:
        with serving(shlex.split(options.peer)) as (port, _):
            asyncio.run(drive(port, batches(repeated), 2))
            theirs = per_second(port, batches(repeated), BATCH, 2)
        print(f"the peer, on the same images again: {theirs:.1f} images/s; ours is {ours / theirs:.0f}x")


def lookup(options, work):
    """Of 100,000 among a million random vectors."""
    store, rng = Store(work / "lookup"), np.random.default_rng(0)
    folder = SpaceFolder(store.layout, store.spaces_of([CLIP.name])[0])
    digests = [hashlib.sha256(b"%d" % number).digest() for number in range(1_000_000)]
    rows = rng.normal(size=(125_000, CLIP.width)).astype(np.float16)
    for start in range(0, len(digests), len(rows)):
        folder.commit([(Keys.of(items_from_digests(digests[start : start + len(rows)])), rows)])
    with embedstore(store.address, "--model", CLIP.name) as (port, _):
        for count in (1000, 100_000):
            rates = []
            for _ in range(5):
                chosen = rng.choice(len(digests), count, replace=False)
                body, seconds = call(
                    port, request("/v1/lookup", {"hashes": [digests[n].hex() for n in chosen]})
                )[1:]
                table, reading = timed(pa.ipc.open_stream(body).read_all)
                assert table["embedding"][-1].as_py() == rows[chosen[-1] % len(rows)].tolist()
                rates.append(count / (seconds + reading))
            print(f"lookup of {count:,}: {np.median(rates):,.0f} vectors/s", flush=True)


def search(options, work):
    """--vectors is a file such as patch_tokens.py makes. The queries are kept out of it."""
    store, rows = Store(work / "search"), np.load(options.vectors)
    asked = np.random.default_rng(0).choice(len(rows), 2200, replace=False)
    np.save(work / "rows.npy", np.delete(rows, asked, axis=0))
    count = len(store.import_vectors(work / "rows.npy", name="web", space="net"))
    recall = build_index("web", store=store).recall
    messages = [request("/v1/search", {"dataset": "web", "vector": rows[row].tolist()}) for row in asked]
    with embedstore(store.address) as (port, _):
        asyncio.run(drive(port, messages[:200]))
        print(
            f"search of {count:,}, recall {recall:.3f}: "
            f"{percentiles(asyncio.run(drive(port, messages[200:])))}",
            flush=True,
        )


def review(options, work):
    """What the page asks of a run of 100,000 images, which a tiny model has embedded."""
    write_tars(work / "tars", cheap_jpegs(100_000, (64, 48)), 10_000)
    store, model = Store(work / "review"), tiny_model(work)
    run = discover(work / "tars", work / "run", n_clusters=20, models=model, store=store)
    key, path = run.labels()["key"][-1].as_py(), "/v1/runs/run"
    with embedstore(store.address, run.path, "--model", model) as (port, _):
        for title, message in {
            "open": request(path),
            "clusters": request(path),
            "first map": request(f"{path}/map"),
            "map": request(f"{path}/map"),
            "members": request(f"{path}/images?cluster=cluster+0"),
            "image": request(f"/v1/datasets/tars/image?key={key}"),
            "search": request("/v1/search", {"dataset": "tars", "key": key, "k": 60}),
            "rename": request(f"{path}/rename", {"cluster": "cluster 0", "name": "a"}),
            "merge": request(f"{path}/merge", {"cluster": "cluster 1", "into": "a"}),
            "move": request(f"{path}/move", {"keys": [key], "into": "a"}),
            "split": request(f"{path}/split", {"cluster": "a"}),
            "labels": request(f"{path}/labels"),
        }.items():
            status, body, seconds = call(port, message)
            assert status == 200, body
            print(f"{title} {1000 * seconds:,.0f} ms", end="; ", flush=True)
    print()


def soak(options, work):
    """Each client sends hits, new images, searches and lookups. Every vector is checked."""
    store, statuses, checked = Store(work / "soak"), Counter(), 0
    images = list(photographs(REPEATED, options.photos))
    write_folder(work / "photos", images)
    dataset = store.embed(work / "photos", CLIP.name)
    truth, fresh = unit_length(dataset.vectors()[:]), itertools.count()

    async def client(port, rng, until):
        nonlocal checked
        async with Connection(port) as connection:
            while time.monotonic() < until:
                rows, kind = rng.choice(REPEATED, rng.integers(1, 9)), rng.random()
                sent = [images[row] for row in rows]
                if kind < 0.02:  # bytes after the end of a JPEG make it new, and leave its pixels
                    sent[0] += b"%d" % next(fresh)
                if kind < 0.9:
                    status, body, _ = await connection.send(embedding_request(sent, CLIP.name))
                    assert status != 200 or np.vecdot(vectors_of(body), truth[rows]).min() > 0.999
                    checked += len(rows) * (status == 200)
                elif kind < 0.95:
                    query = {"dataset": "photos", "key": dataset.keys[rows[0]], "k": 1}
                    status, body, _ = await connection.send(request("/v1/search", query))
                    assert status != 200 or json.loads(body)["hits"][0]["score"] > 0.9999
                else:
                    hashes = [hashlib.sha256(data).hexdigest() for data in sent]
                    status, body, _ = await connection.send(request("/v1/lookup", {"hashes": hashes}))
                    found = pa.ipc.open_stream(body).read_all()["embedding"].to_pylist()
                    assert np.vecdot(unit_length(np.array(found)), truth[rows]).min() > 0.9999
                statuses[status] += 1

    async def crowd(port, process):
        until, memory = time.monotonic() + 60 * options.minutes, []
        clients = asyncio.gather(*(client(port, np.random.default_rng(n), until) for n in range(CLIENTS)))
        while not (await asyncio.wait([clients], timeout=59))[0]:
            memory.append(round((process.memory_info().rss - process.memory_info().shared) / 1e6))
        await clients
        return memory

    with embedstore(store.address, "--model", CLIP.name) as (port, process):
        memory = asyncio.run(crowd(port, process))
    assert not store.verify().problems
    print(
        f"soak: replies {dict(statuses)}, {checked:,} right vectors, {next(fresh):,} of them new; "
        f"MB by the minute: {memory}"
    )


def main():
    parts = {part.__name__: part for part in (embeddings, lookup, search, review, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=["embeddings", "lookup", "review"])
    parser.add_argument("--photos", help="a folder of photographs to make the JPEGs from")
    parser.add_argument("--vectors", help="a .npy file, for search")
    parser.add_argument(
        "--peer", help=f"a command that serves CLIP B/32 as {CLIP.name} on 127.0.0.1, at PORT"
    )
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()
    print(f"Machine: {peak_gflops():.0f} GFLOP/s", flush=True)
    for name in options.parts:
        with tempfile.TemporaryDirectory() as work:
            parts[name](options, Path(work))


if __name__ == "__main__":
    main()
