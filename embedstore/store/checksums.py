"""The size and checksum by which a record vouches for a file."""

from pathlib import Path
from typing import TypedDict

from embedstore.io.files import sha256_of
from embedstore.store.layout import damage
from embedstore.store.shelf import Shelf


class Checksum(TypedDict):
    bytes: int
    sha256: str


def checksum_of(path: Path) -> Checksum:
    return {"bytes": path.stat().st_size, "sha256": sha256_of(path)}


def check_file(shelf: Shelf, name: str, expected: Checksum) -> None:
    try:
        found = checksum_of(shelf.local(name))
    except FileNotFoundError:
        raise damage(shelf, name, "is missing") from None
    if found != expected:
        raise damage(
            shelf, name, "fails its checksum" if found["bytes"] == expected["bytes"] else "has the wrong size"
        )
