"""`Turtle`, the scikit-learn face of label discovery."""

from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from embedstore.progress import OnProgress, ignore_progress
from turtle_engine.fitting import fit_clusters
from turtle_engine.paper import PaperRecipe


class Turtle(ClusterMixin, BaseEstimator):
    """Finds the labelling that linear classifiers fit with the largest margin in the given spaces.

    Parameters
    ----------
    n_clusters : int or "auto"
        How many clusters to find, known classes included. "auto" estimates it.
    solver : "fast", "paper" or "paper-grid"
        The default solver, one run of the published recipe, or the paper's search over 50 runs.
    recipe : PaperRecipe, optional
        Settings of the two paper solvers.
    random_state : int, RandomState or None
        The same integer gives the same labels.
    device : str or torch.device, optional
        The default is the best one present.
    on_progress : callable, optional
        Receives a `Progress` as the fit advances.

    Attributes
    ----------
    labels_ : (rows,) array
        Equal to `predict(X)`, for rows of known class too.
    confidence_ : (rows,) array
        In 0..1. It ranks rows, and is not a probability.
    n_clusters_ : int
    encoder_ : TaskEncoder
        Labels new rows, and can be saved.
    suspects_ : array
        Numbers of the rows whose known class disagrees with the result.
    k_search_ : KSearch or None
        The evidence for the estimate; None when `n_clusters` was given.
    structure_ : Structure
        Whether the rows form groups at all.
    """

    def __init__(
        self,
        n_clusters: int | str = "auto",
        *,
        solver: str = "fast",
        recipe: PaperRecipe | None = None,
        random_state: int | np.random.RandomState | None = None,
        device: str | torch.device | None = None,
        on_progress: OnProgress | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.solver = solver
        self.recipe = recipe
        self.random_state = random_state
        self.device = device
        self.on_progress = on_progress

    def fit(self, X: Any, y: None = None, *, known: ArrayLike | None = None) -> Self:
        """Cluster `X`: one 2-D array, or a list of them with aligned rows. `y` is ignored.

        `known` gives a class number from 0 for some rows and -1 for the rest. Class c becomes
        cluster c; discovered clusters follow, the largest first.
        """
        fit = fit_clusters(
            X,
            self.n_clusters,
            known=known,
            solver=self.solver,
            recipe=self.recipe,
            random_state=check_random_state(self.random_state),
            device=self.device,
            on_progress=self.on_progress or ignore_progress,
        )
        self.labels_, self.confidence_, self.suspects_ = fit.labels, fit.confidence, fit.suspects
        self.encoder_, self.k_search_, self.structure_ = fit.encoder, fit.k_search, fit.structure
        self.n_clusters_, self.n_features_in_ = fit.n_clusters, sum(fit.encoder.widths)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The cluster of each row of `X`, which holds the fitted spaces in the same order."""
        check_is_fitted(self)
        return self.encoder_.label(X, self.device)[0]

    def predict_proba(self, X: Any) -> np.ndarray:
        """(rows, clusters) probabilities."""
        check_is_fitted(self)
        return self.encoder_.predict_proba(X, self.device)
