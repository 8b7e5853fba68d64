"""Writing files so that a crash leaves either all of one or nothing."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs


def user_path(path: str | Path) -> Path:
    """Expands ~, which a shell leaves alone in --out=~/run. Unlike Path's method, this never raises."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    """For what can be fetched or made again."""
    chosen = os.environ.get("EMBEDSTORE_CACHE") or platformdirs.user_cache_dir("embedstore")
    return user_path(chosen).absolute()


def printable(path: str) -> str:
    """A file name as valid text: bytes that are not UTF-8 become escapes such as \\xe9."""
    return path if path.isascii() else os.fsencode(path).decode("utf-8", "backslashreplace")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_id(value: Any) -> str:
    """16 hex digits that stand for a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    if os.name == "nt":  # Windows can flush neither a folder nor a read-only handle
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def published(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yields a path to write to, which then appears whole as `path`.

    Unless `replace` is set this is create-only: the loser of a race gets FileExistsError.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # Absolute, or Arrow takes a relative path with a colon for a URL.
    draft = path.absolute().with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield draft
        sync(draft)
        if replace:
            draft.replace(path)
        else:
            os.link(draft, path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)
