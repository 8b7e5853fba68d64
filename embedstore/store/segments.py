"""Immutable segments and their commit records, in the folder of one space."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from embedstore.spaces import Space
from embedstore.store.checksums import Checksum, check_file, checksum_of
from embedstore.store.keys import Keys, KeyTable
from embedstore.store.layout import Layout, damage

# A listing is no snapshot: had a record gone at once, one could miss both it and its replacement.
RECORD_GRACE_SECONDS = 60
# Files that no record names may be a live writer's, until they are this old.
ORPHAN_SECONDS = 6 * 3600
KEYS_FILE = "keys.arrow"


@dataclass(frozen=True)
class Commit:
    """A record with no rows has no files, and only retires the segments that it `replaces`."""

    id: str
    rows: int
    files: dict[str, Checksum]
    replaces: list[str]
    committed_at: float

    @property
    def bytes(self) -> int:
        return sum(file["bytes"] for file in self.files.values())

    @property
    def rank(self) -> str:
        """Where two segments hold a key, the lower rank wins. A merge keeps the lowest of its inputs."""
        return self.id.partition("_")[0]


def space_record(space_id: str) -> str:
    return f"spaces/{space_id}/space.json"


def read_space(layout: Layout, space_id: str) -> Space:
    try:
        return layout.read_record(space_record(space_id), Space.from_json)
    except FileNotFoundError:
        raise damage(layout.shelf, space_record(space_id), "is missing") from None


def space_ids(layout: Layout) -> list[str]:
    """Those of the spaces that have any commit."""
    return [name for name in layout.shelf.names("spaces") if layout.shelf.names(f"spaces/{name}/commits")]


def space_folders(layout: Layout) -> list["SpaceFolder"]:
    return [SpaceFolder(layout, read_space(layout, space_id)) for space_id in space_ids(layout)]


class SpaceFolder:
    def __init__(self, layout: Layout, space: Space) -> None:
        self.layout, self.space = layout, space
        self.name = f"spaces/{space.id}"
        self._shelf = layout.shelf
        self._chunk = "vectors.zarr/c" + "/0" * (1 + len(space.shape))
        self._read: dict[str, Commit] = {}
        self._described = False

    def record_name(self, segment_id: str) -> str:
        return f"{self.name}/commits/{segment_id}.json"

    def segment_name(self, segment_id: str) -> str:
        return f"{self.name}/segments/{segment_id}"

    def commit_ids(self) -> list[str]:
        names = self._shelf.names(f"{self.name}/commits")
        return sorted(name.removesuffix(".json") for name in names if name.endswith(".json"))

    def read_commit(self, segment_id: str) -> Commit:
        return self._read.get(segment_id) or self.layout.read_record(
            self.record_name(segment_id), lambda record: Commit(**record), immutable=True
        )

    def commits(self) -> list[Commit]:
        while True:
            try:
                self._read = {segment_id: self.read_commit(segment_id) for segment_id in self.commit_ids()}
                return list(self._read.values())
            except FileNotFoundError:
                continue  # swept between listing and reading

    def live_commits(self) -> list[Commit]:
        """In order of precedence."""
        return live(self.commits())

    def keys(self, commit: Commit) -> KeyTable:
        mapped = self._map(commit, KEYS_FILE)
        try:
            table = pa.ipc.open_file(mapped).read_all()
            table.validate()
            return KeyTable(table)
        except (pa.ArrowException, KeyError, OSError, ValueError) as error:
            raise damage(self._shelf, f"{self.segment_name(commit.id)}/{KEYS_FILE}", "is damaged") from error

    def vectors(self, commit: Commit) -> np.ndarray:
        values = np.frombuffer(self._map(commit, self._chunk), np.dtype(self.space.dtype).newbyteorder("<"))
        return values.reshape(commit.rows, *self.space.shape)

    def checked_rows(self, commit: Commit) -> tuple[Keys, np.ndarray]:
        """For copying: a new checksum must never vouch for old damage."""
        self._check(commit, self._chunk)
        return self.checked_keys(commit), self.vectors(commit)

    def checked_keys(self, commit: Commit) -> Keys:
        self._check(commit, KEYS_FILE)
        return self.keys(commit).in_row_order()

    def commit(self, parts: Sequence[tuple[Keys, np.ndarray]], replaces: Sequence[Commit] = ()) -> Commit:
        """Writes the rows as one segment, which exists, in place of `replaces`, once its record does."""
        if not self._described:
            self.layout.write_record(space_record(self.space.id), self.space.to_json())
            self._described = True
        started, token = time.time(), secrets.token_hex(6)
        ranks = [old.rank for old in replaces]
        segment_id = f"{min(ranks)}_{token}" if ranks else f"{time.time_ns():016x}-{token}"
        rows = sum(len(keys) for keys, _ in parts)
        files = self._write_segment(segment_id, parts) if rows else {}
        if time.time() - started > ORPHAN_SECONDS / 2:  # the machine slept, and the files may have been swept
            return self.commit(parts, replaces)

        commit = Commit(segment_id, rows, files, [old.id for old in replaces], time.time())
        self.layout.write_record(self.record_name(segment_id), asdict(commit))
        for old in () if self._shelf.grace_seconds else replaces:
            self._shelf.delete(self.segment_name(old.id))
        return commit

    def sweep(self) -> None:
        """Deletes the files, and then the records, of segments that were retired long enough ago."""
        commits = self.commits()
        present, on_shelf = {commit.id for commit in commits}, set(self._shelf.names(f"{self.name}/segments"))
        retired_at = {old: commit.committed_at for commit in commits for old in commit.replaces}
        for commit in sorted(commits, key=lambda commit: commit.committed_at):
            if commit.rows and commit.id not in retired_at:
                continue
            age = time.time() - retired_at.get(commit.id, commit.committed_at)
            if age >= self._shelf.grace_seconds and commit.id in on_shelf:
                self._shelf.delete(self.segment_name(commit.id))
            # A record must outlast those that it retires, or they would come back to life.
            if age >= max(self._shelf.grace_seconds, RECORD_GRACE_SECONDS) and present.isdisjoint(
                commit.replaces
            ):
                self._shelf.delete(self.record_name(commit.id))
                present.remove(commit.id)

    def _write_segment(
        self, segment_id: str, parts: Sequence[tuple[Keys, np.ndarray]]
    ) -> dict[str, Checksum]:
        keys, vectors = zip(*parts, strict=True)
        with self._shelf.staged(self.segment_name(segment_id)) as folder:
            _write_files(folder, Keys.join(keys), np.concatenate(vectors, dtype=self.space.dtype))
            written = sorted(filter(Path.is_file, folder.rglob("*")))
            return {path.relative_to(folder).as_posix(): checksum_of(path) for path in written}

    def _check(self, commit: Commit, file: str) -> None:
        check_file(self._shelf, f"{self.segment_name(commit.id)}/{file}", commit.files[file])

    def _map(self, commit: Commit, file_name: str) -> pa.Buffer:
        """Arrow's maps, unlike numpy's, hold no file descriptor open."""
        name = f"{self.segment_name(commit.id)}/{file_name}"
        try:
            with pa.memory_map(str(self._shelf.local(name))) as file:
                if file.size() == commit.files[file_name]["bytes"]:
                    return file.read_buffer()
        except FileNotFoundError:
            raise damage(self._shelf, name, "is missing") from None
        raise damage(self._shelf, name, "has the wrong size")


def live(commits: Sequence[Commit]) -> list[Commit]:
    retired = {old for commit in commits for old in commit.replaces}
    return [commit for commit in commits if commit.rows and commit.id not in retired]


def _write_files(folder: Path, keys: Keys, vectors: np.ndarray) -> None:
    import zarr  # readers map the chunk and never need it

    # One uncompressed chunk is the plain C-order matrix, which is what lets readers map it.
    zarr.create_array(
        folder / "vectors.zarr",
        data=vectors,
        chunks=vectors.shape,
        compressors=None,
        fill_value=np.nan,
        config={"write_empty_chunks": True},
    )
    table = KeyTable.build(keys).table
    with pa.ipc.new_file(str(folder / KEYS_FILE), table.schema) as file:
        file.write_table(table)
