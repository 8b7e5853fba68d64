"""Checks the paper's solver and the zero-shot baseline against figures that others have measured.

    python benchmarks/published_figures.py --data FEATURES paper
    python benchmarks/published_figures.py --data FEATURES zero-shot

FEATURES holds <set>.npz with `clip` (OpenAI's ViT-B/32), `dino` (DINOv2-S), `labels` and `classes`.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from embedstore import Store
from embedstore.arrays import unit_length
from embedstore.backbones.catalogue import catalogue
from turtle_engine import Turtle
from turtle_engine.metrics import clustering_accuracy
from turtle_engine.runs.naming import name_vectors

# The authors' script with its defaults, on these features; and open_clip's table of results.
AUTHORS = {"cifar10-skew": 39.2, "cifar10": 95.8}
OPEN_CLIP = {"cifar10": 89.8, "cifar100": 64.2}


def paper_accuracy(features):
    turtle = Turtle(len(features["classes"]), solver="paper", random_state=0)
    return clustering_accuracy(features["labels"], turtle.fit_predict([features["clip"], features["dino"]]))


def zero_shot_accuracy(features):
    entry = catalogue()["clip-vit-b32"]
    with tempfile.TemporaryDirectory() as folder:
        words = name_vectors(Store(folder), entry.space(entry.revision), features["classes"].tolist())
    return np.mean((unit_length(features["clip"]) @ words.T).argmax(axis=1) == features["labels"])


def main():
    checks = {"paper": (paper_accuracy, AUTHORS), "zero-shot": (zero_shot_accuracy, OPEN_CLIP)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=checks)
    parser.add_argument("--data", type=Path, required=True)
    options = parser.parse_args()
    measure, published = checks[options.check]
    for name, figure in published.items():
        start = time.process_time()
        accuracy = 100 * measure(np.load(options.data / f"{name}.npz"))
        seconds = time.process_time() - start
        print(f"{name}: {accuracy:.1f} here, {figure} published ({seconds:.0f} CPU seconds)", flush=True)


if __name__ == "__main__":
    main()
