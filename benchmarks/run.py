"""Runs the GPU tests, where there is a GPU, and then the timings, on the best device present.

It needs no network and no data: without them it uses random weights, and images and features of its own.
Each option that gives data adds the scripts that need it.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--images", help="a folder of photographs: for extraction, and adds service, duplicates"
    )
    parser.add_argument(
        "--classes", help="a folder of class folders: adds diagnosis, fast_accuracy, patch_tokens and search"
    )
    parser.add_argument("--features", help="a folder of .npz feature sets: adds discovery")
    parser.add_argument("--tasks", help="distillation.py's --data: adds it, adaptation and live_teacher")
    parser.add_argument("--store", help="keeps the vectors of that data between runs")
    parser.add_argument(
        "--also",
        action="append",
        default=[],
        metavar="'SCRIPT ARGUMENTS'",
        help="any other script; repeatable",
    )
    parser.add_argument("--only", nargs="+", metavar="SCRIPT", help="just these, without .py")
    parser.add_argument("--list", action="store_true", help="print the commands, and run none")
    parser.add_argument("--random-weights", action="store_true", help="do not even try the hub")
    return parser.parse_args()


def scripts(options, gpu, scratch):
    """Yields each one's name and arguments."""
    weights, store = (
        ["--random-weights"] * options.random_weights,
        ["--store", options.store or scratch / "store"],
    )
    yield "extraction", *(["--data", options.images] if options.images else []), *weights
    if gpu:
        yield "gpu_tars", *weights
    yield "discovery_scale", *([] if gpu else ["--rows", "128000"])
    yield from [("store",), ("sources",), ("everything",)]
    if sys.platform == "linux":
        yield ("limits",)
    if options.images:
        yield "service", "--photos", options.images
        yield "duplicates", options.images, *store
    if options.classes:
        yield "diagnosis", "--data", options.classes
        yield "fast_accuracy", options.classes, *store
        yield "patch_tokens", options.classes, "--out", scratch / "tokens.npy"
        yield "search", scratch / "tokens.npy"
    if options.features:
        yield "discovery", "--data", options.features
    if options.tasks:
        yield "distillation", "--data", options.tasks, *store
        yield "adaptation", "--data", options.tasks, *store
        yield "live_teacher", "--data", Path(options.tasks, "eurosat"), *store
    yield from map(shlex.split, options.also)


def main():
    options, gpu, failed = parse_options(), torch.cuda.is_available(), 0
    with tempfile.TemporaryDirectory() as scratch:
        steps = [["-m", "pytest", "-m", "gpu", ROOT / "tests"]] if gpu and not options.only else []
        steps += [
            [ROOT / "benchmarks" / f"{Path(name).stem}.py", *arguments]
            for name, *arguments in scripts(options, gpu, Path(scratch))
            if not options.only or Path(name).stem in options.only
        ]
        if not steps:
            sys.exit("--only names no script that these options run; --list shows those.")
        for step in steps:
            print(f"\n== python {shlex.join(map(str, step))}", flush=True)
            failed += not options.list and subprocess.run([sys.executable, *step]).returncode != 0
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
