"""Searching an index: FAISS proposes rows from its codes, and the store's vectors decide among them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from embedstore.arrays import Rows, unit_length
from retrieval.exact import NO_ROW, Neighbours, unit_rows
from retrieval.indexes.files import IndexFolder
from retrieval.indexes.library import has_gpu, load_faiss

GPU_LIMIT = 2048  # on both the lists and the candidates
GPU_QUERIES = 256  # fewer do not pay for copying the index there
QUERY_BATCH = 4096
RERANKED_ROWS = 4096  # at a time, which stay in cache

_CPU = torch.device("cpu")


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
            scores, rows = self.candidates(queries[start : start + QUERY_BATCH], lists, max(k, candidates))
            best, chosen = torch.from_numpy(scores).topk(k)
            found.append((best.numpy(), np.take_along_axis(rows, chosen.numpy(), 1)))
        return Neighbours(*map(np.concatenate, zip(*found, strict=True)))

    def candidates(self, queries: np.ndarray, lists: int, count: int) -> Neighbours:
        """In the order of their codes' scores, each with its true one."""
        queries = unit_length(queries)
        ids = self._propose(queries, lists, count)
        rows = (
            ids
            if self._rows is None
            else np.where(ids < len(self._rows), self._rows.take(ids, mode="clip"), NO_ROW)
        )
        rows = np.where((ids >= 0) & (rows < len(self._vectors)), rows, NO_ROW)
        scores, step = np.empty(rows.shape, np.float32), max(1, RERANKED_ROWS // count)
        for block in (slice(start, start + step) for start in range(0, len(rows), step)):
            proposed = unit_rows(self._vectors[rows[block]], _CPU)
            scores[block] = (proposed @ torch.from_numpy(queries[block, :, None]))[..., 0].clamp_(-1, 1)
        return Neighbours(np.where(rows == NO_ROW, -np.inf, scores), rows)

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
        self._resources, number = (
            self._faiss.StandardGpuResources(),
            torch.device(self._device or "cuda").index,
        )
        try:
            return [self._faiss.index_cpu_to_gpu(self._resources, number or 0, part) for part in self._parts]
        except RuntimeError:
            return []
