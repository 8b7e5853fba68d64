"""Scores of a labelling against true classes. They never steer a fit."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score
from sklearn.metrics.cluster import contingency_matrix


@dataclass(frozen=True)
class Scores:
    accuracy: float
    nmi: float
    ari: float


def clustering_accuracy(classes: ArrayLike, clusters: ArrayLike) -> float:
    """The share of rows that are right under the best one-to-one matching of clusters to classes."""
    counts = contingency_matrix(classes, clusters)
    return float(counts[linear_sum_assignment(counts, maximize=True)].sum() / counts.sum())


def score_clustering(classes: ArrayLike, clusters: ArrayLike) -> Scores:
    """Hungarian accuracy, NMI (with the paper's geometric normaliser) and ARI."""
    _, class_ids = np.unique(classes, return_inverse=True)
    return Scores(
        accuracy=clustering_accuracy(class_ids, clusters),
        nmi=float(normalized_mutual_info_score(class_ids, clusters, average_method="geometric")),
        ari=float(adjusted_rand_score(class_ids, clusters)),
    )
