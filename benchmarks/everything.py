"""Times every feature but training, as a command, in Python and over HTTP, beside a peer, at three sizes.

It needs no network and no data. The table goes to stdout, and each timing to stderr as it is made.
"""

import argparse
import compileall
import secrets
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from everything_features import FEATURES, with_needs
from everything_inputs import Inputs, write_bundle, write_models
from everything_report import ROUTES, report
from everything_routes import by_call, by_command, by_http, with_the_store_so_far
from load import embedstore

PACKAGES = ("cli", "embedstore", "retrieval", "transfer_engine", "turtle_engine")


def measure(inputs, parts, routes):
    """Yields a feature, a route and its cost. What the Python route leaves is where the others start."""
    for feature in with_needs(parts):
        is_timed = feature.name in parts
        if is_timed and "cli" in routes:
            yield feature, "cli", by_command(feature, inputs)
        yield feature, "python", by_call(feature, inputs, "python")
        if feature.peer and "peer" in routes:
            yield feature, "peer", by_call(feature, inputs, "peer")
    served = [feature for feature in with_needs(parts) if feature.http and "http" in routes]
    if any(feature.name in parts for feature in served):
        folders = filter(Path.exists, [inputs / "python/tiles-run", Path(inputs.model("bundle"))])
        store = with_the_store_so_far(inputs, "http") / "store"
        with embedstore(store, "--model", inputs.model("tiny"), *folders) as (port, server):
            yield from ((feature, "http", by_http(feature, inputs, port, server)) for feature in served)


def main():
    timed = [name for name, feature in FEATURES.items() if feature.command]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=timed, default=timed)
    parser.add_argument(
        "--routes", nargs="+", choices=ROUTES, default=list(ROUTES), help="python always runs"
    )
    parser.add_argument("--rows", type=int, default=10_000, help="of the large input")
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="cpu suits a busy machine")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(2**32), help="default: a fresh one")
    options, start = parser.parse_args(), time.perf_counter()
    if options.rows < 2000:
        parser.error("--rows must be at least 2000")

    for package in PACKAGES:  # as pip does when it installs them
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    rng, costs = np.random.default_rng(options.seed), defaultdict(list)
    torch.manual_seed(options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        write_models(folder)
        if "predict-bundle" in options.parts:
            write_bundle(folder, rng)
        for rows in (options.rows // 10, options.rows, options.rows * 10):
            (inputs := Inputs(folder / str(rows), rows)).write(rng)
            for feature, route, cost in measure(inputs, options.parts, options.routes):
                costs[feature.name, route].append(cost)
                figures = "{:7.2f} s {:7.2f} s of CPU {:6.0f} MB".format(*cost)
                print(f"{figures}  {feature.name}, {route}, {inputs.counts[feature.unit]:,}", file=sys.stderr)
    print(
        report(
            [FEATURES[name] for name in timed if name in options.parts], costs, inputs.counts, options.clock
        )
    )
    print(f"\nSeed {options.seed}; the whole run took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
