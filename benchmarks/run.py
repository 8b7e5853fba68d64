"""Runs the GPU tests, where there is a GPU, and then the timings, on the best device present.

It needs no network and no data: without them it uses random weights, and images and features of its own.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", help="a folder of images for the extraction timing")
    parser.add_argument(
        "--features", help="a folder of .npz feature sets, which adds the discovery benchmark"
    )
    parser.add_argument("--random-weights", action="store_true", help="do not even try the hub")
    options = parser.parse_args()

    gpu = torch.cuda.is_available()
    extraction = ["--data", options.images] if options.images else []
    weights = ["--random-weights"] * options.random_weights
    steps = [
        ["-m", "pytest", "-m", "gpu", ROOT / "tests"] if gpu else None,
        [ROOT / "benchmarks/extraction.py", *extraction, *weights],
        [ROOT / "benchmarks/gpu_tars.py", *weights] if gpu else None,
        [ROOT / "benchmarks/discovery_scale.py", *([] if gpu else ["--rows", "128000"])],
        [ROOT / "benchmarks/discovery.py", "--data", options.features] if options.features else None,
        [ROOT / "benchmarks/store.py"],
        [ROOT / "benchmarks/sources.py"],
        [ROOT / "benchmarks/commands.py"],
    ]
    failed = 0
    for step in filter(None, steps):
        print(f"\n== python {' '.join(map(str, step))}", flush=True)
        failed += subprocess.run([sys.executable, *step]).returncode != 0
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
