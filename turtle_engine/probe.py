"""The linear probe: supervised logistic regression on frozen features."""

import warnings
from collections.abc import Callable

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

# NumPy and SciPy each bring a BLAS. On a small problem their threads fight, and take 25 times as long as one.
ONE_THREAD_PRODUCTS = 10**9

Probe = Callable[[np.ndarray], np.ndarray]


def fit_probe(features: np.ndarray, labels: np.ndarray, scale: np.ndarray | int = 1) -> Probe:
    """What labels other rows. Columns are multiplied by `scale`."""
    classes = np.unique(labels)
    if len(classes) == 1:
        return lambda rows: np.full(len(rows), classes[0])
    weight, bias = fit_logistic(features * scale, labels)
    return lambda rows: classes[((rows * scale) @ weight.T + bias).argmax(1)]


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
