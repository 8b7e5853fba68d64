"""From pairs to groups in which every member is a copy of every other, and not merely of some other."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from embedstore.arrays import Rows, unit_length
from retrieval.duplicates.matching import PARTNERS, Matcher, Side
from retrieval.duplicates.pairs import Pairs, joined
from retrieval.duplicates.sketches import Sketches, same_pixels

WITNESSES = 8  # members of a group whose pixels a newcomer must match


def keepers(matcher: Matcher, side: Side, rows: np.ndarray) -> np.ndarray:
    """For every row, the best of its group, which may be itself. Only `rows` are looked at."""
    pairs, sketches, everyone = matcher.within(side, rows), side.sketches, np.arange(len(side.vectors))
    ranking = everyone if sketches is None else np.lexsort((-sketches.bytes, -sketches.pixels))
    keeper, unsettled = everyone.copy(), pairs
    while len(unsettled.first):
        suits_all = (
            _Closeness(side.vectors, matcher.threshold)
            if sketches is None
            else partial(_has_their_pixels, sketches)
        )
        for members in cliques(unsettled, ranking, suits_all):
            keeper[members] = members[0]
        # The partners of a large group's members are each other, so two such groups may never have met.
        known = len(pairs.first)
        pairs = joined([pairs, matcher.within(side, np.flatnonzero(np.bincount(keeper) > PARTNERS))])
        reopened = np.isin(keeper, np.concatenate([pairs.first[known:], pairs.second[known:]]))
        keeper[reopened] = everyone[reopened]
        unsettled = pairs.where(reopened[pairs.first] & reopened[pairs.second])
    return keeper


def cliques(
    pairs: Pairs, ranking: np.ndarray, suits_all: Callable[[int, list[int]], bool]
) -> Iterator[list[int]]:
    """Each group grows along the pairs from its best row, which is the earliest in `ranking`.

    `suits_all(row, members)` is asked only where the pairs themselves do not show that.
    """
    ends, others = np.concatenate([pairs.first, pairs.second]), np.concatenate([pairs.second, pairs.first])
    order = np.lexsort((-np.tile(pairs.scores, 2), ends))
    others, starts = others[order], np.searchsorted(ends[order], np.arange(len(ranking) + 1))
    taken = np.zeros(len(ranking), bool)

    def partners(row: int) -> list[int]:
        return others[starts[row] : starts[row + 1]].tolist()

    for best in ranking[np.diff(starts)[ranking] > 0].tolist():
        if taken[best]:
            continue
        members, waiting, seen, taken[best] = [best], deque(partners(best)), set(), True
        while waiting:
            if taken[row := waiting.popleft()] or row in seen:
                continue
            seen.add(row)
            linked = partners(row)
            if (len(linked) >= len(members) and set(linked).issuperset(members)) or suits_all(row, members):
                members.append(row)
                taken[row] = True
                waiting.extend(linked)
        if len(members) > 1:
            yield members


def _has_their_pixels(sketches: Sketches, row: int, members: list[int]) -> bool:
    witnesses = np.array(members[:WITNESSES])
    return bool(
        same_pixels(sketches, sketches, Pairs(np.full_like(witnesses, row), witnesses, witnesses)).all()
    )


class _Closeness:
    """Whether a row is close to all members of the group that is growing, whose vectors it keeps at hand."""

    def __init__(self, vectors: Rows, threshold: float) -> None:
        self._vectors, self._threshold = vectors, threshold
        self._held = np.empty((64, vectors.shape[1]), np.float32)
        self._best, self._count, self._radius = -1, 0, 0.0

    def __call__(self, row: int, members: list[int]) -> bool:
        if members[0] != self._best:
            self._best, self._count, self._radius = members[0], 0, 0.0
        if len(members) >= len(self._held):
            self._held = np.resize(self._held, (2 * len(members), self._held.shape[1]))
        new = slice(self._count, len(members) + 1)
        self._held[new] = unit_length(self._vectors[[*members[self._count :], row]])
        *joined_angles, angle = np.arccos((self._held[new] @ self._held[0]).clip(-1, 1)).tolist()
        self._count, self._radius = len(members), max([self._radius, *joined_angles])
        if angle + self._radius < math.acos(self._threshold):  # which keeps a large, tight group linear
            return True
        return bool((self._held[: self._count] @ self._held[self._count]).min() > self._threshold)
