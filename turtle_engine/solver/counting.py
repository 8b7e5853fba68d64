"""Estimating the number of clusters."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from embedstore.progress import OnProgress, Progress
from turtle_engine.solver.alternation import Labelling, Sizes, silhouette
from turtle_engine.solver.problem import ANY_SIZES, Problem
from turtle_engine.solver.sphere import Sphere

HEAT = 0.08
SHRINKAGE = 0.85  # from one candidate to the next
FINE_STEPS = 8
RUNNERS_UP = 3


@dataclass(frozen=True)
class KSearch:
    """The numbers of clusters tried, in rising order, and their scores. Higher is better."""

    candidates: tuple[int, ...]
    scores: tuple[float, ...]
    best: int
    runners_up: tuple[int, ...]


def estimate_count(
    problem: Problem, fewest: int, rng: np.random.Generator, on_progress: OnProgress
) -> KSearch:
    """Merges from many clusters down to `fewest`, then tries smaller steps around the best."""
    most = min(problem.n_rows // 3, max(round(3 * math.sqrt(problem.n_rows)), 2 * fewest))
    counts = [max(most, fewest)]
    while counts[-1] > fewest:
        counts.append(max(fewest, min(counts[-1] - 1, round(SHRINKAGE * counts[-1]))))

    scores: dict[int, float] = {}
    start = problem.pieces(counts[0], rng)
    while counts:
        memberships, best_score = start, -math.inf
        for done, count in enumerate(counts, 1):
            previous = memberships
            labelling = problem.refined(problem.merged(previous, count, ANY_SIZES), Sizes.LEARNED, HEAT)
            memberships, score = labelling.memberships, _score(problem, labelling)
            scores[count] = max(score, scores.get(count, score))
            if score > best_score:
                best_score, best, start = score, count, previous
            on_progress(Progress("Counting clusters", done, len(counts)))
        counts = _counts_around(best, sorted(scores), start.shape[1])

    candidates = sorted(scores)
    ranking = sorted(candidates, key=lambda count: -scores[count])
    return KSearch(
        tuple(candidates), tuple(scores[c] for c in candidates), ranking[0], _distinct_rivals(ranking)
    )


def _score(problem: Problem, labelling: Labelling) -> float:
    """High where clusters lie far apart, keep their neighbours and respect the known classes.

    The classifier's own metric flatters coarse groupings and the neighbours' metric fine ones, so
    both are asked. Where two groupings are equally clean, a slight bonus picks the finer.
    """
    count, labels, features = len(labelling.bias), labelling.labels, problem.features
    neighbours = problem.points if features.euclidean else F.normalize(problem.points[:, :-1])
    views = (features.seen_by(labelling.projection), Sphere(neighbours, features.dtype))
    apart = math.prod(silhouette(view, labelling.memberships) for view in views)
    kept = 1 - problem.judge.leakage(labels, count)
    # Known rows in clusters with no name show that the user's classes are broader than these.
    strays = problem.known_error(torch.where(labels < problem.n_known_classes, problem.known, labels))
    return apart * kept * (1 - problem.known_error(labels)) ** 2 * (1 - strays) ** 8 * count**0.05


def _counts_around(best: int, tried: list[int], most: int) -> list[int]:
    """Falling counts between the tried ones on either side of `best`; none once there is no gap."""
    place = tried.index(best)
    below, above = tried[max(place - 1, 0)], min(tried[min(place + 1, len(tried) - 1)], most)
    if best - below <= 1 and above - best <= 1:
        return []
    between = np.linspace(below, above, FINE_STEPS + 2).round().astype(int)[1:-1]
    return sorted({best, *between.tolist()}, reverse=True)


def _distinct_rivals(ranking: list[int]) -> tuple[int, ...]:
    """The next best counts, leaving out those within a tenth of a better one."""
    chosen = ranking[:1]
    for count in ranking[1:]:
        if all(abs(count - better) >= 0.1 * better for better in chosen):
            chosen.append(count)
    return tuple(chosen[1 : 1 + RUNNERS_UP])
