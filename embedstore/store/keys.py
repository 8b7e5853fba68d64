"""Keys of vectors, as columns. No step makes a Python object per row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

HASH_TYPE = pa.binary(32)


@dataclass(frozen=True)
class Keys:
    """Within a space, a vector's key is (item, view). `items` is (n, 4) uint64: 32 bytes a row."""

    items: np.ndarray
    views: np.ndarray

    @classmethod
    def of(cls, items: np.ndarray, view: int = 0) -> Self:
        return cls(items, np.full(len(items), view, np.uint64))

    @classmethod
    def join(cls, parts: Sequence["Keys"]) -> Self:
        return cls(np.concatenate([p.items for p in parts]), np.concatenate([p.views for p in parts]))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        if isinstance(rows, np.ndarray) and rows.dtype != bool:
            return type(self)(self.items.take(rows, axis=0), self.views[rows])  # several times faster
        return type(self)(self.items[rows], self.views[rows])

    def fingerprints(self) -> np.ndarray:
        """One integer a key, to sort and search by. Keys that share one are told apart in full."""
        return self.items[:, 0] ^ self.views


def items_from_digests(digests: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 4)


def items_from_arrow(column: pa.ChunkedArray) -> np.ndarray:
    """Nulls become zeros."""
    if not len(column):
        return np.empty((0, 4), "<u8")
    column = column.fill_null(bytes(32)) if column.null_count else column
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return np.frombuffer(array.buffers()[1], "<u8", 4 * len(array), 32 * array.offset).reshape(-1, 4)


def items_to_arrow(items: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(HASH_TYPE, len(items), [None, pa.py_buffer(np.ascontiguousarray(items))])


class KeyTable:
    """A segment's keys in fingerprint order, each with the row of its vector."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table
        self._keys = Keys(items_from_arrow(table["item"]), table["view"].to_numpy())
        self._fingerprints = table["fingerprint"].to_numpy()
        self._rows = table["row"].to_numpy()

    @classmethod
    def build(cls, keys: Keys) -> Self:
        fingerprints = keys.fingerprints()
        order = np.argsort(fingerprints, kind="stable")
        columns = {
            "fingerprint": fingerprints[order],
            "item": items_to_arrow(keys.items[order]),
            "view": keys.views[order],
            "row": order.astype(np.uint32),
        }
        return cls(pa.table(columns))

    def in_row_order(self) -> Keys:
        return self._keys[np.argsort(self._rows)]

    def find(self, wanted: Keys, fingerprints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of `wanted` are here, and at which rows. They must be sorted by `fingerprints`."""
        # Searching for the shorter list in the longer keeps many keys in many segments from going quadratic.
        if len(wanted) <= len(self._rows):
            asked, at = _equal_pairs(fingerprints, self._fingerprints)
        else:
            at, asked = _equal_pairs(self._fingerprints, fingerprints)
        if not len(at):
            return at, at
        held, sought = self._keys[at], wanted[asked]
        same = (held.items == sought.items).all(axis=1) & (held.views == sought.views)
        return asked[same], self._rows[at[same]]


class ItemSet:
    def __init__(self, items: np.ndarray) -> None:
        self.items = items[np.unique(np.ascontiguousarray(items).view("V32"), return_index=True)[1]]
        self._table = KeyTable.build(Keys.of(self.items))

    def contains(self, items: np.ndarray) -> np.ndarray:
        if not len(self.items):
            return np.zeros(len(items), bool)
        order = np.argsort(items[:, 0])
        wanted, found = Keys.of(items)[order], np.zeros(len(items), bool)
        found[order[self._table.find(wanted, wanted.fingerprints())[0]]] = True
        return found


def first_equal(wanted: Keys, held: Keys) -> np.ndarray:
    """For each of `wanted`, the first row of `held` with that key, or -1."""
    packed = np.vstack([np.column_stack([keys.items, keys.views]) for keys in (held, wanted)])
    _, firsts, kinds = np.unique(packed.view("V40")[:, 0], return_index=True, return_inverse=True)
    rows = firsts[kinds[len(held) :]]
    return np.where(rows < len(held), rows, -1)


def _equal_pairs(needles: np.ndarray, sorted_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (i, j) with needles[i] == sorted_values[j]."""
    starts = np.searchsorted(sorted_values, needles)
    hits = np.flatnonzero(sorted_values.take(starts, mode="clip") == needles)
    if not len(hits):  # as in all segments but one, for a single key
        return hits, hits
    counts = np.searchsorted(sorted_values, needles[hits], side="right") - starts[hits]
    within_run = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.repeat(hits, counts), np.repeat(starts[hits], counts) + within_run
