"""Reading vectors by key, straight from the segments' memory maps."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from embedstore.errors import DamagedStoreError
from embedstore.spaces import Space
from embedstore.store.keys import Keys, KeyTable
from embedstore.store.segments import Commit, SpaceFolder

ABSENT = -1


class Snapshot:
    """The keys that a space held when this was made. It takes over what an `earlier` one has opened."""

    def __init__(self, folder: SpaceFolder, earlier: "Snapshot | None" = None) -> None:
        self._folder = folder
        self.commits = folder.live_commits()
        tables = dict(zip((c.id for c in earlier.commits), earlier._tables, strict=True)) if earlier else {}
        maps = earlier._maps if earlier else {}
        while True:
            try:
                self._tables: list[KeyTable] = [tables.get(c.id) or folder.keys(c) for c in self.commits]
                self._maps: dict[str, np.ndarray] = {c.id: maps[c.id] for c in self.commits if c.id in maps}
                return
            except DamagedStoreError:
                listed_before, self.commits = self.commits, folder.live_commits()
                if self.commits == listed_before:  # so no merge took the file away
                    raise

    def locate(self, keys: Keys) -> tuple[np.ndarray, np.ndarray]:
        """Each key's place in `commits`, or ABSENT, and its row there."""
        segments = np.full(len(keys), ABSENT, np.int32)
        rows = np.zeros(len(keys), np.uint32)
        fingerprints = keys.fingerprints()
        order = np.argsort(fingerprints)
        keys, fingerprints = keys[order], fingerprints[order]
        for number in reversed(range(len(self._tables))):  # the first writes last, and wins
            found, found_rows = self._tables[number].find(keys, fingerprints)
            if not len(found):
                continue
            if found_rows.max() >= self.commits[number].rows:
                self._folder.checked_keys(self.commits[number])  # raises, and names the file
            segments[order[found]] = number
            rows[order[found]] = found_rows
        return segments, rows

    def holds(self, keys: Keys) -> np.ndarray:
        return self.locate(keys)[0] != ABSENT

    def has_mapped(self, segments: np.ndarray) -> bool:
        return all(self.commits[number].id in self._maps for number in set(segments.tolist()))

    def found(self, keys: Keys) -> tuple[np.ndarray, "Vectors"]:
        """Which keys are here, and the vectors of just those."""
        segments, rows = self.locate(keys)
        held = segments != ABSENT
        return held, self.vectors(keys[held], places=(segments[held], rows[held]))

    def vectors(
        self, keys: Keys, *, checked: bool = False, places: tuple[np.ndarray, np.ndarray] | None = None
    ) -> "Vectors":
        """Maps the segments that hold these keys. Nothing that happens to the store later disturbs them.

        `places` are what `locate` gave for them, if that has been called already.
        """
        folder = self._folder
        segments, rows = places or self.locate(keys)
        if missing := np.count_nonzero(segments == ABSENT):
            raise DamagedStoreError(
                f"The store lacks {missing:,} of {len(keys):,} vectors of '{folder.space.name}'; "
                "embed or import their source again."
            )
        try:
            used = {n: self.commits[n] for n in np.flatnonzero(np.bincount(segments)).tolist()}
            maps = {n: folder.checked_rows(c)[1] if checked else self._map(c) for n, c in used.items()}
        except DamagedStoreError:
            if folder.live_commits() == self.commits:  # so no merge took the file away
                raise
            return Snapshot(folder).vectors(keys, checked=checked)
        return Vectors(folder.space, maps, segments, rows)

    def _map(self, commit: Commit) -> np.ndarray:
        if commit.id not in self._maps:
            self._maps[commit.id] = self._folder.vectors(commit)
        return self._maps[commit.id]


class Vectors:
    """A read-only, lazy array. Indexing reads just those rows; `np.asarray` copies them all.

    As with a memory map, a slice is read-only, and copies nothing where its rows lie together.
    """

    def __init__(
        self, space: Space, maps: dict[int, np.ndarray], segments: np.ndarray, rows: np.ndarray
    ) -> None:
        self.space = space
        self.shape = (len(rows), *space.shape)
        self.ndim = len(self.shape)
        self.dtype = np.dtype(space.dtype)
        self._maps, self._segments, self._rows = maps, segments, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"Vectors({self.space.name!r}, shape={self.shape}, dtype={self.dtype})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("Stored vectors cannot be read as one array without a copy.")
        return np.asarray(self._gather(self._segments, self._rows), dtype)

    def __getitem__(self, index: Any) -> np.ndarray:
        if isinstance(index, tuple):
            return self._get_with_columns(*index)
        segments, rows = self._segments[index], self._rows[index]
        if isinstance(index, slice):
            if len(rows) and (segments == segments[0]).all() and (np.diff(rows) == 1).all():
                return self._maps[segments[0]][rows[0] : rows[-1] + 1]
            gathered = self._gather(segments, rows)
            gathered.flags.writeable = False
            return gathered
        return self._gather(np.ravel(segments), np.ravel(rows)).reshape(*np.shape(rows), *self.space.shape)

    def _get_with_columns(self, rows: Any, *columns: Any) -> np.ndarray:
        if rows is Ellipsis:
            return self[:][..., *columns]
        if isinstance(rows, slice):
            return self[rows][:, *columns]
        # Numbering the rows that were read keeps numpy's rules for pairing two index arrays.
        shape = np.shape(self._rows[rows])
        return self[rows].reshape(-1, *self.space.shape)[
            np.arange(np.prod(shape, dtype=int)).reshape(shape), *columns
        ]

    def _gather(self, segments: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if len(rows) and (segments == segments[0]).all():
            return self._maps[segments[0]].take(rows, axis=0)
        gathered = np.empty((len(rows), *self.space.shape), self.dtype)
        order = np.argsort(segments, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(segments[order])) + 1) if len(rows) else ():
            source = self._maps[segments[group[0]]]
            if group[-1] - group[0] == len(group) - 1:  # any mode but the default writes straight to `out`
                source.take(rows[group], axis=0, out=gathered[group[0] : group[-1] + 1], mode="clip")
            else:
                gathered[group] = source.take(rows[group], axis=0)
        return gathered
