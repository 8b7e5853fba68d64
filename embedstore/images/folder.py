"""Finding and reading the images under a folder."""

import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from embedstore.errors import InputError
from embedstore.images.decoding import UnreadableImageError

MAX_FILE_BYTES = 512 * 2**20
IMAGE_SUFFIXES = frozenset({
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".gif", ".bmp", ".webp", ".avif", ".avifs",
    ".heic", ".heif", ".hif", ".tif", ".tiff", ".jp2", ".pbm", ".pgm", ".ppm", ".pnm",
})  # fmt: skip


class Failure(NamedTuple):
    """A file that was left out. `space` and `hash` are set when one space gave it a non-finite vector."""

    key: str
    reason: str
    space: str | None = None
    hash: bytes | None = None


class ImageFile(NamedTuple):
    """`path` is relative to the folder. `stamp` changes whenever the file's bytes may have."""

    path: str
    stamp: str
    changed_ns: int

    @property
    def key(self) -> str:
        return printable(self.path)

    @property
    def label(self) -> str | None:
        """The name of the folder that holds the file."""
        return self.key.rpartition("/")[0].rpartition("/")[2] or None


def printable(path: str) -> str:
    """A file name as valid text: bytes that are not UTF-8 become escapes such as \\xe9."""
    return os.fsencode(path).decode("utf-8", "backslashreplace")


def list_images(folder: Path) -> tuple[list[ImageFile], list[Failure]]:
    """The image files in key order, and the entries that could not be looked at."""
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}; give a folder of images.")
    entries = sorted(_walk(str(folder), "", (os.path.realpath(folder),)), key=lambda entry: entry.key)
    return [e for e in entries if isinstance(e, ImageFile)], [e for e in entries if isinstance(e, Failure)]


def read_file(path: Path, expected_hash: bytes | None = None) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UnreadableImageError(_cannot_read(error)) from error
    if expected_hash is not None and hashlib.sha256(data).digest() != expected_hash:
        raise UnreadableImageError("the file has changed since it was listed")
    return data


def _walk(folder: str, prefix: str, ancestors: tuple[str, ...]) -> Iterator[ImageFile | Failure]:
    try:
        with os.scandir(folder) as listing:
            entries = [e for e in listing if not e.name.startswith(".") and e.name != "__MACOSX"]
    except OSError as error:
        yield Failure(printable(prefix or "./"), _cannot_read(error))
        return
    for entry in entries:
        path = prefix + entry.name
        try:
            if entry.is_dir():
                real = os.path.realpath(entry.path)
                if not any(Path(ancestor).is_relative_to(real) for ancestor in ancestors):  # a link back up
                    yield from _walk(entry.path, f"{path}/", (*ancestors, real))
            elif os.path.splitext(entry.name)[1].lower() in IMAGE_SUFFIXES:  # noqa: PTH122
                yield _describe(path, entry.stat())
        except OSError as error:
            yield Failure(printable(path), _cannot_read(error))


def _describe(path: str, status: os.stat_result) -> ImageFile | Failure:
    if not stat.S_ISREG(status.st_mode):
        return Failure(printable(path), "it is not a regular file")
    if status.st_size > MAX_FILE_BYTES:
        return Failure(printable(path), f"the file is larger than {MAX_FILE_BYTES // 2**20} MB")
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    return ImageFile(path, stamp, status.st_ctime_ns)


def _cannot_read(error: OSError) -> str:
    return f"it cannot be read: {error.strerror}"
