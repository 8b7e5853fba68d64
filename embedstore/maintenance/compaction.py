"""Merging small segments, and deleting the files that nothing names."""

import time
from collections.abc import Iterator

import numpy as np

from embedstore.errors import DamagedStoreError
from embedstore.progress import OnProgress, Progress
from embedstore.store import segments, writer
from embedstore.store.datasets import find_dataset, kept_versions, noted_version
from embedstore.store.keys import Keys
from embedstore.store.layout import Layout
from embedstore.store.segments import Commit, SpaceFolder
from embedstore.store.vectors import Snapshot


def merge_small_segments(folder: SpaceFolder, on_progress: OnProgress) -> None:
    snapshot = Snapshot(folder)
    groups = [group for group in _groups(snapshot.commits) if len(group) > 1]
    for done, group in enumerate(groups, 1):
        try:
            parts = [_winners(snapshot, commit, group, *folder.checked_rows(commit)) for commit in group]
            folder.commit(parts, replaces=group)
        except DamagedStoreError:
            if {commit.id for commit in group} <= {commit.id for commit in folder.live_commits()}:
                raise  # else their writer has merged them itself
        on_progress(Progress(f"Merging {folder.space.name}", done, len(groups)))


def delete_orphans(layout: Layout, folders: list[SpaceFolder]) -> None:
    """What killed writers left, and the tables of unfinished versions that later ones have overtaken."""
    shelf, long_ago = layout.shelf, time.time() - segments.ORPHAN_SECONDS
    files = shelf.files("")  # before the records are read: a file that is old by now has had its record
    named = {folder.segment_name(segment_id) for folder in folders for segment_id in folder.commit_ids()}
    named |= {dataset.file_name(role) for dataset in kept_versions(layout) for role in dataset.files}

    orphans = set()
    for name in (name for name, stored in files.items() if stored.modified <= long_ago):
        match name.split("/"):
            case [*_, file] if file.startswith(".") and file.endswith(".partial"):
                shelf.delete(name)
            case ["spaces", _, "segments", _, *_] as path if "/".join(path[:4]) not in named:
                orphans.add("/".join(path[:4]))
            case ["datasets", _, file] if file.endswith(".parquet") and name not in named:
                orphans.add(name)
    if orphans and not _a_record_may_be_lost(layout):
        for name in orphans:
            shelf.delete(name)


def _a_record_may_be_lost(layout: Layout) -> bool:
    """Its files would look like orphans, and may be the only copy of an import."""
    for name in layout.shelf.names("datasets"):
        noted, dataset = noted_version(layout, name), find_dataset(layout, name)
        if noted > (0 if dataset is None else dataset.version):
            return True
        if dataset is not None and dataset.source is None and any(map(dataset.count_missing, dataset.spaces)):
            return True
    return False


def _groups(commits: list[Commit]) -> Iterator[list[Commit]]:
    group: list[Commit] = []
    size = 0
    for commit in (commit for commit in commits if commit.bytes < writer.SEGMENT_BYTES):
        group.append(commit)
        size += commit.bytes
        if size >= writer.SEGMENT_BYTES:
            yield group
            group, size = [], 0
    yield group


def _winners(
    snapshot: Snapshot, commit: Commit, group: list[Commit], keys: Keys, vectors: np.ndarray
) -> tuple[Keys, np.ndarray]:
    """Leaves out the rows that no reader sees, so that every key keeps the vector that it had.

    A row never yields to an equal rank outside the group: two merges could then yield to each other.
    """
    holders, rows = snapshot.locate(keys)
    members = {member.id for member in group}
    is_rival = np.array([other.rank == commit.rank and other.id not in members for other in snapshot.commits])
    wins = (holders == snapshot.commits.index(commit)) & (rows == np.arange(len(keys)))
    kept = wins | is_rival[holders]
    return (keys, vectors) if kept.all() else (keys[kept], vectors[kept])
