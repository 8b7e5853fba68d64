"""Exact search by cosine, a block of rows at a time.

Products in half precision only rule rows out, by a bound on their error. Every score that counts is float32.
"""

from typing import NamedTuple

import numpy as np
import torch

from embedstore.arrays import Rows
from embedstore.devices import fastest_dtype, resolve_device
from embedstore.errors import InputError
from embedstore.progress import OnProgress, Progress, ignore_progress

NO_ROW = -1
QUERY_BATCH = 1024
CPU_BLOCK, GPU_BLOCK = 4096, 65_536
GROUP = 32  # rows that are ruled out together
FEW_QUERIES = 16  # for fewer, converting a block costs more than it saves
CACHED_PAIRS = 512
DENSE_SHARE = 0.01  # scoring more pairs than this one by one is slower than scoring all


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
    target, count = resolve_device(device), len(vectors) if among is None else len(among)
    if not len(queries) or not count:
        return Neighbours(*(np.empty((len(queries), min(k, count)), kind) for kind in (np.float32, np.int64)))
    batches = [
        _Best(unit_rows(queries[start : start + QUERY_BATCH], target), min(k, count), above)
        for start in range(0, len(queries), QUERY_BATCH)
    ]
    if not all(batch.queries.sum().isfinite() for batch in batches):
        raise InputError("A query holds NaN or infinity; remove it.")
    step = CPU_BLOCK if target.type == "cpu" else GPU_BLOCK
    for start in range(0, count, step):
        rows = slice(start, start + step)
        block = unit_rows(vectors[rows if among is None else among[rows]], target)
        rough = _padded(block).to(fastest_dtype(target)) if len(queries) >= FEW_QUERIES else None
        for batch in batches:
            batch.look_at(block, rough, start)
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


def unit_rows(values: np.ndarray, device: torch.device) -> torch.Tensor:
    rows = torch.tensor(np.ascontiguousarray(values), device=device).float()
    return rows.mul_(torch.linalg.vector_norm(rows, dim=-1, keepdim=True).clamp_min_(1e-20).reciprocal_())


class _Best:
    """The best rows so far, for a batch of unit-length queries."""

    def __init__(self, queries: torch.Tensor, k: int, above: float | None) -> None:
        self.queries, self._rough = queries, queries.to(fastest_dtype(queries.device))
        self.scores = queries.new_full((len(queries), k), -torch.inf if above is None else above)
        self.rows = torch.full_like(self.scores, NO_ROW, dtype=torch.int64)
        self._worst = self.scores[:, 0].clone()
        # A product is off by no more than the rounding errors of its two vectors, and a little for the sum.
        rounding = torch.finfo(self._rough.dtype).eps / 2
        self._error = (
            (queries - self._rough).norm(dim=1) + 1.01 * rounding + (1e-4 if queries.is_cpu else 2e-3)
        )

    def look_at(self, block: torch.Tensor, rough: torch.Tensor | None, start: int) -> None:
        pairs = None if rough is None else self._not_ruled_out(rough)
        if pairs is None:
            scores, rows = (self.queries @ block.T).topk(min(self.scores.shape[1], len(block)), sorted=False)
            self._merge(slice(None), scores, start + rows)
            return
        queries, rows = pairs
        step = CACHED_PAIRS if block.is_cpu else max(1, len(rows))
        chunks = zip(queries.split(step), rows.split(step), strict=True)
        scores = torch.cat(
            [self.queries.index_select(0, q).mul_(block.index_select(0, r)).sum(1) for q, r in chunks]
        )
        better = (scores > self._worst[queries]).nonzero()[:, 0]
        if len(better):
            better = better[queries[better].argsort(stable=True)]
            self._merge_pairs(queries[better], scores[better], start + rows[better])

    def _not_ruled_out(self, rough: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The queries and rows of the pairs that may beat the best so far. None if they are too many."""
        floors = (self._worst - self._error).to(rough.dtype)
        if floors.min() <= 0:
            return None
        # Positive floats rank as their bits do, above all negative ones, and integers compare faster.
        bits = torch.int16 if rough.itemsize == 2 else torch.int32
        scores, floors = (rough @ self._rough.T).view(bits).unflatten(0, (-1, GROUP)), floors.view(bits)
        groups, queries = (scores.amax(1) >= floors).nonzero().T
        if len(groups) > (limit := DENSE_SHARE * scores.numel()):
            return None
        hits, within = (scores[groups, :, queries] >= floors[queries, None]).nonzero().T
        return None if len(hits) > limit else (queries[hits], groups[hits] * GROUP + within)

    def _merge_pairs(self, queries: torch.Tensor, scores: torch.Tensor, rows: torch.Tensor) -> None:
        """`queries` are sorted."""
        changed, line, counts = queries.unique_consecutive(return_inverse=True, return_counts=True)
        places = line, torch.arange(len(line), device=line.device) - (counts.cumsum(0) - counts)[line]
        shape = len(changed), int(counts.max())
        self._merge(
            changed,
            scores.new_full(shape, -torch.inf).index_put_(places, scores),
            rows.new_empty(shape).index_put_(places, rows),
        )

    def _merge(self, queries: torch.Tensor | slice, scores: torch.Tensor, rows: torch.Tensor) -> None:
        best, chosen = torch.cat([self.scores[queries], scores], 1).topk(self.scores.shape[1], sorted=False)
        self.rows[queries] = torch.cat([self.rows[queries], rows], 1).gather(1, chosen)
        self.scores[queries], self._worst[queries] = best, best.amin(1)

    def ranked(self) -> tuple[np.ndarray, np.ndarray]:
        scores, order = self.scores.sort(descending=True)
        return scores.cpu().numpy(), self.rows.gather(1, order).cpu().numpy()


def _padded(block: torch.Tensor) -> torch.Tensor:
    """Rows of zeros score below any floor."""
    missing = -len(block) % GROUP
    return torch.cat([block, block.new_zeros(missing, block.shape[1])]) if missing else block
