"""From pairs to groups in which every member is a copy of every other, and not merely of some other."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from retrieval.duplicates.pairs import Pairs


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
