"""Opening a space, looking keys up and reading rows, beside a bare np.memmap, at two sizes."""

import argparse
import tempfile
import timeit
from pathlib import Path

import numpy as np

from embedstore import Store
from embedstore.store.segments import SpaceFolder
from embedstore.store.vectors import Snapshot

BLOCK = 16_384


def best_of_three(work):
    return min(timeit.repeat(work, number=1, repeat=3))


def measure(folder, rows, width):
    rng = np.random.default_rng(0)
    bare = np.lib.format.open_memmap(folder / "rows.npy", "w+", np.float16, (rows, width))
    block = rng.normal(size=(BLOCK, width)).astype(np.float16)
    for start in range(0, rows, BLOCK):
        bare[start : start + BLOCK] = block[: rows - start]
    store = Store(folder / "store")
    importing = timeit.timeit(
        lambda: store.import_vectors(bare.filename, name="rows", space="rows"), number=1
    )

    dataset = store.dataset("rows")
    space_folder = SpaceFolder(dataset.layout, dataset.space())
    snapshot, vectors = Snapshot(space_folder), dataset.vectors()
    keys, chosen = dataset.vector_keys()[rng.integers(0, rows, 10**6)], rng.integers(0, rows, 10_000)

    def scan(array):
        for start in range(0, rows, BLOCK):
            np.require(array[start : start + BLOCK], requirements=["OWNDATA"])

    print(f"{rows:,} rows x {width} in {len(space_folder.live_commits())} segments; import {importing:.1f} s")
    print(f"  open the space          {best_of_three(lambda: Snapshot(space_folder)):8.4f} s")
    print(f"  look up a million keys  {best_of_three(lambda: snapshot.locate(keys)):8.4f} s")
    for title, read in {
        "10,000 random rows": lambda array: array[chosen],
        "copy out every row": scan,
    }.items():
        ours, peer = (best_of_three(lambda: read(array)) for array in (vectors, bare))  # noqa: B023
        print(f"  {title:23} {ours:8.4f} s, {ours / peer:.1f} times the time of np.memmap")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--width", type=int, default=128)
    options = parser.parse_args()
    for rows in (options.rows, 10 * options.rows):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), rows, options.width)


if __name__ == "__main__":
    main()
