"""`Turtle`, the scikit-learn face of label discovery."""

from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from embedstore.devices import resolve_device
from embedstore.errors import InputError
from embedstore.progress import OnProgress, ignore_progress
from turtle_engine.encoder import TaskEncoder
from turtle_engine.paper import PaperRecipe, fit_paper, search_paper
from turtle_engine.solver.fit import Solution, fit_fast, survey
from turtle_engine.solver.inputs import UNKNOWN, as_known, as_spaces

PAPER_SOLVERS = {"paper": fit_paper, "paper-grid": search_paper}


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
        spaces = as_spaces(X)
        classes = as_known(known, len(spaces[0]))
        n_clusters = self._checked_n_clusters(classes)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        device = resolve_device(self.device)
        on_progress = self.on_progress or ignore_progress

        if self.solver == "fast":
            solution = fit_fast(
                spaces, n_clusters, classes, seed=seed, device=device, on_progress=on_progress
            )
        else:
            assert n_clusters is not None
            structure = survey(spaces, n_clusters, seed=seed, device=device)
            heads = PAPER_SOLVERS[self.solver](
                spaces,
                n_clusters,
                self.recipe or PaperRecipe(),
                seed=seed,
                device=device,
                on_progress=on_progress,
            )
            solution = Solution(TaskEncoder(heads), structure)

        encoder = solution.encoder.to(torch.device("cpu"))
        labels, self.confidence_ = encoder.label(spaces, device, on_progress)
        numbers = _numbers_by_size(labels, encoder.n_clusters, n_fixed=classes.max() + 1)
        self.encoder_ = encoder.renumbered(numbers)
        self.labels_ = numbers[labels]
        self.n_clusters_ = encoder.n_clusters
        self.n_features_in_ = sum(encoder.widths)
        overruled = np.flatnonzero((classes != UNKNOWN) & (classes != self.labels_))
        self.suspects_ = np.union1d(overruled, solution.contradicted)
        self.k_search_ = solution.k_search
        self.structure_ = solution.structure
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The cluster of each row of `X`, which holds the fitted spaces in the same order."""
        check_is_fitted(self)
        return self.encoder_.label(X, self.device)[0]

    def predict_proba(self, X: Any) -> np.ndarray:
        """(rows, clusters) probabilities."""
        check_is_fitted(self)
        return self.encoder_.predict_proba(X, self.device)

    def _checked_n_clusters(self, known: np.ndarray) -> int | None:
        """The number of clusters, or None to estimate it, once the settings are seen to agree."""
        if self.solver != "fast" and self.solver not in PAPER_SOLVERS:
            raise InputError(f"There is no solver {self.solver!r}; use fast, paper or paper-grid.")
        if self.solver == "fast" and self.recipe is not None:
            raise InputError("The fast solver takes no recipe; leave it out, or use the paper solver.")
        if self.solver != "fast" and (known != UNKNOWN).any():
            raise InputError(f"The {self.solver} solver cannot use known labels; use the fast solver.")
        if self.n_clusters == "auto":
            if self.solver != "fast":
                raise InputError(
                    f"The {self.solver} solver cannot estimate the number of clusters; "
                    "give one, or use the fast solver."
                )
            return None
        if not isinstance(self.n_clusters, Integral) or self.n_clusters < 2:
            raise InputError(
                f"n_clusters={self.n_clusters!r} is no number of clusters; "
                "ask for 2 or more, or leave it out to have it estimated."
            )
        if self.n_clusters <= known.max():
            raise InputError(
                f"The known labels name {known.max() + 1} classes, more than the {self.n_clusters} "
                "clusters asked for; ask for at least as many."
            )
        return int(self.n_clusters)


def _numbers_by_size(labels: np.ndarray, n_clusters: int, n_fixed: int) -> np.ndarray:
    """Each cluster's final number: the first `n_fixed` keep theirs, and the rest follow, largest first."""
    sizes = np.bincount(labels, minlength=n_clusters)
    sizes[:n_fixed] = len(labels) + 1
    return np.argsort(np.argsort(-sizes, kind="stable"))
