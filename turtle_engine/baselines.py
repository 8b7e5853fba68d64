"""What a discovery run is compared with. Each learns from `train` and labels `test`."""

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from embedstore.arrays import side_by_side

# NumPy and SciPy each bring a BLAS. On a small problem their threads fight, and take 25 times as long as one.
ONE_THREAD_PRODUCTS = 10**9


def kmeans_labels(
    train: Sequence[np.ndarray], n_clusters: int, test: Sequence[np.ndarray], *, seed: int = 0
) -> np.ndarray:
    """scikit-learn's k-means with 10 restarts. As in the paper, a single space is used raw."""
    fitted, labelled = (side_by_side(s) if len(s) > 1 else s[0].astype(np.float32) for s in (train, test))
    return KMeans(n_clusters, n_init=10, max_iter=1000, random_state=seed).fit(fitted).predict(labelled)


def linear_probe(train: Sequence[np.ndarray], labels: np.ndarray, test: Sequence[np.ndarray]) -> np.ndarray:
    """Supervised logistic regression on the raw features."""
    if len(np.unique(labels)) == 1:
        return np.repeat(labels[0], len(test[0]))
    fitted, labelled = (np.hstack(spaces, dtype=np.float32) for spaces in (train, test))
    weight, bias = fit_logistic(fitted, labels)
    return np.unique(labels)[(labelled @ weight.T + bias).argmax(1)]


def fit_logistic(features: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row of weights and a bias for each class, in sorted order, with an inverse L2 strength of 1."""
    # The intercept is not penalised, so centring leaves the optimum alone and only speeds L-BFGS up.
    centre = features.mean(0)
    threads = 1 if features.size * len(np.unique(labels)) < ONE_THREAD_PRODUCTS else None
    with warnings.catch_warnings(), threadpool_limits(threads):
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        model = LogisticRegression(max_iter=1000).fit(features - centre, labels)
    weight, bias = model.coef_, model.intercept_ - model.coef_ @ centre
    if len(weight) == 1:  # of two classes, scikit-learn keeps only the difference
        return np.vstack([-weight, weight]) / 2, np.hstack([-bias, bias]) / 2
    return weight, bias
