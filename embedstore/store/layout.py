"""Where a store keeps what, and its format version."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from embedstore.errors import DamagedStoreError, InputError
from embedstore.files import create_json, user_path

FORMAT_VERSION = 1

Record = TypeVar("Record")


def default_root() -> Path:
    return Path(os.environ.get("EMBEDSTORE_HOME") or platformdirs.user_data_dir("embedstore"))


def refuse_newer(what: str, version: int, known: int) -> None:
    if version > known:
        raise InputError(
            f"{what} has format version {version}, and this release reads up to {known}; upgrade Embedstore."
        )


def read_record(path: Path, parse: Callable[[Any], Record], cure: str) -> Record:
    try:
        return parse(json.loads(path.read_bytes()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedStoreError(f"{path} is damaged; {cure}.") from error


class Layout:
    """Opening checks the format and writes nothing; `create` comes before the first write."""

    def __init__(self, root: Path) -> None:
        self.root = user_path(root).resolve()
        self.spaces = self.root / "spaces"
        self.views = self.root / "views"
        self.datasets = self.root / "datasets"
        self.models = self.root / "models"
        self.hashes = self.root / "hashes"
        self.samples = self.root / "samples"
        self._marker = self.root / "store.json"

        # Listed before the marker is looked for: a store being created right now gets its marker first.
        occupied = self.root.is_file() or any(path.name != "lost+found" for path in self.root.glob("[!.]*"))
        if self._marker.exists():
            version = read_record(
                self._marker, lambda r: int(r["format_version"]), "restore it from a backup"
            )
            refuse_newer(f"The store {self.root}", version, FORMAT_VERSION)
        elif occupied:
            raise InputError(
                f"{self.root} is neither a store nor an empty folder; choose another for --store."
            )

    def create(self) -> None:
        create_json(self._marker, {"format_version": FORMAT_VERSION})
