"""Pairs of rows that lie close together, without comparing every row with every other."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embedstore.arrays import Rows, unit_length
from embedstore.progress import OnProgress, Progress, ignore_progress
from retrieval.exact import NO_ROW, exact_search

EXACT_PAIRS = 60_000**2  # up to this many, all are compared
PROBED_CELLS = 4
VERY_CLOSE = 0.985  # two such rows seldom lie in different cells, so two are enough to look in
TRAINING_ROWS_PER_CELL = 30
LLOYD_STEPS = 4
BLOCK_ROWS = 65_536


class Pairs(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    scores: np.ndarray

    def where(self, chosen: np.ndarray) -> "Pairs":
        return Pairs(*(column[chosen] for column in self))


def joined(parts: Sequence[Pairs]) -> Pairs:
    """Each pair once, with the score that it had first."""
    pairs = Pairs(*map(np.concatenate, zip(*parts, strict=True)))
    codes = pairs.first * (pairs.second.max(initial=0) + 1) + pairs.second
    return pairs.where(np.sort(np.unique(codes, return_index=True)[1]))


class Subset:
    """Some rows of a lazy array, which stay lazy."""

    def __init__(self, vectors: Rows, rows: np.ndarray) -> None:
        self._vectors, self._rows, self.shape = vectors, rows, (len(rows), *vectors.shape[1:])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: slice | np.ndarray | int) -> np.ndarray:
        return self._vectors[self._rows[rows]]


def pairs_within(
    vectors: Rows, above: float, k: int, device: str | None, on_progress: OnProgress = ignore_progress
) -> Pairs:
    """Each row with up to `k` others whose cosine is `above` that. A pair comes once, its lower row first."""
    found = pairs_between(vectors, vectors, above, k + 1, device, on_progress)
    low, high = np.minimum(found.first, found.second), np.maximum(found.first, found.second)
    return joined([Pairs(low, high, found.scores).where(low != high)])


def pairs_between(
    queries: Rows,
    vectors: Rows,
    above: float,
    k: int,
    device: str | None,
    on_progress: OnProgress = ignore_progress,
) -> Pairs:
    """Each query with up to `k` rows. A large set is cut into cells, and a query looks in the nearest."""
    if len(queries) * len(vectors) <= EXACT_PAIRS:
        cells = [(np.arange(len(queries)), np.arange(len(vectors)))]
    else:
        centres = _centres(vectors, round(math.sqrt(len(vectors))), device)
        probed = _nearest_cells(
            queries, centres, PROBED_CELLS if above < VERY_CLOSE else 2, device, on_progress
        )
        homes = (
            probed[:, :1] if queries is vectors else _nearest_cells(vectors, centres, 1, device, on_progress)
        )
        cells = list(zip(_members(probed, len(centres)), _members(homes, len(centres)), strict=True))
    scores, rows = np.full((len(queries), k), -np.inf, np.float32), np.full((len(queries), k), NO_ROW)
    for done, (askers, residents) in enumerate(cells, 1):
        for block in np.array_split(askers, 1 + len(askers) // BLOCK_ROWS):
            found = exact_search(
                Subset(queries, block), vectors, k, among=residents, above=above, device=device
            )
            both = np.hstack([scores[block], np.where(found.rows == NO_ROW, -np.inf, found.scores)])
            best = np.argsort(-both, axis=1, kind="stable")[:, :k]
            rows[block] = np.take_along_axis(np.hstack([rows[block], found.rows]), best, 1)
            scores[block] = np.take_along_axis(both, best, 1)
        on_progress(Progress("Comparing vectors", done, len(cells)))
    is_pair = rows != NO_ROW
    return Pairs(is_pair.nonzero()[0], rows[is_pair], scores[is_pair])


def _centres(vectors: Rows, count: int, device: str | None) -> np.ndarray:
    rng = np.random.default_rng(0)
    drawn = rng.choice(len(vectors), min(len(vectors), TRAINING_ROWS_PER_CELL * count), replace=False)
    sample = unit_length(vectors[np.sort(drawn)])
    centres = sample[rng.permutation(len(sample))[:count]]
    for _ in range(LLOYD_STEPS):
        cells = _members(_nearest_cells(sample, centres, 1, device, ignore_progress), len(centres))
        centres = unit_length(np.array([sample[rows].sum(axis=0) for rows in cells if len(rows)]))
    return centres


def _nearest_cells(
    vectors: Rows, centres: np.ndarray, k: int, device: str | None, on_progress: OnProgress
) -> np.ndarray:
    blocks = []
    for start in range(0, len(vectors), BLOCK_ROWS):
        blocks.append(exact_search(vectors[start : start + BLOCK_ROWS], centres, k, device=device).rows)
        on_progress(Progress("Sorting into cells", start + len(blocks[-1]), len(vectors)))
    return np.concatenate(blocks)


def _members(cells: np.ndarray, count: int) -> list[np.ndarray]:
    """For each cell, the rows of `cells` that name it."""
    order = np.argsort(cells.ravel(), kind="stable")
    return np.split(order // cells.shape[1], np.bincount(cells.ravel(), minlength=count).cumsum()[:-1])
