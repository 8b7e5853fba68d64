"""Checking every committed byte of a store against its checksum."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from embedstore.progress import OnProgress, Progress
from embedstore.spaces import Space
from embedstore.store.checksums import Checksum, check_file
from embedstore.store.datasets import (
    Dataset,
    find_dataset,
    indexes_name,
    latest_name,
    noted_version,
    version_name,
    versions,
)
from embedstore.store.layout import DamagedFileError, Layout, damage
from embedstore.store.segments import Commit, SpaceFolder, live, read_space, space_ids


@dataclass(frozen=True)
class Verification:
    """Each of `problems` and `repairs` is a sentence. After a repair, `problems` are those that remain."""

    segments: int
    vectors: int
    datasets: int
    problems: list[str]
    repairs: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems


@dataclass(frozen=True)
class Fault:
    """A damaged `file`, or vectors that `dataset` lacks, with what is known of whose they are."""

    sentence: str
    file: str | None = None
    space: Space | None = None
    commit: Commit | None = None
    dataset: Dataset | None = None


class Inspection:
    """Safe beside writers and maintenance: what has been retired since it was listed is no fault."""

    def __init__(self, layout: Layout, on_progress: OnProgress, sound: set[str] | None = None) -> None:
        """Files named in `sound` are not read, and those that pass are added to it."""
        self.layout = copy.copy(layout)
        self.layout.shelf = layout.shelf.uncached()
        self._sound = set() if sound is None else sound
        self.faults: list[Fault] = []
        self._segments = [segment for space_id in space_ids(layout) for segment in self._list_space(space_id)]
        for done, (folder, commit) in enumerate(self._segments, 1):
            self._check_segment(folder, commit)
            on_progress(Progress("Verifying", done, len(self._segments)))
        self._datasets = sum(map(self._check_dataset, layout.shelf.names("datasets")))
        for name in (
            f"{folder}/{file}"
            for folder in ("models", "views", "removals")
            for file in layout.shelf.names(folder)
        ):
            with self._noting():
                layout.read_record(name, dict)

    def result(self, repairs: list[str] | None = None) -> Verification:
        vectors = sum(commit.rows for _, commit in self._segments)
        problems = list(dict.fromkeys(fault.sentence for fault in self.faults))
        return Verification(len(self._segments), vectors, self._datasets, problems, repairs or [])

    @contextmanager
    def _noting(
        self, fault: Callable[..., Fault] = Fault, still_there: Callable[[], bool] = lambda: True
    ) -> Iterator[None]:
        try:
            yield
        except DamagedFileError as error:
            if still_there():
                self.faults.append(fault(str(error), error.name))
        except FileNotFoundError:
            pass  # a record that was swept after it was listed

    def _list_space(self, space_id: str) -> list[tuple[SpaceFolder, Commit]]:
        with self._noting():
            folder, commits = SpaceFolder(self.layout, read_space(self.layout, space_id)), []
            for segment_id in folder.commit_ids():
                with self._noting(partial(Fault, space=folder.space)):
                    commits.append(folder.read_commit(segment_id))
            return [(folder, commit) for commit in live(commits)]
        return []

    def _check_segment(self, folder: SpaceFolder, commit: Commit) -> None:
        def is_live() -> bool:
            try:
                return commit in folder.live_commits()
            except DamagedFileError:
                return True

        for file, expected in commit.files.items():
            if (name := f"{folder.segment_name(commit.id)}/{file}") not in self._sound:
                with self._noting(partial(Fault, space=folder.space, commit=commit), is_live):
                    check_file(self.layout.shelf, name, expected)
                    self._sound.add(name)

    def _check_dataset(self, name: str) -> bool:
        def read_note() -> int:
            with self._noting():
                return noted_version(self.layout, name)
            return 0

        # `rm` deletes the note first, and a writer adds it last.
        noted, numbers = read_note(), versions(self.layout, name)
        if noted > max(numbers, default=0) and read_note() == noted:
            lost = damage(self.layout.shelf, version_name(name, noted), "is missing")
            self.faults.append(Fault(str(lost), latest_name(name)))
        for space_id in self.layout.shelf.names(indexes_name(name)):
            self._check_index(f"{indexes_name(name)}/{space_id}")
        for number in numbers:
            with self._noting():
                if (dataset := find_dataset(self.layout, name, number)) is not None:
                    self._check_version(dataset, is_latest=number == numbers[-1])
        return bool(numbers)

    def _check_index(self, folder: str) -> None:
        def files() -> dict[str, Checksum]:
            return self.layout.read_record(f"{folder}/index.json", lambda record: record["files"])

        def is_current() -> bool:
            with suppress(FileNotFoundError):
                return not listed or files() == listed
            return False

        listed: dict[str, Checksum] = {}
        with self._noting(
            lambda sentence, _: Fault(sentence, folder), is_current
        ):  # a repair deletes all of it
            listed = files()
            for file, expected in listed.items():
                check_file(self.layout.shelf, f"{folder}/{file}", expected)

    def _check_version(self, dataset: Dataset, is_latest: bool) -> None:
        def is_listed() -> bool:
            again = find_dataset(self.layout, dataset.name, dataset.version)
            return again is not None and again.files == dataset.files

        if not (is_latest or dataset.complete):
            return  # a stage on the way to a later version, whose tables `compact` deletes
        faults_before = len(self.faults)
        for role, file in dataset.files.items():
            with self._noting(partial(Fault, dataset=dataset), is_listed):
                check_file(self.layout.shelf, dataset.file_name(role), file["checksum"])
        # The images of an old version may be gone, so nothing could cure a missing vector there.
        for space in dataset.spaces if is_latest and len(self.faults) == faults_before else ():
            try:
                missing = dataset.count_missing(space)
            except DamagedFileError:
                continue  # noted with its space
            latest = find_dataset(self.layout, dataset.name)
            if missing and latest is not None and latest.to_json() == dataset.to_json():
                sentence = f"'{dataset.name}' lacks {missing:,} vectors of '{space.name}'"
                self.faults.append(
                    Fault(f"{sentence}; run `embedstore verify --repair`.", None, space, None, dataset)
                )
