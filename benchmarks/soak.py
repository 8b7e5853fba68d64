"""kill -9 at random points of `embed`, `compact` and `rm`. After each, nothing is lost and all is sound."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from embedstore import Store
from embedstore.store import segments, writer
from harness import cheap_jpegs, tiny_model, write_tars

IMAGES = 4000


def command(*arguments):
    from cli.main import main

    # Far more commits, merges and sweeps than usual, so that kills land in them.
    writer.COMMIT_SECONDS, writer.MERGE_WIDTH, writer.SWEEP_SECONDS = 0.02, 3, 0
    segments.RECORD_GRACE_SECONDS = 0.1
    sys.argv, sys.stdout = ["embedstore", *map(str, arguments)], Path(os.devnull).open("w")  # noqa: SIM115
    main()


def held(store):
    return sum(row.vectors for row in store.usage())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["cli.main", "embedstore.store.store", "embedstore.extraction.lanes", "zarr"]
    )
    rng, kills = np.random.default_rng(options.seed), dict.fromkeys(["embed", "compact", "rm"], 0)

    def is_killed(within_seconds, *arguments):
        process = context.Process(target=command, args=(*arguments, "--store", store.address))
        process.start()
        process.join(rng.uniform(0, within_seconds))
        process.kill()
        process.join()
        assert process.exitcode in (0, -9), f"{arguments} failed"
        kills[arguments[0]] += process.exitcode != 0
        assert (problems := store.verify().problems) == [], problems
        return process.exitcode != 0

    with tempfile.TemporaryDirectory() as scratch:
        folder, start = Path(scratch), time.perf_counter()
        write_tars(folder / "in", cheap_jpegs(IMAGES, (32, 32)), 700)
        model, store = tiny_model(folder), Store(folder / "store")
        expected = np.array(Store(folder / "undisturbed").embed(folder / "in", model).vectors())
        store.layout.create()
        while sum(kills.values()) < options.kills:
            before = held(store)
            while is_killed(0.8, "embed", folder / "in", "-m", model):
                assert before <= held(store) <= IMAGES
                before = held(store)
                if before == IMAGES:
                    store.embed(folder / "in", model)
                    break
            assert held(store) == IMAGES, "some vectors were computed twice"
            while is_killed(0.4, "compact") and rng.random() < 0.8:
                assert held(store) == IMAGES
            np.testing.assert_allclose(store.dataset("in").vectors(), expected, atol=0.05)
            while store.datasets():
                is_killed(0.3, "rm", "in")
            assert store.compact().vectors == 0
    print(f"Kills: {kills}, in {time.perf_counter() - start:.0f} s. Nothing was lost, damaged or done twice.")


if __name__ == "__main__":
    main()
