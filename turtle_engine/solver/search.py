"""The search for a given number of clusters: a few routes to a labelling, and the choice among them."""

import math
from functools import partial

import numpy as np
import torch

from embedstore.progress import OnProgress, Progress
from turtle_engine.solver.alternation import STEPS_PER_ROUND, Labelling, Sizes, alternate, silhouette
from turtle_engine.solver.inputs import UNKNOWN
from turtle_engine.solver.pieces import one_hot
from turtle_engine.solver.problem import ANY_SIZES, LIKE_SIZES, Problem

ROWS_PER_PIECE = 5
# Temperatures, as shares of the mean cosine between a row and its centroid.
HOT, WARM, COOL, COLD = 0.14, 0.10, 0.06, 0.04
# How many more of its edges a labelling may cut for being e times more even. Fitted on real features.
EVENNESS_WEIGHT = 0.06
SILHOUETTE_WEIGHT = 0.25  # silhouettes differ about four times as much as cuts do
LOST_SHARE = 0.05


def search(
    problem: Problem,
    n_clusters: int,
    probed: torch.Tensor | None,
    rng: np.random.Generator,
    on_progress: OnProgress,
) -> Labelling:
    """The best of several labellings, since no one route suits both even and uneven classes.

    `probed` is what a linear probe trained on the known rows says of every row.
    """
    n_pieces = max(n_clusters, min(2 * n_clusters + 20, problem.n_rows // ROWS_PER_PIECE))
    routes = [(uneven_route, HOT), (uneven_route, COOL), (even_route, WARM)]
    candidates = []
    for done, (route, heat) in enumerate(routes):
        on_progress(Progress("Searching", done, len(routes)))
        candidates.append(route(problem, problem.pieces(n_pieces, rng), n_clusters, heat))
    on_progress(Progress("Searching", len(routes), len(routes)))
    best = min(candidates, key=partial(cost, problem))
    if probed is None:
        return best
    return released(problem, min(best, probe_route(problem, best, probed), key=partial(cost, problem)))


def uneven_route(problem: Problem, memberships: torch.Tensor, n_clusters: int, heat: float) -> Labelling:
    """Merges in stages. Between them, pieces of one class that no wide margin parts melt together."""
    surplus = memberships.shape[1] - n_clusters
    for part in (2, 4, 8, 20):
        memberships = problem.merged(memberships, n_clusters + math.ceil(surplus / part), ANY_SIZES)
        memberships = problem.refined(memberships, Sizes.LEARNED, heat).memberships
    return problem.refined(problem.merged(memberships, n_clusters, ANY_SIZES), Sizes.LEARNED, COOL)


def even_route(problem: Problem, memberships: torch.Tensor, n_clusters: int, heat: float) -> Labelling:
    """Holds the sizes equal, as the paper does, which parts look-alike classes; then lets go."""
    memberships = problem.merged(memberships, n_clusters, LIKE_SIZES)
    for _ in range(3):
        memberships = problem.refined(memberships, Sizes.EQUAL, heat).memberships
    return problem.refined(memberships, Sizes.FREE, COOL)


def probe_route(problem: Problem, labelling: Labelling, probed: torch.Tensor) -> Labelling:
    """Lets a supervised probe redraw the borders among known classes, some of which follow no gap."""
    labels = labelling.labels
    labels = torch.where(labels < problem.n_known_classes, probed, labels)
    # In few dimensions each further step slides the border towards the cloud's longest axis.
    steps = 1 if problem.features.euclidean else STEPS_PER_ROUND
    memberships = one_hot(labels, len(labelling.bias))
    return alternate(problem.features, memberships, problem.known, Sizes.LEARNED, COLD, steps)


def released(problem: Problem, held: Labelling) -> Labelling:
    """Loud votes make noisy centroids. So the known rows let go, unless the clusters then leave them."""
    unknown = torch.full_like(problem.known, UNKNOWN)
    free = alternate(problem.features, held.memberships, unknown, Sizes.FREE, COOL)
    was_right, is_right = held.labels == problem.known, free.labels == problem.known
    lost, gained = int((was_right & ~is_right).sum()), int((is_right & ~was_right).sum())
    # McNemar's test. Very few labels cannot pass it, and must not be given up for that.
    tolerated = min(2 * math.sqrt(lost + gained), LOST_SHARE * int(was_right.sum()))
    return free if lost - gained <= tolerated else held


def cost(problem: Problem, labelling: Labelling) -> float:
    """Lower is better."""
    labels = labelling.labels
    sizes = labels.bincount(minlength=len(labelling.bias))
    # The error on known rows counts in inverse proportion to its standard error.
    trust = math.sqrt(int((problem.known != UNKNOWN).sum())) / 20
    faults = trust * problem.known_error(labels) + float((sizes == 0).float().mean()) ** 2
    if problem.features.euclidean:
        # In few dimensions a cut through the middle of a blob severs hardly any edges.
        return faults - SILHOUETTE_WEIGHT * silhouette(problem.sphere, labelling.memberships)
    # Sizes that come out nearly equal are unlikely to be an accident, so they count as evidence.
    unevenness = math.log(float(sizes.clamp_min(1).log().std()) + 0.1)
    return faults + problem.judge.cut(labels) + EVENNESS_WEIGHT * unevenness
