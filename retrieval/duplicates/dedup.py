"""Finding the copies within a dataset, or those that it shares with another."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from embedstore import Dataset, InputError, Store
from embedstore.arrays import Rows, unit_length
from embedstore.io.files import user_path
from embedstore.io.outputs import check_output_folder, output_folder
from embedstore.io.tables import write_csv
from embedstore.sources.rows import Failure
from embedstore.store.keys import first_equal
from embedstore.store.store import Data, Model
from retrieval.duplicates.groups import cliques
from retrieval.duplicates.pairs import Pairs, Subset, joined, pairs_between, pairs_within
from retrieval.duplicates.report import duplicates_sheet
from retrieval.duplicates.sketches import Sketches, same_pixels

# Cosines above which a pair is a copy, and above which its pixels are worth a look.
BY_VECTORS, WORTH_A_LOOK = 0.95, 0.6
LIKE_LAYOUT = 0.9
PARTNERS = 8
WITNESSES = 8  # members of a group whose pixels a newcomer must match
OUTPUT_KIND = "duplicates"


@dataclass(frozen=True)
class Duplicates:
    """Each of `groups` is a list of keys, the one to keep first. For leaks, that is the other set's.

    `table` has a row for each copy: its `group`, its `key`, the key that it is a `copy_of`, their `score`,
    and whether their bytes are `identical`.
    """

    groups: list[list[str]]
    table: pa.Table
    images: int
    method: str
    skipped: list[Failure]


def dedup(
    data: Data,
    against: Data | None = None,
    *,
    model: Model | None = None,
    threshold: float | None = None,
    vectors_only: bool = False,
    out: str | Path | None = None,
    store: Store | None = None,
) -> Duplicates:
    """Finds exact and near copies in one space (default: the last). No image is changed or deleted.

    Pairs whose cosine is above `threshold` have their pixels compared, unless there are none or
    `vectors_only` is set. `out` is a folder for a table and a report.
    """
    store = store or Store()
    if threshold is not None and not 0 < threshold < 1:
        raise InputError(f"--threshold is a cosine between 0 and 1, not {threshold}.")
    if out is not None:
        check_output_folder(user_path(out), OUTPUT_KIND)
    dataset = store.load(data, model)
    dataset = store.load(dataset, dataset.spaces[-1])
    other = dataset if against is None else store.load(against, dataset.space())
    if against is not None and other.name == dataset.name:
        raise InputError("DATA and --against are the same dataset; leave out --against.")
    by_pixels = not vectors_only and dataset.root is not None and other.root is not None
    finder = _Finder(store, dataset, threshold or (WORTH_A_LOOK if by_pixels else BY_VECTORS), by_pixels)
    copies = finder.within() if against is None else finder.shared_with(other)

    table = _describe(dataset, other, copies)
    groups: dict[int, list[str]] = {}
    for group, key, original in zip(
        *table.select(["group", "key", "copy_of"]).to_pydict().values(), strict=True
    ):
        groups.setdefault(group, [original]).append(key)
    method = (
        f"{dataset.space().name}, cosine above {finder.threshold}"
        + " or a like layout, then pixels" * by_pixels
    )
    if out is not None:
        sheet = duplicates_sheet(dataset, None if against is None else other, copies, table, method)
        with output_folder(user_path(out), OUTPUT_KIND) as folder:
            write_csv(table, folder / "duplicates.csv")
            (folder / "report.html").write_text(sheet.html(), encoding="utf-8")
    return Duplicates(
        list(groups.values()), table, len(dataset), method, [*dataset.failures, *finder.skipped]
    )


class _Finder:
    """Its results are pairs of a copy's row and its original's. Byte-for-byte copies are looked at once.

    Shrinking a small, plain image moves its vector far. So rows of a like layout are candidates too.
    """

    def __init__(self, store: Store, dataset: Dataset, threshold: float, by_pixels: bool) -> None:
        self.threshold, self._dataset, self._vectors = threshold, dataset, dataset.vectors()
        self._device, self._progress = store.device, store.on_progress
        self._first_copy = first_equal(dataset.vector_keys(), dataset.vector_keys())
        self._distinct = np.flatnonzero(self._first_copy == np.arange(len(dataset)))
        self._sketches = Sketches(dataset, self._distinct, self._progress) if by_pixels else None
        self.skipped = [] if self._sketches is None else list(self._sketches.skipped)

    def within(self) -> Pairs:
        def close(rows: Rows, above: float) -> Pairs:
            pairs = pairs_within(Subset(rows, self._distinct), above, PARTNERS, self._device, self._progress)
            return Pairs(self._distinct[pairs.first], self._distinct[pairs.second], pairs.scores)

        pairs, sketches, keeper = (
            close(self._vectors, self.threshold),
            self._sketches,
            np.arange(len(self._dataset)),
        )
        if sketches is None:
            groups = cliques(pairs, keeper.copy(), _Closeness(self._vectors, self.threshold))
        else:
            pairs = joined([pairs, close(sketches, LIKE_LAYOUT)])
            pairs = pairs.where(same_pixels(sketches, sketches, pairs, self._progress))
            groups = cliques(
                pairs, np.lexsort((-sketches.bytes, -sketches.pixels)), partial(_has_their_pixels, sketches)
            )
        for members in groups:
            keeper[members] = members[0]
        keeper = keeper[self._first_copy]
        rows = np.flatnonzero(keeper != np.arange(len(keeper)))
        return _scored(self._vectors, rows, self._vectors, keeper[rows])

    def shared_with(self, other: Dataset) -> Pairs:
        theirs, original = other.vectors(), first_equal(self._dataset.vector_keys(), other.vector_keys())
        unknown = self._distinct[original[self._distinct] < 0]

        def close(rows: Rows, others: Rows, above: float) -> Pairs:
            pairs = pairs_between(
                Subset(rows, unknown), others, above, PARTNERS, self._device, self._progress
            )
            return pairs._replace(first=unknown[pairs.first])

        pairs = close(self._vectors, theirs, self.threshold)
        if self._sketches is not None:
            others = Sketches(other, np.arange(len(other)), self._progress)
            self.skipped += others.skipped
            pairs = joined([pairs, close(self._sketches, others, LIKE_LAYOUT)])
            pairs = pairs.where(same_pixels(self._sketches, others, pairs, self._progress))
        nearest = pairs.where(np.unique(pairs.first, return_index=True)[1])
        original[nearest.first] = nearest.second
        original = original[self._first_copy]
        rows = np.flatnonzero(original >= 0)
        return _scored(self._vectors, rows, theirs, original[rows])


def _has_their_pixels(sketches: Sketches, row: int, members: list[int]) -> bool:
    witnesses = np.array(members[:WITNESSES])
    return bool(
        same_pixels(sketches, sketches, Pairs(np.full_like(witnesses, row), witnesses, witnesses)).all()
    )


class _Closeness:
    """Whether a row is close to all members of the group that is growing, whose vectors it keeps at hand."""

    def __init__(self, vectors: Rows, threshold: float) -> None:
        self._vectors, self._threshold = vectors, threshold
        self._best, self._count, self._held = -1, 0, np.empty((64, vectors.shape[1]), np.float32)

    def __call__(self, row: int, members: list[int]) -> bool:
        if members[0] != self._best:
            self._best, self._count = members[0], 0
        if len(members) >= len(self._held):
            self._held = np.resize(self._held, (2 * len(members), self._held.shape[1]))
        self._held[self._count : len(members) + 1] = unit_length(
            self._vectors[[*members[self._count :], row]]
        )
        self._count = len(members)
        return bool((self._held[: self._count] @ self._held[self._count]).min() > self._threshold)


def _scored(vectors: Rows, rows: np.ndarray, theirs: Rows, originals: np.ndarray) -> Pairs:
    """In order of their originals, those with the most copies first."""
    order = np.lexsort((rows, originals, -np.bincount(originals)[originals]))
    rows, originals = rows[order], originals[order]
    blocks = [slice(start, start + 4096) for start in range(0, len(rows), 4096)]
    scores = [np.vecdot(unit_length(vectors[rows[b]]), unit_length(theirs[originals[b]])) for b in blocks]
    return Pairs(rows, originals, np.concatenate([np.empty(0, np.float32), *scores]).clip(max=1))


def _describe(dataset: Dataset, other: Dataset, copies: Pairs) -> pa.Table:
    ours, theirs = dataset.vector_keys()[copies.first], other.vector_keys()[copies.second]
    return pa.table(
        {
            "group": np.cumsum(np.diff(copies.second, prepend=-1) != 0),
            "key": dataset.column("key").take(copies.first),
            "copy_of": other.column("key").take(copies.second),
            "score": copies.scores,
            "identical": (ours.items == theirs.items).all(axis=1) & (ours.views == theirs.views),
        }
    )
