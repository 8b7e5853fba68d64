"""An index in the store: a record, and the files that it names. All of it can be built again."""

import secrets
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from embedstore import Dataset, Space
from embedstore.store.checksums import Checksum, check_file, checksum_of
from embedstore.store.datasets import indexes_name
from embedstore.store.segments import ORPHAN_SECONDS


class Effort(NamedTuple):
    """For queries of one `kind` and up to `k` neighbours: how many lists to scan, and rows to re-rank."""

    kind: str
    k: int
    lists: int
    candidates: int
    recall: float


@dataclass(frozen=True)
class Record:
    """`parts` hold consecutive ids. `rows` maps those to rows of the dataset, unless they are the same.

    `files` gives the size and checksum of each, and of `trained`, which is the index with no rows.
    """

    version: int
    content: str
    factory: str
    trained_on: int
    ids: int
    trained: str
    parts: list[str]
    rows: str | None
    files: dict[str, Checksum]
    efforts: list[Effort]
    recall_target: float
    memory: int | None


class IndexFolder:
    def __init__(self, dataset: Dataset, space: Space) -> None:
        self._layout, self._shelf = dataset.layout, dataset.layout.shelf
        self._name = f"{indexes_name(dataset.name)}/{space.id}"
        self._known: dict[str, Checksum] = {}

    def read(self, *, checked: bool = False) -> Record | None:
        """None if there is no index. If it is not whole, this raises DamagedStoreError."""

        def parse(fields: dict[str, Any]) -> Record:
            fields["efforts"] = [Effort(*effort) for effort in fields["efforts"]]
            return Record(**fields)

        try:
            record = self._layout.read_record(f"{self._name}/index.json", parse)
        except FileNotFoundError:
            return None
        held = {name.rpartition("/")[2]: file.bytes for name, file in self._shelf.files(self._name).items()}
        self._known |= record.files
        for file, expected in record.files.items():
            if checked or held.get(file) != expected["bytes"]:
                check_file(self._shelf, f"{self._name}/{file}", expected)
        return record

    def stamp(self) -> bytes | None:
        """Changes whenever the index does."""
        try:
            return self._shelf.read(f"{self._name}/index.json")
        except FileNotFoundError:
            return None

    def path(self, file: str) -> str:
        return str(self._shelf.local(f"{self._name}/{file}"))

    def add(self, suffix: str, write: Callable[[Path], None]) -> str:
        file = f"{secrets.token_hex(8)}.{suffix}"
        with self._shelf.staged(f"{self._name}/{file}") as path:
            write(path)
            self._known[file] = checksum_of(path)
        return file

    def checksums(self, files: list[str]) -> dict[str, Checksum]:
        return {file: self._known[file] for file in files}

    def commit(self, record: Record) -> None:
        """Deletes the files of the record before, and those that a killed command left long ago."""
        self._layout.write_record(f"{self._name}/index.json", asdict(record), replace=True)
        for name, stored in self._shelf.files(self._name).items():
            file, is_old = name.rpartition("/")[2], stored.modified < time.time() - ORPHAN_SECONDS
            if file not in ("index.json", *record.files) and (file in self._known or is_old):
                self._shelf.delete(name)

    def delete(self) -> None:
        self._shelf.delete(self._name)
