"""Immutable segments and their commit records, in the folder of one space."""

import math
import secrets
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from embedstore.errors import DamagedStoreError
from embedstore.files import create_json, sha256_of, sync
from embedstore.spaces import Space
from embedstore.store.keys import Keys, KeyTable
from embedstore.store.layout import Layout, read_record

# How long a replaced segment stays on disk for readers that listed it just before.
GRACE_SECONDS = 60


@dataclass(frozen=True)
class Commit:
    """`files` maps each path within the segment to its `bytes` and `sha256`."""

    id: str
    rows: int
    files: dict[str, dict[str, Any]]
    replaces: list[str]
    committed_at: float

    @property
    def bytes(self) -> int:
        return sum(file["bytes"] for file in self.files.values())


@dataclass(frozen=True)
class Segment:
    keys: KeyTable
    vectors: np.ndarray


class SpaceFolder:
    def __init__(self, layout: Layout, space: Space) -> None:
        self.layout = layout
        self.space = space
        self.path = layout.spaces / space.id
        self._chunk = "vectors.zarr/c" + "/0" * (1 + len(space.shape))

    def record_path(self, segment_id: str) -> Path:
        return self.path / "commits" / f"{segment_id}.json"

    def segment_path(self, segment_id: str) -> Path:
        return self.path / "segments" / segment_id

    def live_commits(self) -> list[Commit]:
        """Oldest id first. Where two segments hold a key, the earlier in this list wins."""
        commits = self._commits()
        replaced = {old for commit in commits for old in commit.replaces}
        return [commit for commit in commits if commit.id not in replaced]

    def open_live(self) -> list[Segment]:
        commits = self.live_commits()
        while True:
            try:
                return [self.open(commit) for commit in commits]
            except DamagedStoreError:
                listed_before, commits = commits, self.live_commits()
                if commits == listed_before:  # so no merge took the file away
                    raise

    def open(self, commit: Commit) -> Segment:
        try:
            keys = KeyTable(pa.ipc.open_file(self._map(commit, "keys.arrow")).read_all())
        except (pa.ArrowException, KeyError) as error:
            raise _damaged(self.segment_path(commit.id) / "keys.arrow", "is damaged") from error
        vectors = np.frombuffer(self._map(commit, self._chunk), np.dtype(self.space.dtype).newbyteorder("<"))
        return Segment(keys, vectors.reshape(commit.rows, *self.space.shape))

    def commit(self, keys: Keys, vectors: np.ndarray, replaces: Sequence[Commit] = ()) -> Commit:
        """Writes a segment. It exists from the moment that its record does."""
        self.layout.create()
        create_json(self.path / "space.json", self.space.to_json())
        segment_id = f"{time.time_ns():016x}-{secrets.token_hex(4)}"
        folder = self.segment_path(segment_id)
        try:
            _write_segment(folder, keys, vectors)
            written = sorted(folder.rglob("*"))
            for path in (*written, folder, folder.parent, self.path, self.path.parent):
                sync(path)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        files = {
            path.relative_to(folder).as_posix(): {"bytes": path.stat().st_size, "sha256": sha256_of(path)}
            for path in written
            if path.is_file()
        }
        commit = Commit(segment_id, len(keys), files, [old.id for old in replaces], time.time())
        create_json(self.record_path(segment_id), asdict(commit))
        return commit

    def sweep(self) -> None:
        """Deletes the segments that were replaced more than a grace period ago."""
        # Oldest first, so that a record goes only after those that it hides.
        for commit in self._commits():
            if commit.committed_at > time.time() - GRACE_SECONDS:
                return
            for old in commit.replaces:
                shutil.rmtree(self.segment_path(old), ignore_errors=True)
                self.record_path(old).unlink(missing_ok=True)

    def _commits(self) -> list[Commit]:
        while True:
            try:
                return [self._read_commit(path) for path in sorted((self.path / "commits").glob("*.json"))]
            except FileNotFoundError:
                continue  # swept between listing and reading

    def _read_commit(self, path: Path) -> Commit:
        def parse(record: dict[str, Any]) -> Commit:
            commit = Commit(**record)
            row_bytes = math.prod(self.space.shape) * np.dtype(self.space.dtype).itemsize
            complete = all(
                commit.files[name].keys() == {"bytes", "sha256"} for name in {*commit.files, "keys.arrow"}
            )
            if (
                commit.id != path.stem
                or not complete
                or commit.files[self._chunk]["bytes"] != commit.rows * row_bytes
            ):
                raise ValueError("the record contradicts itself")
            return commit

        return read_record(path, parse, "delete it to drop its vectors, then embed or import them again")

    def _map(self, commit: Commit, name: str) -> pa.Buffer:
        """Arrow's maps, unlike numpy's, hold no file descriptor open."""
        path = self.segment_path(commit.id) / name
        try:
            with pa.memory_map(str(path)) as file:
                if file.size() == commit.files[name]["bytes"]:
                    return file.read_buffer()
            problem = "has the wrong size"
        except FileNotFoundError:
            problem = "is missing"
        raise _damaged(path, problem)


def _damaged(path: Path, problem: str) -> DamagedStoreError:
    return DamagedStoreError(f"{path} {problem}; run `embedstore verify` to see the damage and its cure.")


def _write_segment(folder: Path, keys: Keys, vectors: np.ndarray) -> None:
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
    with pa.ipc.new_file(str(folder / "keys.arrow"), table.schema) as file:
        file.write_table(table)
