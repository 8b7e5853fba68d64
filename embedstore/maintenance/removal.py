"""Removing a dataset or a space, and freeing the vectors that nothing else names."""

import secrets
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from embedstore.errors import DamagedStoreError, InputError
from embedstore.extraction.scans import scans_folder
from embedstore.progress import OnProgress, Progress
from embedstore.spaces import UPLOADS, Space
from embedstore.store.checksums import check_file
from embedstore.store.datasets import (
    all_versions,
    find_dataset,
    indexes_name,
    kept_versions,
    latest_datasets,
    latest_name,
    version_name,
)
from embedstore.store.keys import ItemSet, Keys, items_from_arrow
from embedstore.store.layout import Layout
from embedstore.store.publishing import publish
from embedstore.store.segments import Commit, SpaceFolder, space_folders
from embedstore.store.vectors import Snapshot

_NO_ITEMS = np.empty((0, 4), np.uint64)


def remove_dataset(layout: Layout, name: str) -> None:
    """Leaves a note for `finish_removals`, so that a kill at any point loses no chance to free space."""
    found, shelf = all_versions(layout, name), layout.shelf
    for source in {dataset.source for dataset in found if dataset.source}:
        shelf.delete(scans_folder(source))  # first, as a full disk needs room for the note
    shelf.delete(indexes_name(name))
    files = {d.file_name(role): {"role": role, **file} for d in found for role, file in d.files.items()}
    layout.write_record(f"removals/{secrets.token_hex(8)}.json", {"files": files})
    shelf.delete(latest_name(name))
    for dataset in found:
        shelf.delete(version_name(name, dataset.version))


def finish_removals(layout: Layout, on_progress: OnProgress) -> None:
    for note in (f"removals/{name}" for name in layout.shelf.names("removals")):
        files = layout.read_record(note, lambda record: record["files"])
        doomed = ItemSet(_NO_ITEMS)
        for name, file in files.items():
            if file["role"] == "rows" and _is_sound(layout, name, file):
                hashes = pq.read_table(layout.shelf.local(name), columns=["hash"], partitioning=None)["hash"]
                doomed = ItemSet(np.concatenate([doomed.items, items_from_arrow(hashes)]))
        _Freeing(layout, doomed).run(on_progress)
        in_use = {d.file_name(role) for d in kept_versions(layout) for role in d.files}
        for name in [*files.keys() - in_use, note]:
            layout.shelf.delete(name)


def remove_space(layout: Layout, space: Space) -> None:
    users = [dataset for dataset in latest_datasets(layout) if space in dataset.spaces]
    for dataset in users:
        if len(dataset.spaces) == 1:
            raise InputError(
                f"'{space.name}' is the only space of '{dataset.name}'; remove that dataset first."
            )
    for name in (dataset.name for dataset in users):
        layout.shelf.delete(f"{indexes_name(name)}/{space.id}")
        while (latest := find_dataset(layout, name)) is not None and space in latest.spaces:
            spaces = tuple(other for other in latest.spaces if other != space)
            imports = {other.id: latest.imports[other.id] for other in spaces if other.id in latest.imports}
            publish(replace(latest, spaces=spaces, imports=imports), latest)
    folder = SpaceFolder(layout, space)
    if commits := folder.live_commits():
        folder.commit([], replaces=commits)


def remove_unused(layout: Layout, on_progress: OnProgress) -> None:
    """The images' vectors that no dataset names, such as those of a command that never finished."""
    folders = [
        f for f in space_folders(layout) if not (f.space.backbone and f.space.backbone.tower == "text")
    ]
    items = (folder.checked_keys(commit).items for folder in folders for commit in folder.live_commits())
    _Freeing(layout, ItemSet(np.concatenate([_NO_ITEMS, *items]))).run(on_progress)


class _Freeing:
    """Drops the vectors of these items, in every space and view, unless a dataset or an upload names them."""

    def __init__(self, layout: Layout, items: ItemSet) -> None:
        self._layout, self._doomed = layout, items
        self._consulted: set[str] = set()
        self._spare_named()

    def run(self, on_progress: OnProgress) -> None:
        for folder in space_folders(self._layout) if len(self._doomed.items) else ():
            # Segments that go whole come first, which on a full disk makes room to rewrite the others.
            commits = sorted(folder.live_commits(), key=partial(self._rows_kept, folder))
            for done, commit in enumerate(commits, 1):
                try:
                    self._free(folder, commit)
                except DamagedStoreError:
                    if commit in folder.live_commits():  # else a running writer has merged it
                        raise
                on_progress(Progress(f"Freeing {folder.space.name}", done, len(commits)))

    def _rows_kept(self, folder: SpaceFolder, commit: Commit) -> int:
        """All of them, if the keys cannot be read: that is for `verify` to deal with."""
        try:
            return int((~self._doomed.contains(folder.keys(commit).in_row_order().items)).sum())
        except DamagedStoreError:
            return commit.rows

    def _free(self, folder: SpaceFolder, commit: Commit) -> None:
        if (kept := self._rows_kept(folder, commit)) == commit.rows:
            return
        try:
            keys, vectors = folder.checked_rows(commit)
        except DamagedStoreError:
            if kept or not self._doomed.contains(folder.checked_keys(commit).items).all():
                raise
            folder.commit([], replaces=[commit])
            return
        dropped = self._doomed.contains(keys.items)
        folder.commit([(keys[~dropped], vectors[~dropped])], replaces=[commit])
        # A writer that found these vectors may have published its dataset meanwhile. They are still mapped.
        if self._spare_named() and (rescued := dropped & ~self._doomed.contains(keys.items)).any():
            folder.commit([(keys[rescued], vectors[rescued])])

    def _spare_named(self) -> bool:
        """Whether the uploads, or the datasets that are new since the last call, spared anything."""
        uploaded = Snapshot(SpaceFolder(self._layout, UPLOADS)).holds(Keys.of(self._doomed.items))
        spared = [self._doomed.items[uploaded]]
        for dataset in kept_versions(self._layout):
            if dataset.file_name("rows") not in self._consulted:
                self._consulted.add(dataset.file_name("rows"))
                spared += (block[self._doomed.contains(block)] for block in dataset.item_blocks())
        items = np.concatenate(spared)
        if len(items):
            self._doomed = ItemSet(self._doomed.items[~ItemSet(items).contains(self._doomed.items)])
        return len(items) > 0


def _is_sound(layout: Layout, name: str, file: dict[str, Any]) -> bool:
    try:
        check_file(layout.shelf, name, file["checksum"])
    except DamagedStoreError:
        return False
    return True
