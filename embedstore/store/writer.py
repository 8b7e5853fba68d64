"""Adding vectors to a space: commits every few seconds, and merges what it wrote."""

import time
from typing import Self

import numpy as np

from embedstore.errors import DamagedStoreError
from embedstore.store.keys import Keys
from embedstore.store.segments import Commit, SpaceFolder

COMMIT_SECONDS = 3.0
SWEEP_SECONDS = 600
SEGMENT_BYTES = 128 * 2**20
MERGE_WIDTH = 16


class Writer:
    """Leaving the `with` block commits what is left, also after an error or Ctrl-C."""

    def __init__(self, folder: SpaceFolder, sweep_seconds: float | None = None) -> None:
        self._folder, self._sweep_seconds = folder, sweep_seconds or SWEEP_SECONDS
        self._pending: list[tuple[Keys, np.ndarray]] = []
        self._pending_bytes = 0
        self._last_commit, self._next_sweep = time.monotonic(), 0.0
        # Small segments of ours, by how often their rows were merged: each row is rewritten log(n) times.
        self._tiers: list[list[Commit]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self.flush()

    def close(self) -> None:
        self.flush()
        if len(small := [commit for tier in reversed(self._tiers) for commit in tier]) > 1:
            self._merge(small)

    def add(self, keys: Keys, vectors: np.ndarray) -> None:
        if len(keys):
            self._pending.append((keys, vectors))
            self._pending_bytes += vectors.nbytes
        if self._pending_bytes >= SEGMENT_BYTES or time.monotonic() - self._last_commit >= COMMIT_SECONDS:
            self.flush()

    def flush(self) -> None:
        self._last_commit = time.monotonic()
        if not self._pending:
            return
        commit = self._folder.commit(self._pending)  # if Ctrl-C lands here, the rows wait for the last flush
        self._pending, self._pending_bytes = [], 0
        self._shelve(commit, tier=0)
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + self._sweep_seconds
            self._folder.sweep()

    def _shelve(self, commit: Commit | None, tier: int) -> None:
        if commit is None or commit.bytes >= SEGMENT_BYTES:
            return
        self._tiers += [[] for _ in range(tier + 1 - len(self._tiers))]
        peers = self._tiers[tier]
        peers.append(commit)
        if len(peers) >= MERGE_WIDTH or sum(peer.bytes for peer in peers) >= SEGMENT_BYTES:
            self._tiers[tier] = []
            self._shelve(self._merge(peers), tier + 1)

    def _merge(self, commits: list[Commit]) -> Commit | None:
        """None if maintenance has taken one of them away, or one is damaged. They then stay as they are."""
        if not {commit.id for commit in commits} <= set(self._folder.commit_ids()):
            return None
        try:
            parts = [self._folder.checked_rows(commit) for commit in commits]
        except DamagedStoreError:
            return None
        return self._folder.commit(parts, replaces=commits)
