"""Finding the least effort that reaches a recall, and measuring it on queries that had no say in that."""

import math
from dataclasses import dataclass

import numpy as np

from retrieval.exact import NO_ROW, Neighbours
from retrieval.indexes.files import Effort
from retrieval.indexes.index import Index

# Neighbours to tune for, each with its number of queries and the multiples of it to try re-ranking.
DEPTHS = {10: (2000, (1.5, 2, 3, 4, 6, 8, 12, 16, 32)), 100: (400, (1.5, 2, 3, 4, 6, 8))}
MOST_SCANNED = 0.3  # of all rows; exact search is about as fast
RERANKING_COST = 50  # of one row, in rows scanned
TIE = 1e-5
TRUE_NEIGHBOURS = max(DEPTHS) + 8  # the rest make room for a query's own row, and for ties


@dataclass(frozen=True)
class Trials:
    """Queries with their true neighbours. `own` is each one's own row, which does not count."""

    kind: str
    queries: np.ndarray
    own: np.ndarray
    truth: Neighbours

    def recalls(self, index: Index, rows: slice, k: int, lists: int, counts: list[int]) -> np.ndarray:
        """(counts, queries). A row that ties with the kth is as good as that one."""
        queries, own, (scores, nearest) = (
            self.queries[rows],
            self.own[rows, None],
            (part[rows] for part in self.truth),
        )
        least = -np.sort(-np.where(nearest == own, -np.inf, scores), axis=1)[:, k - 1, None] - TIE
        proposed = index.candidates(queries, lists, counts[-1] + 1)
        is_hit = _is_among(proposed, np.where(scores >= least, nearest, own))
        # Scoring candidates is most of a search, and needed here only where ties outrun the true neighbours.
        tied = scores[:, -1] >= least[:, 0]
        is_hit[tied] = index.scores(queries[tied], proposed[tied]) >= least[tied]
        hits = (is_hit & (proposed != own) & (proposed != NO_ROW)).cumsum(axis=1)
        has_own = own != NO_ROW  # which takes up one place
        return np.take_along_axis(hits, np.array(counts) - 1 + has_own, 1).clip(max=k).T / k


def tune(index: Index, trials: Trials, rows: int, n_lists: int, target: float) -> list[Effort]:
    """One for each depth at which the target can be reached. Other searches are exact."""
    efforts = []
    for k, (n_queries, multiples) in DEPTHS.items():
        counts, best, least = [math.ceil(multiple * k) for multiple in multiples], None, math.inf
        tuning, checking = slice(0, n_queries, 2), slice(1, n_queries, 2)
        for lists in np.unique(np.geomspace(1, MOST_SCANNED * n_lists, 24).round().astype(int)).tolist():
            if (scanned := lists * rows / n_lists) > least:
                break
            recalls = trials.recalls(index, tuning, k, lists, counts)
            surely = recalls.mean(axis=1) - 2 * recalls.std(axis=1) / math.sqrt(recalls.shape[1])
            for count in np.array(counts)[surely >= target][:1].tolist():
                if (cost := scanned + RERANKING_COST * count) < least:
                    best, least = (lists, count), cost
        if best is not None:
            recall = trials.recalls(index, checking, k, best[0], [best[1]]).mean()
            efforts.append(Effort(trials.kind, k, *best, float(recall)))
    return efforts


def _is_among(rows: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Line by line."""
    offsets = np.arange(len(rows))[:, None] * (max(rows.max(), wanted.max()) + 2)
    sought, codes = (np.sort(wanted, axis=1) + offsets).ravel(), rows + offsets
    return sought.take(np.searchsorted(sought, codes), mode="clip") == codes
