"""Writing to `--out` without ever overwriting what is the user's.

A hidden manifest lists what we wrote, with checksums. Whatever it does not vouch for stays untouched.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from embedstore.errors import InputError
from embedstore.io.files import published, sha256_of

_MANIFEST_SUFFIX = ".embedstore"
_STAGING_PREFIX = ".embedstore-staging-"
_DESKTOP_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}

Entries = set[tuple[str, str]]  # (relative path, checksum or link target)


def check_output_file(path: Path) -> None:
    """Raises unless `path` is free, or is ours and unedited. Call it before long work."""
    _check_parents(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder; give --out the name of a file.")
    if os.path.lexists(path) and _entry(path, path.parent) not in _vouched(_manifest_beside(path), "file"):
        raise InputError(f"{path} was not written by Embedstore, or was edited since; choose another --out.")


@contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which then replaces `path`."""
    check_output_file(path)
    with published(path, replace=True) as draft:
        yield draft
        check_output_file(path)
        old = {_entry(path, path.parent)} if path.exists() else set()
        new = {(path.name, sha256_of(draft))}
        _vouch(_manifest_beside(path), "file", old | new)
    _vouch(_manifest_beside(path), "file", new)


def check_output_folder(folder: Path, kind: str) -> Entries:
    """Raises unless all that `folder` holds is an unedited output of this kind, and returns that."""
    _check_parents(folder / _MANIFEST_SUFFIX)
    ours = _vouched(folder / _MANIFEST_SUFFIX, kind)
    held = set()
    for path in _files_under(folder):
        entry = _entry(path, folder)
        if entry not in ours:
            raise InputError(
                f"{folder} holds {entry[0]}, which this command did not write or which was edited since; "
                "choose another --out."
            )
        held.add(entry)
    return held


@contextmanager
def output_folder(folder: Path, kind: str) -> Iterator[Path]:
    """Yields an empty folder to fill, whose files then replace those of `folder`."""
    check_output_folder(folder, kind)
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=folder.absolute()))
    try:
        yield staging
        old = check_output_folder(folder, kind)
        new = {_entry(path, staging) for path in _files_under(staging)}
        _vouch(folder / _MANIFEST_SUFFIX, kind, old | new)  # a crash below leaves a mix that is still ours
        for name, _ in old:
            (folder / name).unlink()
        for emptied in sorted(
            {parent for name, _ in old for parent in Path(name).parents[:-1]}, reverse=True
        ):
            with suppress(OSError):
                (folder / emptied).rmdir()
        for name, _ in new:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).rename(folder / name)
        _vouch(folder / _MANIFEST_SUFFIX, kind, new)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _check_parents(path: Path) -> None:
    for parent in path.parents:
        if parent.is_file():
            raise InputError(f"{parent} is a file, where a folder is needed; choose another --out.")


def _files_under(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        if path.name in _DESKTOP_LITTER or path.name.startswith(_MANIFEST_SUFFIX):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _files_under(path)
        else:
            yield path


def _entry(path: Path, root: Path) -> tuple[str, str]:
    if path.is_symlink():
        return path.relative_to(root).as_posix(), f"link to {path.readlink()}"
    return path.relative_to(root).as_posix(), sha256_of(path) if path.is_file() else "special file"


def _manifest_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}{_MANIFEST_SUFFIX}")


def _vouched(manifest: Path, kind: str) -> Entries:
    try:
        return {(name, checksum) for name, checksum in json.loads(manifest.read_bytes())[kind]}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return set()


def _vouch(manifest: Path, kind: str, entries: Entries) -> None:
    with published(manifest, replace=True) as draft:
        draft.write_text(json.dumps({kind: sorted(entries)}), encoding="utf-8")
