"""Which rows stand for a cluster, found from a bounded number of its members."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embedstore.arrays import Rows, unit_length

SAMPLED_MEMBERS = 128


@dataclass(frozen=True)
class Members:
    """Row numbers, best example first, and the cluster's mean direction in each space."""

    typical: np.ndarray
    least_certain: np.ndarray
    centres: list[np.ndarray]


def describe_members(
    spaces: Sequence[Rows], labels: np.ndarray, confidence: np.ndarray, n_clusters: int
) -> list[Members]:
    """Typical rows are those of the more confident half that lie nearest to its centre."""
    order = np.lexsort((confidence, labels))
    described = []
    for rising in np.split(order, np.searchsorted(labels[order], np.arange(1, n_clusters))):
        unsure, sure = np.split(rising, [len(rising) // 2])
        sample = sure[:: -(len(sure) // SAMPLED_MEMBERS + 1)]
        vectors = [unit_length(space[sample]) for space in spaces]
        centres = [unit_length(rows.sum(axis=0)) for rows in vectors]
        closeness = np.sum([rows @ centre for rows, centre in zip(vectors, centres, strict=True)], axis=0)
        described.append(Members(sample[np.argsort(-closeness, kind="stable")], unsure, centres))
    return described
