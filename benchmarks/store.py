"""Reading from the store, beside np.memmap, zarr and, if `pylance` is installed, Lance. Caches are warm."""

import argparse
import importlib.util
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import zarr

from embedstore import Store
from embedstore.store.segments import SpaceFolder
from embedstore.store.vectors import Snapshot
from harness import best_time, timed

BLOCK = 16_384


def imported(folder, rows, width):
    bare = np.lib.format.open_memmap(folder / "rows.npy", "w+", np.float16, (rows, width))
    block = np.random.default_rng(0).normal(size=(BLOCK, width)).astype(np.float16)
    for start in range(0, rows, BLOCK):
        bare[start : start + BLOCK] = block[: rows - start]
    store = Store(folder / "store")
    seconds = timed(lambda: store.import_vectors(bare.filename, name="rows", space="rows"))[1]
    print(f"{rows:,} rows x {width} in {store.usage()[0].segments} segments; import {seconds:.1f} s")
    return bare, store


def other_formats(folder, bare):
    """For each, a function from row numbers to rows."""
    for rows in (16, 1024):
        layout = {"chunks": (rows, bare.shape[1]), "shards": (8 * BLOCK, bare.shape[1]), "compressors": None}
        array = zarr.create_array(folder / f"{rows}.zarr", data=bare, **layout)
        yield f"zarr, chunks of {rows}", array.oindex.__getitem__
    if importlib.util.find_spec("lance"):
        import lance

        column = pa.FixedSizeListArray.from_arrays(np.asarray(bare).ravel(), bare.shape[1])
        table = lance.write_dataset(pa.table({"vector": column}), folder / "rows.lance")
        yield "Lance", table.take


def reading(folder, rows, width):
    bare, store = imported(folder, rows, width)
    vectors, chosen = store.dataset("rows").vectors(), np.random.default_rng(1).integers(0, rows, 10_000)

    def scan(array):
        return sum(int(array[at : at + BLOCK].view(np.uint16).max()) for at in range(0, rows, BLOCK))

    ours, peer = best_time(lambda: scan(vectors), 5), best_time(lambda: scan(bare), 5)
    print(f"  scan: {bare.nbytes / ours / 1e9:.1f} GB/s, {peer / ours:.0%} of the speed of np.memmap")
    ours = best_time(lambda: vectors[chosen], 5)
    print(f"  10,000 random rows: {1000 * ours:.1f} ms")
    for name, read in [("np.memmap", bare.__getitem__), *other_formats(folder, bare)]:
        peer = best_time(lambda: read(chosen), 5)  # noqa: B023
        print(f"    {name}: {1000 * peer:.1f} ms, {peer / ours:.1f} times as long")


def lookups(folder, rows, width):
    store = imported(folder, rows, width)[1]

    def open_space():
        dataset = Store(store.address).dataset("rows")
        return Snapshot(SpaceFolder(dataset.layout, dataset.space()))

    snapshot = open_space()
    keys = store.dataset("rows").vector_keys()[np.random.default_rng(1).integers(0, rows, 10**6)]
    print(f"  open the store, the dataset and the space: {best_time(open_space):.3f} s")
    print(f"  look up a million keys: {best_time(lambda: snapshot.locate(keys)):.3f} s")
    print(f"  align every row of the dataset: {best_time(lambda: store.dataset('rows').vectors(), 1):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    rows = parser.parse_args().rows
    for measure, *shape in [(reading, rows, 512), (lookups, rows // 2, 128), (lookups, 5 * rows, 128)]:
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), *shape)


if __name__ == "__main__":
    main()
