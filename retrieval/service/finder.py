"""Searches for requests, on searchers that stay open until their dataset or its index changes."""

import asyncio
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from embedstore import Dataset, InputError, Space
from embedstore.service.datasets import public_columns, row_named
from embedstore.service.service import Service
from embedstore.store.datasets import versions
from retrieval.filters import matching_rows
from retrieval.indexes.files import IndexFolder
from retrieval.searching import Searcher


@dataclass(frozen=True)
class Query:
    """Just one is set."""

    text: str | None = None
    image: str | None = None
    key: str | None = None
    vector: Sequence[float] | None = None


@dataclass(frozen=True)
class Found:
    dataset: Dataset
    searcher: Searcher
    rows: np.ndarray
    scores: np.ndarray
    columns: list[dict[str, object]]
    model: str
    method: str


class Finder:
    def __init__(self, service: Service) -> None:
        self._service, self._opening = service, threading.Lock()
        self._open: dict[tuple[str, str], tuple[Dataset, bytes | None, Searcher]] = {}

    async def find(
        self,
        name: str,
        model: str | None,
        query: Query,
        k: int,
        where: Sequence[str] = (),
        columns: Sequence[str] = (),
    ) -> Found:
        service, vector = self._service, None
        if query.text is not None or query.image is not None:
            _, space = await asyncio.to_thread(self._choose, name, model, query)
            if query.text is not None:
                vector = await service.embed_texts([query.text], space)
            else:
                vector = await service.embed_images(await service.images.read([query.image or ""]), space)
            model = service.models.name_of(space)
        return await asyncio.to_thread(self._search, name, model, query, vector, k, where, columns)

    def _choose(self, name: str, model: str | None, query: Query) -> tuple[Dataset, Space]:
        """Without a model the first space, or for a text the first that can read it."""
        dataset = self._service.datasets.get(name)
        if model is not None:
            return dataset, self._service.models.of_dataset(dataset, model)
        return dataset, max(dataset.spaces, key=lambda space: query.text is not None and space.has_text_tower)

    def _search(
        self,
        name: str,
        model: str | None,
        query: Query,
        vector: np.ndarray | None,
        k: int,
        where: Sequence[str],
        columns: Sequence[str],
    ) -> Found:
        dataset, space = self._choose(name, model, query)
        searcher, kind = self._searcher(dataset, space), "image" if query.text is None else "text"
        if query.key is not None:
            vector = searcher.vectors[[row_named(dataset, query.key)]]
        elif vector is None:
            vector = np.array([query.vector], np.float64)
            if not vector.any():
                raise InputError("The vector is empty or all zeros, so it points nowhere.")
            vector = (vector / np.abs(vector).max()).astype(np.float32)
        among = matching_rows(dataset, where, public_columns(dataset)) if where else None
        found = searcher.nearest(vector, k, kind=kind, among=among)
        method = "index" if among is None and searcher.effort(kind, k) else "exact"
        rows, model = found.rows[0], self._service.models.name_of(space)
        return Found(
            dataset, searcher, rows, found.scores[0], describe(dataset, rows, columns), model, method
        )

    def _searcher(self, dataset: Dataset, space: Space) -> Searcher:
        key, state = (dataset.name, space.id), (dataset, IndexFolder(dataset, space).stamp())
        if (known := self._open.get(key)) is None or known[:2] != state:
            with self._opening:
                if (known := self._open.get(key)) is None or known[:2] != state:
                    searcher = Searcher(replace(dataset, spaces=(space,)), store=self._service.store)
                    searcher.effort("image", 1)  # opens the index, once
                    known, layout = (*state, searcher), self._service.store.layout
                    # Those of removed datasets would keep their files' room on the disk.
                    self._open = {k: v for k, v in self._open.items() if versions(layout, k[0])} | {
                        key: known
                    }
        return known[2]


def describe(dataset: Dataset, rows: np.ndarray, columns: Sequence[str]) -> list[dict[str, object]]:
    """Row by row: a `take` would first join the column's chunks."""
    held = {name: dataset.column(name) for name in columns if name in dataset.schema.names}
    cells = ({name: column[row].as_py() for name, column in held.items()} for row in rows.tolist())
    return [{name: str(value) for name, value in row.items() if value is not None} for row in cells]
