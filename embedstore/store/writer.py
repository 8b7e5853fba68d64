"""Adding vectors to a space: commits every few seconds, and merges what it wrote."""

import time
from typing import Self

import numpy as np

from embedstore.store.keys import Keys
from embedstore.store.segments import Commit, SpaceFolder

COMMIT_SECONDS = 5.0
SEGMENT_BYTES = 128 * 2**20
MERGE_WIDTH = 16


class Writer:
    """Leaving the `with` block commits what is left, also after an error or Ctrl-C."""

    def __init__(self, folder: SpaceFolder) -> None:
        self._folder = folder
        self._pending: list[tuple[Keys, np.ndarray]] = []
        self._pending_bytes = 0
        self._last_commit = time.monotonic()
        # Small segments of ours, by how often their rows were merged: each row is rewritten log(n) times.
        self._tiers: list[list[Commit]] = []

    def __enter__(self) -> Self:
        self._folder.sweep()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.flush()
        small = [commit for tier in reversed(self._tiers) for commit in tier]
        if error_type is None and len(small) > 1:
            self._merge(small)

    def add(self, keys: Keys, vectors: np.ndarray) -> None:
        if len(keys):
            self._pending.append((keys, vectors))
            self._pending_bytes += vectors.nbytes
        if self._pending_bytes >= SEGMENT_BYTES or time.monotonic() - self._last_commit >= COMMIT_SECONDS:
            self.flush()

    def flush(self) -> None:
        pending, self._pending, self._pending_bytes = self._pending, [], 0
        self._last_commit = time.monotonic()
        if pending:
            self._shelve(self._commit(pending, []), tier=0)

    def _shelve(self, commit: Commit, tier: int) -> None:
        if commit.bytes >= SEGMENT_BYTES:
            return
        self._tiers += [[] for _ in range(tier + 1 - len(self._tiers))]
        peers = self._tiers[tier]
        peers.append(commit)
        if len(peers) >= MERGE_WIDTH or sum(peer.bytes for peer in peers) >= SEGMENT_BYTES:
            self._tiers[tier] = []
            self._shelve(self._merge(peers), tier + 1)

    def _merge(self, commits: list[Commit]) -> Commit:
        segments = [self._folder.open(commit) for commit in commits]
        merged = self._commit([(s.keys.in_row_order(), s.vectors) for s in segments], commits)
        self._folder.sweep()
        return merged

    def _commit(self, parts: list[tuple[Keys, np.ndarray]], replaces: list[Commit]) -> Commit:
        keys, vectors = zip(*parts, strict=True)
        return self._folder.commit(
            Keys.join(keys), np.concatenate(vectors, dtype=self._folder.space.dtype), replaces
        )
