"""The default solver from end to end."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from embedstore.arrays import Rows
from embedstore.errors import InputError
from embedstore.progress import OnProgress, Progress
from turtle_engine.encoder import TaskEncoder
from turtle_engine.solver.counting import KSearch, estimate_count
from turtle_engine.solver.finishing import as_encoder, refit_on_all_rows, revive_empty_clusters
from turtle_engine.solver.geometry import prepare
from turtle_engine.solver.inputs import UNKNOWN
from turtle_engine.solver.problem import pose
from turtle_engine.solver.sampling import Sample, draw_sample, without_near_copies
from turtle_engine.solver.search import search
from turtle_engine.solver.structure import Structure, measure_structure

SAMPLED_ROWS = 16_000
SAMPLED_ROWS_PER_CLUSTER = 30
# Rows times clusters. The search holds a few float32 tables of twice this size.
LARGEST_TABLE = 30_000_000


@dataclass(frozen=True)
class Solution:
    encoder: TaskEncoder
    structure: Structure
    k_search: KSearch | None = None
    # Rows whose known class the other rows contradict, even if the encoder, which saw them, does not.
    contradicted: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))


def fit_fast(
    spaces: Sequence[Rows],
    n_clusters: int | None,
    known: np.ndarray,
    *,
    seed: int,
    device: torch.device,
    on_progress: OnProgress,
) -> Solution:
    """Searches on a sample, then streams the rest. `n_clusters=None` estimates their number."""
    rng = np.random.default_rng(seed)
    fewest = n_clusters or max(2, int(known.max()) + 1)
    on_progress(Progress("Finding neighbours", 0, 1))
    sample = _sample(spaces, fewest, known, rng, device)
    features = prepare(sample.spaces, fewest)
    if not features.euclidean:
        thinned = without_near_copies(sample, features.rows, known, fewest, np.random.default_rng(seed))
        if thinned is not sample:
            sample, features = thinned, prepare(thinned.spaces, fewest)
    sampled_known = known[sample.rows]
    problem = pose(features, torch.from_numpy(sampled_known).to(device), fewest)
    on_progress(Progress("Finding neighbours", 1, 1))

    k_search = None
    if n_clusters is None:
        k_search = estimate_count(problem, fewest, rng, on_progress)
        n_clusters = k_search.best
    labelling = search(problem, n_clusters, _probe(sample, sampled_known), rng, on_progress)

    encoder = as_encoder(problem, labelling)
    if not sample.complete:
        encoder = refit_on_all_rows(encoder, labelling, spaces, on_progress)
    disagree = (sampled_known != UNKNOWN) & (sampled_known != labelling.labels.cpu().numpy())
    return Solution(
        encoder=revive_empty_clusters(encoder, problem, labelling),
        structure=measure_structure(sample.spaces, n_clusters, rng),
        k_search=k_search,
        contradicted=sample.rows[disagree],
    )


def survey(spaces: Sequence[Rows], n_clusters: int, *, seed: int, device: torch.device) -> Structure:
    """For the paper's solvers: the same check of the rows, and the same verdict on their structure."""
    rng = np.random.default_rng(seed)
    sample = _sample(spaces, n_clusters, np.full(len(spaces[0]), UNKNOWN), rng, device)
    return measure_structure(sample.spaces, n_clusters, rng)


def _probe(sample: Sample, known: np.ndarray) -> torch.Tensor | None:
    """A supervised guess at the class of every sampled row, if there are classes to tell apart."""
    if known.max() < 1:
        return None
    from turtle_engine.baselines import linear_probe  # a fit without labels needs no scikit-learn

    spaces, is_known = [rows.cpu().numpy() for rows in sample.spaces], known != UNKNOWN
    guesses = linear_probe([rows[is_known] for rows in spaces], known[is_known], spaces)
    return torch.from_numpy(guesses).to(sample.spaces[0].device)


def _sample(
    spaces: Sequence[Rows], n_clusters: int, known: np.ndarray, rng: np.random.Generator, device: torch.device
) -> Sample:
    wanted = max(SAMPLED_ROWS, SAMPLED_ROWS_PER_CLUSTER * n_clusters)
    size = max(min(wanted, LARGEST_TABLE // n_clusters), 3 * n_clusters)
    sample = draw_sample(spaces, size, known, rng, device)
    if len(sample.rows) < n_clusters:
        raise InputError(
            f"{n_clusters} clusters need as many distinct rows, and there are {len(sample.rows)} "
            f"(n_samples={len(known)}); ask for fewer clusters or add rows."
        )
    return sample
