"""A store's place, its format version and its JSON records."""

import json
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from embedstore.errors import DamagedStoreError, InputError
from embedstore.io import places
from embedstore.io.files import content_id
from embedstore.io.records import refuse_newer
from embedstore.io.remote import is_url, is_web
from embedstore.store.bucket import Bucket
from embedstore.store.shelf import Disk, Shelf

FORMAT_VERSION = 1
MARKER = "store.json"

Record = TypeVar("Record")


def default_address() -> str:
    return os.environ.get("EMBEDSTORE_HOME") or platformdirs.user_data_dir("embedstore")


class DamagedFileError(DamagedStoreError):
    def __init__(self, message: str, name: str) -> None:
        super().__init__(message, name)
        self.name = name

    def __str__(self) -> str:
        return self.args[0]


def damage(shelf: Shelf, name: str, problem: str) -> DamagedFileError:
    return DamagedFileError(f"{shelf.where(name)} {problem}; run `embedstore verify --repair`.", name)


class Layout:
    """Opening checks the format and writes nothing. `id` is None until the first write creates the store."""

    def __init__(self, address: str | Path) -> None:
        self.address = places.absolute(address)
        if is_web(self.address):
            raise InputError("A store must be a folder or an s3://, gs:// or az:// bucket; check --store.")
        self.shelf: Shelf = Bucket(self.address) if is_url(self.address) else Disk(Path(self.address))

        # Listed before the marker is looked for: a store being created right now gets its marker first.
        occupied = set(self.shelf.names("")) - {"lost+found"} or Path(self.address).is_file()
        self.id = self._read_marker()
        if occupied and self.id is None:
            if any(self.shelf.names(f"spaces/{name}/commits") for name in self.shelf.names("spaces")):
                raise self._bad_marker("missing")
            raise InputError(
                f"{self.address} is neither a store nor an empty folder; choose another for --store."
            )

    def require(self) -> None:
        if self._read_marker() is None:
            raise InputError(f"There is no store at {self.address}; check --store.")

    def create(self) -> None:
        if self.id is None:
            marker = {"format_version": FORMAT_VERSION, "id": secrets.token_hex(8)}
            with suppress(FileExistsError):
                self.shelf.write(MARKER, json.dumps(marker, indent=2).encode())
                self.shelf.keep_reserve()
            self.id = self._read_marker()

    def write_record(self, name: str, record: dict[str, Any], *, replace: bool = False) -> bool:
        """Whether it was written. Unless `replace` is set, one that is there already stays."""
        self.create()
        try:
            text = json.dumps(record | {"checksum": content_id(record)}, indent=2)
            self.shelf.write(name, text.encode(), replace=replace)
        except FileExistsError:
            return False
        return True

    def read_record(self, name: str, parse: Callable[[Any], Record], *, immutable: bool = False) -> Record:
        """Raises FileNotFoundError if there is none. An `immutable` one may come from a cache."""
        data = self.shelf.local(name).read_bytes() if immutable else self.shelf.read(name)
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            record = json.loads(data)
            if record.pop("checksum") == content_id(record):
                return parse(record)
        raise damage(self.shelf, name, "is damaged")

    def _read_marker(self) -> str | None:
        try:
            marker = json.loads(self.shelf.read(MARKER))
            refuse_newer(f"The store {self.address}", marker["format_version"], FORMAT_VERSION)
            return str(marker["id"])
        except FileNotFoundError:
            return None
        except InputError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise self._bad_marker("damaged") from error

    def _bad_marker(self, problem: str) -> DamagedStoreError:
        """No repair guesses a format version."""
        return DamagedStoreError(
            f'{self.shelf.where(MARKER)} is {problem}; restore it, or write {{"format_version": '
            f'{FORMAT_VERSION}, "id": "any"}} there if this release made the store.'
        )
