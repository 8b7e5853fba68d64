"""Dropping what is damaged, so that the next run computes just that again."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from embedstore.errors import DamagedStoreError
from embedstore.maintenance.verify import Fault, Inspection, Verification
from embedstore.progress import OnProgress
from embedstore.spaces import Space
from embedstore.store.datasets import Dataset, find_dataset, keys_of, latest_name, version_name
from embedstore.store.layout import Layout
from embedstore.store.publishing import drafted, publish_draft
from embedstore.store.segments import Commit, SpaceFolder, space_folders, space_record
from embedstore.store.vectors import Snapshot

# One repair uncovers the next: a space's record, then its commits, their files, and the datasets on those.
MAX_ROUNDS = 8


def repair(layout: Layout, drop_imported: bool, on_progress: OnProgress) -> Verification:
    repairs: list[str] = []
    sound: set[str] = set()
    for _ in range(MAX_ROUNDS):
        inspection = Inspection(layout, on_progress, sound)
        mender = _Mender(inspection.layout, drop_imported)
        # Damage in a space hides which vectors a dataset lacks.
        made = [s for fault in inspection.faults if fault.file and (s := mender.mend_file(fault))] or [
            s for fault in inspection.faults if not fault.file and (s := mender.drop_rows(fault))
        ]
        if not made:
            break
        repairs += made
    result = inspection.result(list(dict.fromkeys(repairs)))
    cure = (
        "restore it from a backup, or add --drop-imported to drop what was imported there and import it again"
    )
    return replace(
        result, problems=[f"{problem.rpartition('; ')[0]}; {cure}." for problem in result.problems]
    )


class _Mender:
    """Each method returns a sentence on what it did, or None if it did nothing."""

    def __init__(self, layout: Layout, drop_imported: bool) -> None:
        self._layout, self._drop_imported = layout, drop_imported
        self._retired: set[str] = set()

    def mend_file(self, fault: Fault) -> str | None:
        assert fault.file is not None
        if fault.space and fault.commit:
            return self._retire(SpaceFolder(self._layout, fault.space), fault.commit)
        if fault.file.startswith("spaces/") and fault.space is None:
            return self._describe_again(fault.file)
        if fault.file.startswith("datasets/") and not fault.file.endswith("/latest.json"):
            return self._drop_version(fault.file, fault.dataset)
        if fault.space and fault.space.backbone is None and not self._drop_imported:
            return None
        return self._delete(fault.file)

    def drop_rows(self, fault: Fault) -> str | None:
        """Adds a version without the rows that lack vectors. It is incomplete, so its next use fills it."""
        dataset = fault.dataset
        assert dataset is not None
        if dataset.is_imported and not self._drop_imported:
            return None
        with drafted(dataset.schema, self._rows_with_vectors(dataset), dataset.failures) as draft:
            after = publish_draft(
                self._layout,
                dataset.name,
                draft,
                after=dataset,
                source=dataset.source,
                root=dataset.root,
                spaces=dataset.spaces,
                complete=False,
                selected_from=dataset.selected_from,
            )
        cure = "its next use computes them again" if dataset.source else "import or retrieve them again"
        return None if after is None else f"'{dataset.name}' lost {len(dataset) - len(after):,} rows; {cure}."

    def _rows_with_vectors(self, dataset: Dataset) -> Iterator[pa.Table]:
        snapshots = [Snapshot(SpaceFolder(self._layout, space)) for space in dataset.spaces]
        for block in dataset.blocks():
            keys = keys_of(block)
            yield block.filter(np.all([snapshot.holds(keys) for snapshot in snapshots], axis=0))

    def _retire(self, folder: SpaceFolder, commit: Commit) -> str | None:
        if commit.id in self._retired:
            return None
        try:
            kept = [folder.checked_rows(commit)]  # only Zarr's description is damaged
        except DamagedStoreError:
            if folder.space.backbone is None and not self._drop_imported:
                return None
            kept = []
        folder.commit(kept, replaces=[commit])
        self._retired.add(commit.id)
        return f"{'Rewrote' if kept else 'Dropped'} {commit.rows:,} vectors of '{folder.space.name}'."

    def _describe_again(self, file: str) -> str | None:
        """Datasets hold a copy of each space's record."""
        for name in self._layout.shelf.names("datasets"):
            for space in self._spaces_of(name):
                if space_record(space.id) == file:
                    self._layout.write_record(file, space.to_json(), replace=True)
                    return f"Restored {self._layout.shelf.where(file)}."
        return self._delete(file.rpartition("/")[0]) if self._drop_imported else None

    def _spaces_of(self, name: str) -> tuple[Space, ...]:
        try:
            dataset = find_dataset(self._layout, name)
        except DamagedStoreError:
            return ()
        return () if dataset is None else dataset.spaces

    def _drop_version(self, file: str, dataset: Dataset | None) -> str | None:
        """Only its table joins an import's keys to its vectors, and a damaged record may be an import's."""
        name = file.split("/")[1]
        may_be_imported = self._may_be_imported(name) if dataset is None else dataset.is_imported
        if may_be_imported and not self._drop_imported:
            return None
        self._layout.shelf.delete(latest_name(name))
        self._layout.shelf.delete(file if dataset is None else version_name(name, dataset.version))
        return f"Dropped a damaged version of '{name}'; its vectors are kept, so embed its source again."

    def _may_be_imported(self, name: str) -> bool:
        with suppress(FileNotFoundError, DamagedStoreError):
            return self._layout.read_record(latest_name(name), lambda record: record["imported"])
        try:
            return any(folder.space.backbone is None for folder in space_folders(self._layout))
        except DamagedStoreError:
            return True

    def _delete(self, name: str) -> str:
        self._layout.shelf.delete(name)
        return f"Deleted {self._layout.shelf.where(name)}."
