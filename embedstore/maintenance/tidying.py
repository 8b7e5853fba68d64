"""What `compact` and `rm` share: the lease, clearing up afterwards, and the account of what changed."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from embedstore.maintenance.compaction import delete_orphans
from embedstore.maintenance.removal import finish_removals
from embedstore.progress import OnProgress, Progress
from embedstore.store.layout import Layout
from embedstore.store.segments import space_folders


@dataclass(frozen=True)
class Tidying:
    """What the store holds after `compact` or `remove`, and by how much each figure fell."""

    segments: int
    vectors: int
    bytes: int
    fewer_segments: int
    fewer_vectors: int
    freed_bytes: int


def lease(layout: Layout, on_progress: OnProgress) -> AbstractContextManager[None]:
    """Keeps out other maintenance. Readers and writers never wait for it."""
    return layout.shelf.lease(lambda: on_progress(Progress("Waiting for other maintenance", 0, 1)))


def tidy(layout: Layout, on_progress: OnProgress, work: Callable[[], None]) -> Tidying:
    layout.require()
    with lease(layout, on_progress):
        before = _measure(layout)
        work()
        finish_removals(layout, on_progress)
        folders = space_folders(layout)
        for folder in folders:
            folder.sweep()
        delete_orphans(layout, folders)
        after = _measure(layout)
    return Tidying(*after.tolist(), *(before - after).clip(min=0).tolist())


def _measure(layout: Layout) -> np.ndarray:
    commits = [commit for folder in space_folders(layout) for commit in folder.live_commits()]
    size = sum(stored.bytes for stored in layout.shelf.files("").values())
    return np.array([len(commits), sum(commit.rows for commit in commits), size])
