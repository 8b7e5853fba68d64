"""Searching an index: FAISS proposes rows from its codes, and the store's vectors decide among them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from embedstore.array_libraries import OPERATIONS_PER_VALUE_READ, array_library
from embedstore.arrays import Rows, unit_length
from embedstore.devices import resolve_device
from retrieval.exact import NO_ROW, Neighbours
from retrieval.indexes.files import IndexFolder
from retrieval.indexes.library import has_gpu, load_faiss

GPU_LIMIT = 2048  # on both the lists and the candidates
GPU_QUERIES = 256  # fewer do not pay for copying the index there
QUERY_BATCH = 4096
RERANKED_ROWS = 4096  # at a time, which stay in cache


class Index:
    def __init__(
        self, folder: IndexFolder, parts: Sequence[str], rows: str | None, vectors: Rows, device: str | None
    ) -> None:
        self._faiss, self._vectors, self._device = load_faiss(), vectors, device
        self._parts = [self._faiss.read_index(folder.path(p), self._faiss.IO_FLAG_MMAP_IFC) for p in parts]
        self._rows = None if rows is None else np.load(folder.path(rows), mmap_mode="r")

    def search(self, queries: np.ndarray, k: int, lists: int, candidates: int) -> Neighbours:
        """Places for which the scanned lists had no row hold NO_ROW."""
        found = []
        for start in range(0, len(queries), QUERY_BATCH):
            batch = queries[start : start + QUERY_BATCH]
            scores = self.scores(batch, rows := self.candidates(batch, lists, max(k, candidates)))
            chosen = np.argsort(-scores, axis=1)[:, :k]
            found.append([np.take_along_axis(column, chosen, 1) for column in (scores, rows)])
        return Neighbours(*map(np.concatenate, zip(*found, strict=True)))

    def candidates(self, queries: np.ndarray, lists: int, count: int) -> np.ndarray:
        """(queries, count) rows, or NO_ROW, in the order of their codes' scores."""
        ids = self._propose(unit_length(queries), lists, count)
        rows = (
            ids
            if self._rows is None
            else np.where(ids < len(self._rows), self._rows.take(ids, mode="clip"), NO_ROW)
        )
        return np.where((ids >= 0) & (rows < len(self._vectors)), rows, NO_ROW)

    def scores(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The true score of each query's candidates."""
        queries, scores = unit_length(queries), np.empty(rows.shape, np.float32)
        library = array_library("cpu", rows.size * queries.shape[1] * OPERATIONS_PER_VALUE_READ)
        step = max(1, RERANKED_ROWS // rows.shape[1])
        for block in (slice(start, start + step) for start in range(0, len(rows), step)):
            proposed = library.to_numpy(library.unit_rows(self._vectors[rows[block]]))
            scores[block] = np.vecdot(proposed, queries[block, None])
        return np.where(rows == NO_ROW, -np.inf, scores.clip(-1, 1))

    def _propose(self, queries: np.ndarray, lists: int, count: int) -> np.ndarray:
        on_gpu = len(queries) >= GPU_QUERIES and max(lists, count) <= GPU_LIMIT and self._gpu_parts
        settings = self._faiss.SearchParametersIVF(nprobe=lists)
        found = [part.search(queries, count, params=settings) for part in on_gpu or self._parts]
        if len(found) == 1:
            return found[0][1]
        scores, ids = (np.hstack(columns) for columns in zip(*found, strict=True))
        return np.take_along_axis(ids, np.argsort(-scores, axis=1)[:, :count], 1)

    @cached_property
    def _gpu_parts(self) -> list[Any]:
        """Empty if there is no GPU, or these codes do not run on one, or do not fit."""
        if not (isinstance(self._parts[0], self._faiss.IndexIVFScalarQuantizer) and has_gpu(self._device)):
            return []
        self._resources, number = self._faiss.StandardGpuResources(), resolve_device(self._device).index
        try:
            return [self._faiss.index_cpu_to_gpu(self._resources, number or 0, part) for part in self._parts]
        except RuntimeError:
            return []
