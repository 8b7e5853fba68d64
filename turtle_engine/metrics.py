"""Scores of a labelling against true classes. They never steer a fit."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment
from scipy.special import entr


@dataclass(frozen=True)
class Scores:
    accuracy: float
    nmi: float
    ari: float


def contingency(classes: ArrayLike, clusters: ArrayLike) -> np.ndarray:
    """How many rows each class has in each cluster, both in sorted order."""
    across, down = (np.unique(labels, return_inverse=True)[1] for labels in (clusters, classes))
    shape = down.max() + 1, across.max() + 1
    return np.bincount(down * shape[1] + across, minlength=shape[0] * shape[1]).reshape(shape)


def clustering_accuracy(classes: ArrayLike, clusters: ArrayLike) -> float:
    """The share of rows that are right under the best one-to-one matching of clusters to classes."""
    return _matched_share(contingency(classes, clusters))


def score_clustering(classes: ArrayLike, clusters: ArrayLike) -> Scores:
    """Hungarian accuracy, NMI (with the paper's geometric normaliser) and ARI.

    The last two are scikit-learn's, whose import would be a fifth of a cached `discover`.
    """
    counts = contingency(classes, clusters)
    sizes = counts.sum(axis=1), counts.sum(axis=0), counts[counts > 0]
    return Scores(_matched_share(counts), _normalised_information(*sizes), _adjusted_rand_index(*sizes))


def _matched_share(counts: np.ndarray) -> float:
    return float(counts[linear_sum_assignment(counts, maximize=True)].sum() / counts.sum())


def _normalised_information(classes: np.ndarray, clusters: np.ndarray, cells: np.ndarray) -> float:
    if min(len(classes), len(clusters)) == 1:
        return float(len(classes) == len(clusters))
    first, second, joint = (entr(sizes / sizes.sum()).sum() for sizes in (classes, clusters, cells))
    return float(np.clip((first + second - joint) / np.sqrt(first * second), 0, 1))


def _adjusted_rand_index(classes: np.ndarray, clusters: np.ndarray, cells: np.ndarray) -> float:
    first, second, both, pairs = (
        int((n * (n - 1) // 2).sum()) for n in (classes, clusters, cells, cells.sum())
    )
    if first == second == both:
        return 1.0
    by_chance = first * second / pairs
    return (both - by_chance) / ((first + second) / 2 - by_chance)
