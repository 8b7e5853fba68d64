"""What a discovery run is compared with. Each learns from `train` and labels `test`."""

from collections.abc import Sequence

import numpy as np
from sklearn.cluster import KMeans

from embedstore.arrays import side_by_side
from turtle_engine.probe import fit_probe


def kmeans_labels(
    train: Sequence[np.ndarray], n_clusters: int, test: Sequence[np.ndarray], *, seed: int = 0
) -> np.ndarray:
    """scikit-learn's k-means with 10 restarts. As in the paper, a single space is used raw."""
    fitted, labelled = (side_by_side(s) if len(s) > 1 else s[0].astype(np.float32) for s in (train, test))
    return KMeans(n_clusters, n_init=10, max_iter=1000, random_state=seed).fit(fitted).predict(labelled)


def linear_probe(train: Sequence[np.ndarray], labels: np.ndarray, test: Sequence[np.ndarray]) -> np.ndarray:
    """Supervised logistic regression on the raw features."""
    return fit_probe(np.hstack(train, dtype=np.float32), labels)(np.hstack(test, dtype=np.float32))
