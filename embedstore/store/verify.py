"""Checking every committed byte of a store against its checksum."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from embedstore.errors import DamagedStoreError
from embedstore.files import sha256_of
from embedstore.progress import OnProgress, Progress
from embedstore.spaces import Space
from embedstore.store.datasets import dataset_names, find_dataset, fingerprint_of, versions
from embedstore.store.layout import Layout, read_record
from embedstore.store.segments import Commit, SpaceFolder
from embedstore.store.vectors import Snapshot


@dataclass(frozen=True)
class Verification:
    """Each of `problems` is a sentence that names a file or a dataset, and the cure."""

    segments: int
    vectors: int
    datasets: int
    problems: list[str]

    @property
    def ok(self) -> bool:
        return not self.problems


def verify_store(layout: Layout, on_progress: OnProgress) -> Verification:
    problems: list[str] = []
    segments: list[tuple[SpaceFolder, Commit]] = []
    damaged_spaces = set()
    for path in sorted(layout.spaces.glob("*")):
        try:
            if any(path.glob("commits/*.json")):
                folder = SpaceFolder(layout, read_space(layout, path.name))
                segments += [(folder, commit) for commit in folder.live_commits()]
        except DamagedStoreError as error:
            problems.append(str(error))
            damaged_spaces.add(path.name)

    for done, (folder, commit) in enumerate(segments, 1):
        found = list(_segment_problems(folder, commit))
        if found and commit in folder.live_commits():  # else a writer merged it away meanwhile
            problems += found
            damaged_spaces.add(folder.space.id)
        on_progress(Progress("Verifying", done, len(segments)))

    names = dataset_names(layout)
    for emptied in sorted({path.name for path in layout.datasets.glob("[!.]*")} - set(names)):
        problems.append(f"The table of the dataset '{emptied}' is missing; embed or import it again.")
    for name in names:
        for version in versions(layout, name):
            try:
                problems += _dataset_problems(layout, name, version, damaged_spaces)
            except DamagedStoreError as error:
                problems.append(str(error))
    return Verification(len(segments), sum(commit.rows for _, commit in segments), len(names), problems)


def read_space(layout: Layout, space_id: str) -> Space:
    path = layout.spaces / space_id / "space.json"
    try:
        space = read_record(path, Space.from_json, "restore it from a backup")
        if space.id == space_id:
            return space
    except FileNotFoundError:
        pass
    raise DamagedStoreError(f"{path} is missing or no longer describes its space; restore it from a backup.")


def _segment_problems(folder: SpaceFolder, commit: Commit) -> Iterator[str]:
    again = "embed their images" if folder.space.backbone else "import their file"
    cure = f"delete {folder.record_path(commit.id)} to drop its {commit.rows:,} vectors, then {again} again."
    for name, expected in commit.files.items():
        path = folder.segment_path(commit.id) / name
        try:
            if path.stat().st_size != expected["bytes"]:
                yield f"{path} has the wrong size; {cure}"
            elif sha256_of(path) != expected["sha256"]:
                yield f"{path} fails its checksum; {cure}"
        except FileNotFoundError:
            yield f"{path} is missing; {cure}"


def _dataset_problems(layout: Layout, name: str, version: int, damaged_spaces: set[str]) -> Iterator[str]:
    dataset = find_dataset(layout, name, version)
    if dataset is None:
        return
    if fingerprint_of(dataset.table) != dataset.fingerprint:
        yield f"Version {version} of the dataset '{name}' fails its checksum; delete it and embed again."
    _ = dataset.failures  # reading checks the file
    if version != versions(layout, name)[-1]:
        return  # the images of an old version may be gone, so nothing could cure a missing vector
    for space in dataset.spaces:
        if space.id not in damaged_spaces:
            held = Snapshot(SpaceFolder(layout, space)).holds(dataset.vector_keys())
            if missing := np.count_nonzero(~held):
                yield f"'{name}' lacks {missing:,} vectors of '{space.name}'; embed or import it again."
