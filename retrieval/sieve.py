"""Speeds exact search up for many queries: half precision rules rows out, by a bound on its error."""

from collections.abc import Iterator, Sequence

import torch

from embedstore.devices import fastest_dtype

GROUP = 32  # rows that are ruled out together
CACHED_PAIRS = 512
DENSE_SHARE = 0.01  # scoring more pairs than this one by one is slower than scoring all

Sifted = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class Sieve:
    """For batches of unit-length queries."""

    def __init__(self, batches: Sequence[torch.Tensor]) -> None:
        self._dtype = fastest_dtype(batches[0].device)
        self._batches = [_Batch(queries, self._dtype) for queries in batches]

    def sift(self, block: torch.Tensor, to_beat: Sequence[torch.Tensor]) -> Iterator[Sifted | None]:
        """For each batch, the queries for which the block has a better row, with those scores and rows.

        None where too few rows can be ruled out.
        """
        rough = _padded(block).to(self._dtype)
        for batch, scores in zip(self._batches, to_beat, strict=True):
            pairs = batch.not_ruled_out(rough, scores)
            yield None if pairs is None else batch.better(block, *pairs, scores)


class _Batch:
    def __init__(self, queries: torch.Tensor, dtype: torch.dtype) -> None:
        self._queries, self._rough = queries, queries.to(dtype)
        # A product is off by no more than the rounding errors of its two vectors, and a little for the sum.
        rounding = torch.finfo(dtype).eps / 2
        self._error = (
            (queries - self._rough).norm(dim=1) + 1.01 * rounding + (1e-4 if queries.is_cpu else 2e-3)
        )

    def not_ruled_out(
        self, rough: torch.Tensor, to_beat: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The queries and rows of the pairs that may score more. None if they are too many."""
        floors = (to_beat - self._error).to(rough.dtype)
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

    def better(
        self, block: torch.Tensor, queries: torch.Tensor, rows: torch.Tensor, to_beat: torch.Tensor
    ) -> Sifted:
        step = CACHED_PAIRS if block.is_cpu else max(1, len(rows))
        chunks = zip(queries.split(step), rows.split(step), strict=True)
        scores = torch.cat(
            [self._queries.index_select(0, q).mul_(block.index_select(0, r)).sum(1) for q, r in chunks]
        )
        better = (scores > to_beat[queries]).nonzero()[:, 0]
        better = better[queries[better].argsort(stable=True)]
        return _by_query(queries[better], scores[better], rows[better])


def _by_query(queries: torch.Tensor, scores: torch.Tensor, rows: torch.Tensor) -> Sifted:
    """From pairs, sorted by query, to a padded line for each query."""
    if not len(queries):
        return queries, scores, rows
    distinct, line, counts = queries.unique_consecutive(return_inverse=True, return_counts=True)
    places = line, torch.arange(len(line), device=line.device) - (counts.cumsum(0) - counts)[line]
    shape = len(distinct), int(counts.max())
    return (
        distinct,
        scores.new_full(shape, -torch.inf).index_put_(places, scores),
        rows.new_empty(shape).index_put_(places, rows),
    )


def _padded(block: torch.Tensor) -> torch.Tensor:
    """Rows of zeros score below any floor."""
    missing = -len(block) % GROUP
    return torch.cat([block, block.new_zeros(missing, block.shape[1])]) if missing else block
