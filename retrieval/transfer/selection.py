"""The three ways to spend a budget on a gallery (Vemulapalli et al. 2024, arXiv 2311.18237)."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embedstore.arrays import Rows
from embedstore.progress import OnProgress, Progress
from retrieval.duplicates.pairs import BLOCK_ROWS, Subset
from retrieval.exact import exact_search

MOST_HITS = 20_000_000  # held at once
SPARE = 1.25  # more candidates than places are looked at, as some will be refused


class Drawn(NamedTuple):
    """Rows of the gallery, in the order in which they were drawn, each with the query that it answers."""

    rows: np.ndarray
    queries: np.ndarray
    scores: np.ndarray

    def where(self, chosen: np.ndarray | slice) -> "Drawn":
        return Drawn(*(column[chosen] for column in self))

    def then(self, later: "Drawn") -> "Drawn":
        return Drawn(*map(np.concatenate, zip(self, later, strict=True)))


NOTHING = Drawn(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))


@dataclass(frozen=True)
class Drawing:
    """Each method yields ever more candidates, each row once, until the gallery has run out."""

    queries: np.ndarray
    gallery: Rows
    allowed: np.ndarray
    size: int
    rng: np.random.Generator
    device: str | None
    on_progress: OnProgress

    def balanced(self) -> Iterator[Drawn]:
        """Every query's nearest, then every query's second nearest, and so on."""
        count, left = len(self.queries), self.allowed
        turns, deepest = self.rng.permutation(count), max(1, MOST_HITS // count)
        k = min(deepest, math.ceil(4 * self.size / count))  # queries share many of their neighbours
        is_drawn = np.zeros(len(self.gallery), bool)
        while len(left):
            among = None if len(left) == len(self.gallery) else left
            scores, rows = exact_search(
                self.queries[turns],
                self.gallery,
                k,
                among=among,
                device=self.device,
                on_progress=self.on_progress,
            )
            firsts = np.sort(np.unique(rows.T, return_index=True)[1])
            drawn = Drawn(rows.T.ravel()[firsts], turns[firsts % count], scores.T.ravel()[firsts])
            yield drawn.where(~is_drawn[drawn.rows])
            is_drawn[drawn.rows] = True
            if k == deepest or k >= len(left):  # ranks now count among the rows that are left
                left = left[~is_drawn[left]]
            k = min(deepest, 3 * k)

    def best(self) -> Iterator[Drawn]:
        """The rows nearest to any query, which a few queries may take for themselves."""
        drawn = self._with_nearest_query(self.allowed)
        yield drawn.where(np.argsort(-drawn.scores, kind="stable"))

    def random(self) -> Iterator[Drawn]:
        rows, step = self.rng.permutation(self.allowed), math.ceil(SPARE * self.size)
        return (self._with_nearest_query(rows[start : start + step]) for start in range(0, len(rows), step))

    def _with_nearest_query(self, rows: np.ndarray) -> Drawn:
        drawn = [NOTHING]
        for start in range(0, len(rows), BLOCK_ROWS):
            block = rows[start : start + BLOCK_ROWS]
            scores, queries = exact_search(Subset(self.gallery, block), self.queries, 1, device=self.device)
            drawn.append(Drawn(block, queries[:, 0], scores[:, 0]))
            self.on_progress(Progress("Searching", start + len(block), len(rows)))
        return Drawn(*map(np.concatenate, zip(*drawn, strict=True)))


def fill(
    candidates: Iterator[Drawn], size: int, admit: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> Drawn:
    """The first `size` that pass. `admit(rows, chosen)` says which of these may join those."""
    chosen = NOTHING
    for waiting in candidates:
        while len(waiting.rows) and len(chosen.rows) < size:
            step = math.ceil(SPARE * max(size - len(chosen.rows), size / 8))
            batch, waiting = waiting.where(slice(step)), waiting.where(slice(step, None))
            chosen = chosen.then(batch.where(admit(batch.rows, chosen.rows)))
        if len(chosen.rows) >= size:
            break
    return chosen.where(slice(size))
