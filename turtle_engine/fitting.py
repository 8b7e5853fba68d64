"""One fit by any of the solvers. `Turtle` wraps it for scikit-learn, which is slow to import."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from embedstore.devices import resolve_device
from embedstore.errors import InputError
from embedstore.progress import OnProgress
from turtle_engine.encoder import TaskEncoder
from turtle_engine.paper import PaperRecipe, fit_paper, search_paper
from turtle_engine.solver.counting import KSearch
from turtle_engine.solver.fit import Solution, fit_fast, survey
from turtle_engine.solver.inputs import UNKNOWN, as_known, as_spaces
from turtle_engine.solver.structure import Structure

PAPER_SOLVERS = {"paper": fit_paper, "paper-grid": search_paper}


@dataclass(frozen=True)
class Fit:
    """`Turtle` describes these, as its attributes."""

    labels: np.ndarray
    confidence: np.ndarray
    encoder: TaskEncoder
    suspects: np.ndarray
    k_search: KSearch | None
    structure: Structure

    @property
    def n_clusters(self) -> int:
        return self.encoder.n_clusters


def fit_clusters(
    data: Any,
    n_clusters: int | str,
    *,
    known: ArrayLike | None,
    solver: str,
    recipe: PaperRecipe | None,
    random_state: np.random.RandomState,
    device: str | torch.device | None,
    on_progress: OnProgress,
) -> Fit:
    spaces = as_spaces(data)
    classes = as_known(known, len(spaces[0]))
    count = _checked_n_clusters(n_clusters, solver, recipe, classes)
    seed, device = int(random_state.randint(2**31 - 1)), resolve_device(device)

    if solver == "fast":
        solution = fit_fast(spaces, count, classes, seed=seed, device=device, on_progress=on_progress)
    else:
        assert count is not None
        structure = survey(spaces, count, seed=seed, device=device)
        heads = PAPER_SOLVERS[solver](
            spaces, count, recipe or PaperRecipe(), seed=seed, device=device, on_progress=on_progress
        )
        solution = Solution(TaskEncoder(heads), structure)

    encoder = solution.encoder.to(torch.device("cpu"))
    outputs, confidence = encoder.label(spaces, device, on_progress)
    numbers = _numbers_by_size(outputs, encoder.n_clusters, n_fixed=classes.max() + 1)
    labels = numbers[outputs]
    overruled = np.flatnonzero((classes != UNKNOWN) & (classes != labels))
    suspects = np.union1d(overruled, solution.contradicted)
    return Fit(
        labels, confidence, encoder.renumbered(numbers), suspects, solution.k_search, solution.structure
    )


def _checked_n_clusters(
    n_clusters: int | str, solver: str, recipe: PaperRecipe | None, known: np.ndarray
) -> int | None:
    """The number of clusters, or None to estimate it, once the settings are seen to agree."""
    if solver != "fast" and solver not in PAPER_SOLVERS:
        raise InputError(f"There is no solver {solver!r}; use fast, paper or paper-grid.")
    if solver == "fast" and recipe is not None:
        raise InputError("The fast solver takes no recipe; leave it out, or use the paper solver.")
    if solver != "fast" and (known != UNKNOWN).any():
        raise InputError(f"The {solver} solver cannot use known labels; use the fast solver.")
    if n_clusters == "auto":
        if solver != "fast":
            raise InputError(
                f"The {solver} solver cannot estimate the number of clusters; "
                "give one, or use the fast solver."
            )
        return None
    if not isinstance(n_clusters, Integral) or n_clusters < 2:
        raise InputError(
            f"n_clusters={n_clusters!r} is no number of clusters; "
            "ask for 2 or more, or leave it out to have it estimated."
        )
    if n_clusters <= known.max():
        raise InputError(
            f"The known labels name {known.max() + 1} classes, more than the {n_clusters} "
            "clusters asked for; ask for at least as many."
        )
    return int(n_clusters)


def _numbers_by_size(labels: np.ndarray, n_clusters: int, n_fixed: int) -> np.ndarray:
    """Each cluster's final number: the first `n_fixed` keep theirs, and the rest follow, largest first."""
    sizes = np.bincount(labels, minlength=n_clusters)
    sizes[:n_fixed] = len(labels) + 1
    return np.argsort(np.argsort(-sizes, kind="stable"))
