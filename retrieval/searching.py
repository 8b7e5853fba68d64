"""Finding the images nearest to texts, images or stored rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from embedstore import DamagedStoreError, InputError, Store
from embedstore.arrays import Rows
from embedstore.io.files import user_path
from embedstore.sources.rows import Failure
from embedstore.store.on_demand import VectorsOnDemand
from embedstore.store.store import Data, Model
from retrieval.exact import NO_ROW, Neighbours, check_queries, exact_search
from retrieval.filters import matching_rows
from retrieval.indexes.files import Effort, IndexFolder
from retrieval.indexes.index import Index
from retrieval.queries import Queries, gather_queries
from retrieval.results import check_results_path, save_results

MOST_HITS = 100_000_000


@dataclass(frozen=True)
class Results:
    """`hits` has `query`, `rank`, `key` and `score`, and the labels and captions where there are any."""

    hits: pa.Table
    space: str
    method: str
    notes: list[str]
    skipped: list[Failure]


class Searcher:
    """One space of a dataset (default: the first), held open for many searches."""

    def __init__(self, data: Data, model: Model | None = None, *, store: Store | None = None) -> None:
        self.store = store or Store()
        self.dataset = self.store.load(data, model)
        self.space = self.dataset.space()
        self.vectors = self._open_vectors()
        self.notes: list[str] = []

    def nearest(
        self,
        queries: np.ndarray,
        k: int = 10,
        *,
        kind: str = "image",
        among: np.ndarray | None = None,
        exact: bool = False,
    ) -> Neighbours:
        """For vectors of this space, which are of the `kind` "image" or "text".

        The index answers only what it was tuned for. All else is exact, as is any search `among` some rows.
        """
        check_queries(queries, self.vectors, k)
        if len(queries) * min(k, len(self.vectors)) > MOST_HITS:
            raise InputError(f"That would be more than the limit of {MOST_HITS:,} hits; lower -k.")
        device, progress = self.store.device, self.store.on_progress
        effort = self.effort(kind, k) if not exact and among is None else None
        if effort is None or self._index is None or not len(queries) or not np.isfinite(queries).all():
            return exact_search(queries, self.vectors, k, among=among, device=device, on_progress=progress)
        found = self._index[0].search(queries, k, effort.lists, effort.candidates)
        if (short := (found.rows == NO_ROW).any(axis=1)).any():
            found.scores[short], found.rows[short] = exact_search(
                queries[short], self.vectors, k, device=device
            )
        return found

    def effort(self, kind: str, k: int) -> Effort | None:
        """None if the search would be exact."""
        efforts = [] if self._index is None else self._index[1]
        return min((e for e in efforts if e.kind == kind and k <= e.k), key=lambda e: e.k, default=None)

    def _open_vectors(self) -> Rows:
        return self.dataset.vectors(self.space)

    @cached_property
    def _index(self) -> tuple[Index, list[Effort]] | None:
        folder = IndexFolder(self.dataset, self.space)
        try:
            if (record := folder.read()) is None:
                return None
            if record.content == self.dataset.content([self.space]):
                return Index(
                    folder, record.parts, record.rows, self.vectors, self.store.device
                ), record.efforts
            problem = "out of date"
        except (DamagedStoreError, FileNotFoundError, RuntimeError, ValueError):
            problem = "damaged"
        self.notes.append(f"The index is {problem}, so this search was exact; run `embedstore index` again.")
        return None


class _OneSearch(Searcher):
    """Through an index it reads a few rows, and looking all of them up would be most of its time."""

    def _open_vectors(self) -> Rows:
        return VectorsOnDemand(self.dataset, self.space)


def search(
    data: Data,
    *,
    text: str | Sequence[str] = (),
    image: str | Path | Sequence[str | Path] = (),
    key: str | Sequence[str] = (),
    texts: str | Path | None = None,
    queries: Data | None = None,
    k: int = 10,
    where: str | Sequence[str] = (),
    model: Model | None = None,
    exact: bool = False,
    out: str | Path | None = None,
    store: Store | None = None,
) -> Results:
    """The `k` images nearest to each query. `texts` is a file of texts, and `queries` a source or dataset.

    `out` is a .parquet, .csv or .html file, or a folder to copy the images into.
    """
    if not (text or image or key or texts or queries is not None):
        raise InputError("Say what to look for, with --text, --image, --key, --texts or --queries.")
    if out is not None:
        check_results_path(user_path(out))
    store = store or Store()
    if model is None and (text or texts):  # the first space that has a text tower
        data = store.load(data)
        model = next((s for s in data.spaces if s.has_text_tower), None)
    searcher = _OneSearch(data, model, store=store)
    among = matching_rows(searcher.dataset, where)
    groups = gather_queries(store, searcher.dataset, searcher.vectors, text, image, key, texts, queries)
    found = [searcher.nearest(g.vectors, k, kind=g.kind, among=among, exact=exact) for g in groups]
    indexed = not exact and among is None and any(searcher.effort(group.kind, k) for group in groups)

    hits = pa.concat_tables(_hits(group, neighbours) for group, neighbours in zip(groups, found, strict=True))
    rows = hits["row"].to_numpy()
    hits = hits.drop_columns("row").add_column(2, "key", searcher.dataset.column("key").take(rows))
    for name in ("label", "caption"):
        if (column := searcher.dataset.column(name).take(rows)).null_count < len(column):
            hits = hits.append_column(name, column)
    skipped = [failure for group in groups for failure in group.skipped]
    if out is not None:
        skipped += save_results(user_path(out), searcher.dataset, groups, hits, rows, store.on_progress)
    return Results(hits, searcher.space.name, "index" if indexed else "exact", searcher.notes, skipped)


def _hits(queries: Queries, found: Neighbours) -> pa.Table:
    count, k = found.rows.shape
    return pa.table(
        {
            "query": queries.names.take(np.repeat(np.arange(count), k)),
            "rank": np.tile(np.arange(1, k + 1, dtype=np.int32), count),
            "score": found.scores.ravel(),
            "row": found.rows.ravel(),
        }
    )
