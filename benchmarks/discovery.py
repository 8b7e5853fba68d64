"""Label discovery on real features: accuracy, confidence, estimated K, few labels, derived sets and speed.

    python benchmarks/discovery.py --data FEATURES --parts accuracy count

Each .npz file in a --data folder holds `labels` and one 2-D array for each feature space.
True labels only score a fit, except for the few that the `known` part hands over.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.stats import gmean
from sklearn.metrics.cluster import contingency_matrix

from embedstore.devices import resolve_device
from turtle_engine import PaperRecipe, Turtle
from turtle_engine.baselines import kmeans_labels, linear_probe
from turtle_engine.metrics import clustering_accuracy
from turtle_engine.paper import paper_steps

KNOWN_PER_CLASS = 10
PLATEAU_STEPS = 1000  # the published recipe's accuracy has levelled off by this step


@dataclass(frozen=True)
class Features:
    name: str
    spaces: list[np.ndarray]
    classes: np.ndarray  # numbered from 0 without gaps

    @property
    def n_classes(self) -> int:
        return int(self.classes.max()) + 1

    def subset(self, rows: np.ndarray) -> "Features":
        classes = np.unique(self.classes[rows], return_inverse=True)[1]
        return Features(self.name, [space[rows] for space in self.spaces], classes)

    def fit(self, seed: int, device: str | None, known: np.ndarray | None = None) -> Turtle:
        return Turtle(self.n_classes, random_state=seed, device=device).fit(self.spaces, known=known)


def load(path: Path) -> Features:
    with np.load(path) as arrays:
        spaces = [arrays[name] for name in arrays.files if arrays[name].ndim == 2]
        return Features(path.stem, spaces, np.unique(arrays["labels"], return_inverse=True)[1])


def matched(classes: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Whether each row is right under the best matching of clusters to classes."""
    return linear_sum_assignment(contingency_matrix(classes, clusters), maximize=True)[1][classes] == clusters


