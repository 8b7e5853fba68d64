"""Exact search by cosine, a block of rows at a time. Every score that counts is float32."""

from typing import NamedTuple

import numpy as np

from embedstore.array_libraries import OPERATIONS_PER_VALUE_READ, Array, ArrayLibrary, Torch, array_library
from embedstore.arrays import Rows
from embedstore.errors import InputError
from embedstore.progress import OnProgress, Progress, ignore_progress

NO_ROW = -1
QUERY_BATCH = 1024
CPU_BLOCK, GPU_BLOCK = 4096, 65_536
FEW_QUERIES = 16  # for fewer, converting a block costs more than it saves

# Some queries of a batch, and for each the scores and rows of a block that may be among its best.
Contenders = tuple[Array | slice, Array, Array]


class Neighbours(NamedTuple):
    """Each is (queries, k), the nearest first."""

    scores: np.ndarray
    rows: np.ndarray


def exact_search(
    queries: Rows,
    vectors: Rows,
    k: int,
    *,
    among: np.ndarray | None = None,
    above: float | None = None,
    device: str | None = None,
    on_progress: OnProgress = ignore_progress,
) -> Neighbours:
    """The `k` rows nearest to each query, or all if there are fewer. `among` are the row numbers to look at.

    With `above`, only rows that score more than that count, and places that are left over hold NO_ROW.
    """
    check_queries(queries, vectors, k)
    among = None if among is None else np.asarray(among, np.int64)
    count = len(vectors) if among is None else len(among)
    library = array_library(device, count * vectors.shape[1] * (2 * len(queries) + OPERATIONS_PER_VALUE_READ))
    if not len(queries) or not count:
        return Neighbours(*(np.empty((len(queries), min(k, count)), kind) for kind in (np.float32, np.int64)))
    batches = [
        _Best(library, queries[start : start + QUERY_BATCH], min(k, count), above)
        for start in range(0, len(queries), QUERY_BATCH)
    ]
    sieve = None
    if isinstance(library, Torch) and len(queries) >= FEW_QUERIES:
        from retrieval.sieve import Sieve

        sieve = Sieve([batch.queries for batch in batches])
    step = CPU_BLOCK if library.is_cpu else GPU_BLOCK
    for start in range(0, count, step):
        rows = slice(start, start + step)
        block = library.unit_rows(vectors[rows if among is None else among[rows]])
        sifted = sieve.sift(block, [batch.worst for batch in batches]) if sieve else [None] * len(batches)
        for batch, contenders in zip(batches, sifted, strict=True):
            batch.take_in(contenders or batch.contenders(block), start)
        on_progress(Progress("Searching", start + len(block), count))
    scores, found = map(np.concatenate, zip(*(batch.ranked() for batch in batches), strict=True))
    return Neighbours(
        scores.clip(-1, 1), found if among is None else np.where(found == NO_ROW, NO_ROW, among[found])
    )


def check_queries(queries: Rows, vectors: Rows, k: int) -> None:
    if k < 1:
        raise InputError(f"-k must be at least 1, not {k}.")
    if len(vectors.shape) != 2:
        raise InputError(f"These rows have shape {vectors.shape[1:]}; retrieval needs one vector each.")
    if queries.shape[1:] != vectors.shape[1:]:
        raise InputError(
            f"The queries have shape {queries.shape}, and need {vectors.shape[1]} columns; "
            "use the same model."
        )


class _Best:
    """The best rows so far, for a batch of queries."""

    def __init__(self, library: ArrayLibrary, queries: np.ndarray, k: int, above: float | None) -> None:
        with np.errstate(invalid="ignore"):
            self.queries = library.unit_rows(queries)
        if not library.module.isfinite(self.queries.sum()):
            raise InputError("A query holds NaN or infinity; remove it.")
        self._library, self._k = library, k
        scores = np.full((len(queries), k), -np.inf if above is None else above, np.float32)
        self._scores, self.worst = library.array(scores), library.array(scores[:, 0].copy())
        self._rows = library.array(np.full(scores.shape, NO_ROW))

    def contenders(self, block: Array) -> Contenders:
        return slice(None), *self._library.largest(self.queries @ block.T, min(self._k, len(block)))

    def take_in(self, contenders: Contenders, first_row: int) -> None:
        library, (queries, scores, rows) = self._library, contenders
        if len(scores):
            join = library.module.hstack
            best, chosen = library.largest(join([self._scores[queries], scores]), self._k)
            self._rows[queries] = library.gather(join([self._rows[queries], first_row + rows]), chosen)
            self._scores[queries], self.worst[queries] = best, library.module.amin(best, 1)

    def ranked(self) -> tuple[np.ndarray, np.ndarray]:
        scores, rows = map(self._library.to_numpy, (self._scores, self._rows))
        if np.isnan(scores).any():
            raise InputError("A row that was searched holds NaN or infinity; remove it.")
        order = np.lexsort((rows, -scores))  # of equals the earlier row, in either library
        return np.take_along_axis(scores, order, 1), np.take_along_axis(rows, order, 1)
