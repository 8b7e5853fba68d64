"""What --fast costs in accuracy: discovery and a linear probe, on folders of class folders."""

import argparse

import numpy as np
from sklearn.model_selection import StratifiedKFold

from embedstore import Store
from embedstore.backbones.catalogue import preset_models
from turtle_engine import Turtle
from turtle_engine.baselines import linear_probe
from turtle_engine.metrics import clustering_accuracy

SEEDS = 5


def accuracies(dataset):
    spaces = [np.float32(dataset.vectors(space)) for space in dataset.spaces]
    names, classes = np.unique(dataset.labels, return_inverse=True)
    fits = (Turtle(len(names), random_state=seed).fit_predict(spaces) for seed in range(SEEDS))
    probed = np.empty_like(classes)
    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(classes, classes):
        probed[test] = linear_probe([s[train] for s in spaces], classes[train], [s[test] for s in spaces])
    return 100 * np.array(
        [np.mean([clustering_accuracy(classes, f) for f in fits]), np.mean(probed == classes)]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--store", required=True, help="keeps the vectors between runs")
    options = parser.parse_args()
    store, changes = Store(options.store), []
    for folder in options.folders:
        exact, fast = (
            accuracies(store.embed(folder, [model + suffix for model in preset_models()]))
            for suffix in ("", "@fast")
        )
        changes.append(fast - exact)
        print(
            f"{folder}: discovery {exact[0]:.1f} to {fast[0]:.1f}, probe {exact[1]:.1f} to {fast[1]:.1f}",
            flush=True,
        )
    print("Mean change: discovery {:+.1f}, probe {:+.1f}".format(*np.mean(changes, axis=0)))


if __name__ == "__main__":
    main()