def accuracy(data: Features, options: argparse.Namespace) -> dict[str, float]:
    whole, sure_half = [], []
    for seed in range(options.seeds):
        fitted = data.fit(seed, options.device)
        right = matched(data.classes, fitted.labels_)
        whole.append(100 * right.mean())
        sure_half.append(100 * right[np.argsort(-fitted.confidence_)[: len(right) // 2]].mean())
    kmeans = kmeans_labels(data.spaces, data.n_classes, data.spaces)
    return {
        "k-means": 100 * clustering_accuracy(data.classes, kmeans),
        "Turtle": float(np.mean(whole)),
        "worst seed": min(whole),
        "confident half": float(np.mean(sure_half)),
    }


def count(data: Features, options: argparse.Namespace) -> dict[str, float]:
    fits = [
        Turtle(random_state=seed, device=options.device).fit(data.spaces) for seed in range(options.seeds)
    ]
    estimates = [fitted.n_clusters_ for fitted in fits]
    return {
        "true K": data.n_classes,
        "lowest": min(estimates),
        "highest": max(estimates),
        "accuracy": 100 * float(np.mean([clustering_accuracy(data.classes, fit.labels_) for fit in fits])),
        "structure x 100": 100 * float(np.mean([fitted.structure_.score for fitted in fits])),
    }


def known(data: Features, options: argparse.Namespace) -> dict[str, float]:
    """Scored on the rows whose class was not given. Only discovery alone is allowed a matching."""
    scores = []
    for seed in range(options.seeds):
        rng = np.random.default_rng(seed)
        given = np.zeros(len(data.classes), bool)
        for rows in rows_by_class(data):
            given[rng.permutation(rows)[: min(KNOWN_PER_CLASS, (len(rows) + 1) // 2)]] = True
        truth = data.classes[~given]
        probed = linear_probe([space[given] for space in data.spaces], data.classes[given], data.spaces)
        alone = data.fit(seed, options.device).labels_
        guided = data.fit(seed, options.device, np.where(given, data.classes, -1)).labels_
        scores.append(
            [
                np.mean(probed[~given] == truth),
                clustering_accuracy(truth, alone[~given]),
                np.mean(guided[~given] == truth),
            ]
        )
    return dict(
        zip(["linear probe", "discovery alone", "with labels"], 100 * np.mean(scores, 0), strict=True)
    )


def derived(data: Features, options: argparse.Namespace) -> dict[str, float]:
    """Each column pair is k-means, then Turtle, on a harder draw from the set. Each seed draws afresh."""
    scores: dict[str, list[float]] = {}
    for seed in range(options.seeds):
        for name, draw in draws(data, np.random.default_rng(seed)):
            kmeans = kmeans_labels(draw.spaces, draw.n_classes, draw.spaces, seed=seed)
            for column, labels in (
                (f"{name}: k-means", kmeans),
                (name, draw.fit(seed, options.device).labels_),
            ):
                scores.setdefault(column, []).append(100 * clustering_accuracy(draw.classes, labels))
    return {column: float(np.mean(values)) for column, values in scores.items()}


def draws(data: Features, rng: np.random.Generator) -> Iterator[tuple[str, Features]]:
    by_class = rows_by_class(data)
    shuffled = [rng.permutation(by_class[number]) for number in rng.permutation(data.n_classes)]
    yield "half the classes", data.subset(np.concatenate(shuffled[: max(2, data.n_classes // 2)]))
    skewed = [rows[: max(8, len(rows) // rank)] for rank, rows in enumerate(shuffled, 1)]
    yield "sizes as 1/rank", data.subset(np.concatenate(skewed))
    yield "one space", Features(data.name, [data.spaces[rng.integers(len(data.spaces))]], data.classes)
    yield "200 rows", data.subset(rng.permutation(np.concatenate(shuffled[:10]))[:200])


def rows_by_class(data: Features) -> list[np.ndarray]:
    return [np.flatnonzero(data.classes == number) for number in range(data.n_classes)]


def speed(data: Features, options: argparse.Namespace) -> dict[str, float]:
    """Seconds. The recipe's steps all cost the same, so --paper-steps of them are timed and scaled."""
    recipe, device = PaperRecipe(), resolve_device(options.device)
    steps = paper_steps(
        data.spaces, data.n_classes, PaperRecipe(steps=options.paper_steps + 1), seed=0, device=device
    )
    next(steps)  # the first one loads the rows
    step = seconds(lambda: [heads[0][1].cpu() for heads in steps]) / options.paper_steps
    turtle = seconds(lambda: data.fit(0, options.device))
    kmeans = seconds(lambda: kmeans_labels(data.spaces, data.n_classes, data.spaces))
    return {
        "Turtle": turtle,
        "k-means": kmeans,
        "recipe": step * recipe.steps,
        "k-means / Turtle": kmeans / turtle,
        "recipe / Turtle": step * recipe.steps / turtle,
        f"{PLATEAU_STEPS} steps / Turtle": step * PLATEAU_STEPS / turtle,
    }


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


PARTS = {part.__name__: part for part in (accuracy, count, known, derived, speed)}


def report(part: str, sets: Sequence[Features], options: argparse.Namespace) -> None:
    """Prints one Markdown table, a row at a time."""
    digits, average, summary = (2, gmean, "geometric mean") if part == "speed" else (1, np.mean, "mean")

    def show(name: str, values: Sequence[float]) -> None:
        cells = [str(value) if isinstance(value, int) else f"{value:.{digits}f}" for value in values]
        print("|", " | ".join([name, *cells]), "|", flush=True)

    rows = []
    for data in sets:
        result = PARTS[part](data, options)
        if not rows:
            print("\n|", " | ".join([part, *result]), "|\n" + "|---" * (len(result) + 1) + "|")
        rows.append(list(result.values()))
        show(data.name, rows[-1])
    show(summary, average(rows, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--data", type=Path, action="append", required=True, help="a folder of .npz files; repeatable"
    )
    parser.add_argument("--sets", nargs="+", help="only the files of these names, without .npz")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device")
    parser.add_argument(
        "--paper-steps", type=int, default=30, help="steps of the recipe to time; 6000 is all of it"
    )
    options = parser.parse_args()

    paths = itertools.chain.from_iterable(sorted(folder.glob("*.npz")) for folder in options.data)
    sets = [load(path) for path in paths if not options.sets or path.stem in options.sets]
    if not sets:
        parser.error("found no .npz files to run on")
    print(f"{resolve_device(options.device)}, {torch.get_num_threads()} threads, {options.seeds} seeds")
    Turtle(2, device=options.device).fit(sets[0].spaces[0][:200])  # loads lazy libraries
    for part in options.parts:
        report(part, sets, options)


if __name__ == "__main__":
    main()
