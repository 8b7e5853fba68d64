"""A space that stays open while this process and others add to it."""

import asyncio
import threading
import time

import numpy as np

from embedstore.errors import DamagedStoreError
from embedstore.store.keys import Keys
from embedstore.store.segments import RECORD_GRACE_SECONDS, SpaceFolder
from embedstore.store.vectors import Snapshot
from embedstore.store.writer import Writer

FRESH_SECONDS = 1.0


class LiveSpace:
    """Threads may share one. A vector never changes, so a snapshot may be a little old."""

    def __init__(self, folder: SpaceFolder) -> None:
        self.space, self._folder = folder.space, folder
        self._listed, self.snapshot = folder.commit_ids(), Snapshot(folder)
        self._listed_at = time.monotonic()
        self._writer = Writer(folder, RECORD_GRACE_SECONDS)
        self._listing, self._writing = threading.Lock(), threading.Lock()

    def refresh(self) -> Snapshot:
        with self._listing:
            self._listed_at = time.monotonic()
            if (listed := self._folder.commit_ids()) != self._listed:
                self._listed, self.snapshot = listed, Snapshot(self._folder, self.snapshot)
            return self.snapshot

    async def read(self, keys: Keys) -> np.ndarray | None:
        """None unless the snapshot holds them all. Only mapping a file, or downloading it, needs a thread."""
        is_old = time.monotonic() - self._listed_at > FRESH_SECONDS
        snapshot = await asyncio.to_thread(self.refresh) if is_old else self.snapshot
        places = snapshot.locate(keys)
        if places[0].min() < 0:
            return None
        if snapshot.has_mapped(places[0]):
            return snapshot.vectors(keys, places=places)[:]
        try:
            return await asyncio.to_thread(lambda: snapshot.vectors(keys, places=places)[:])
        except DamagedStoreError:  # `rm` has taken them. If it is damage after all, the next look says so
            return None

    def add(self, keys: Keys, vectors: np.ndarray) -> None:
        """They are durable, and in the snapshot, once this returns."""
        with self._writing:
            try:
                self._writer.add(keys, vectors)
                self._writer.flush()
            except Exception:
                self._writer = Writer(self._folder, RECORD_GRACE_SECONDS)  # or failed rows would pile up
                raise
        self.refresh()

    def close(self) -> None:
        with self._writing:
            self._writer.close()
