"""Tar and zip files, read in place."""

import os
import posixpath
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO, Self

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.images.decoding import UnreadableImageError
from embedstore.io import places
from embedstore.io.files import printable
from embedstore.io.user_tables import MAX_TABLE_BYTES
from embedstore.sources.containers import Container
from embedstore.sources.metadata import (
    UNJOINABLE,
    is_metadata,
    no_such_images,
    read_metadata,
    rows_for,
    without,
)
from embedstore.sources.parts import (
    IMAGE_SUFFIXES,
    MAX_FILE_BYTES,
    Image,
    Sidecar,
    suffix_of,
)
from embedstore.sources.rows import Failure, cannot_read, stack
from embedstore.sources.sidecars import MAX_SIDECAR_BYTES, SIDECAR_SUFFIXES

DEFLATE = "deflate"

_NESTED = ("tar", "zip", "tgz")
_TAR_EXTENSIONS = b"xXgLK"  # the kinds of header that hold long names and attributes
_MAX_EXTENSION_BYTES = 64 * 2**20
_ZIP_HEADER = struct.Struct("<26xHH")  # the lengths of a member's name and of its extra field
_ZIP_ENCRYPTED, _ZIP_UTF8 = 0x1, 0x800


@dataclass
class Archive(Container):
    """`beside` holds the rows of a metadata file outside it, and `beside_stamp` stands for that file."""

    beside: pa.Table | None = None
    beside_stamp: str = "none"

    def stamps(self) -> list[str]:
        return [*super().stamps(), self.beside_stamp]

    def members(self, stamps: list[str], earlier: pa.Table | None) -> Iterator[Image | Sidecar]:
        self._metadata: list[pa.Table] = []
        return super().members(stamps, earlier)

    def columns(self, names: pa.ChunkedArray) -> pa.Table | None:
        tables, self._metadata = ([] if self.beside is None else [self.beside]) + self._metadata, []
        return rows_for(names, stack(tables)) if tables else None

    def absent(self, names: pa.ChunkedArray) -> list[Failure]:
        if self.prefix:  # each of several archives may carry the table of all
            return []
        paths = [block for table in self._metadata for block in table["path"].chunks]
        return no_such_images(without(pa.chunked_array(paths), names)) if paths else []

    @property
    def folder(self) -> str:
        return printable(self.path[: self.path.rfind("/") + 1])

    def unpacked(self, keys: pa.ChunkedArray) -> pa.ChunkedArray:
        """The paths that these members would have, if the archive were unpacked where it lies."""
        return pc.utf8_replace_slice(keys, 0, len(printable(self.prefix)), self.folder)

    def _member(self, name: str, size: int, read: Callable[[Image], Image]) -> Iterator[Image | Sidecar]:
        """`read` fills in an image's place and data. It is called only for members that matter."""
        name, suffix = _plain(name), suffix_of(name)
        image = Image(name, self.path)
        if places.is_hidden(name):
            return
        if suffix in _NESTED:
            yield image._replace(failure="an archive inside another is not read, so unpack the outer one")
        if (limit := _size_limit(name, suffix)) is None:
            return
        try:
            if size > limit:
                raise UnreadableImageError(cannot_read(places.too_large(limit)))
            image = read(image)
        except UnreadableImageError as error:
            image = image._replace(failure=str(error))
        if suffix in SIDECAR_SUFFIXES:
            yield Sidecar(name, image.data, image.failure)
        elif suffix in IMAGE_SUFFIXES or image.data is None:
            yield image
        else:
            where = printable(f"{self.address}/{name}")
            table = read_metadata(where, len(image.data), printable(posixpath.dirname(name)), image.data)
            if table is None:
                yield Image(name, self.path, failure=UNJOINABLE)
            else:
                self._metadata.append(table)


class Tar(Archive):
    def _members(self) -> Iterator[Image | Sidecar]:
        with places.open_file(self.address, self.status.size, in_order=True) as file:
            links = []
            for header in _tar_headers(file):
                if header.islnk() or header.issym():
                    links.append(header)
                elif header.isfile():
                    yield from self._member(header.name, header.size, partial(_read_tar_member, file, header))
            yield from self._linked(file, links) if links else ()

    def _linked(self, file: BinaryIO, links: list[tarfile.TarInfo]) -> Iterator[Image | Sidecar]:
        """tar saves the second name of a file as a link. Those are rare, so they get a pass of their own."""
        targets = [
            _plain(posixpath.join(posixpath.dirname(link.name) if link.issym() else "", link.linkname))
            for link in links
        ]
        wanted = set(targets)
        found = {_plain(h.name): h for h in _tar_headers(file) if h.isfile() and _plain(h.name) in wanted}
        for link, target in zip(links, map(found.get, targets), strict=True):
            yield from self._member(link.name, (target or link).size, partial(_read_tar_member, file, target))


class Zip(Archive):
    def _members(self) -> Iterator[Image | Sidecar]:
        with places.open_file(self.address, self.status.size, in_order=True) as file:
            try:
                entries = zipfile.ZipFile(file).infolist()
            except zipfile.BadZipFile as error:
                if isinstance(error.__context__, OSError):  # zipfile reports a failed read as damage
                    raise error.__context__ from None
                raise
            for entry in sorted(entries, key=lambda entry: entry.header_offset):
                # Without the flag a name is whatever bytes its system used, which today is UTF-8.
                name = entry.filename
                name = name if entry.flag_bits & _ZIP_UTF8 else os.fsdecode(name.encode("cp437", "replace"))
                size = max(entry.file_size, entry.compress_size)
                yield from self._member(name.replace("\\", "/"), size, partial(_read_zip_member, file, entry))


def inflate(packed: bytes, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, limit + 1)
    except zlib.error:
        raise UnreadableImageError("its compressed data is damaged") from None


def _size_limit(name: str, suffix: str) -> int | None:
    """None for a member that is of no use."""
    if suffix in IMAGE_SUFFIXES:
        return MAX_FILE_BYTES
    if suffix in SIDECAR_SUFFIXES:
        return MAX_SIDECAR_BYTES
    return MAX_TABLE_BYTES if is_metadata(name) else None


def _plain(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")


class _StrictHeader(tarfile.TarInfo):
    """Left to itself, tarfile takes a damaged header for the end of the archive, and trusts any size."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(f"{error} at byte {tar.offset:,}") from None

    def _proc_member(self, tar: tarfile.TarFile) -> Self:
        """tarfile's hook for subclasses. It reads an extension whole, and goes back by a negative size."""
        if self.type in _TAR_EXTENSIONS and not 0 <= self.size <= _MAX_EXTENSION_BYTES:
            raise tarfile.ReadError(f"impossible size at byte {self.offset:,}")
        header = super()._proc_member(tar)  # type: ignore[misc]
        if header.size < 0 or tar.offset <= self.offset:
            raise tarfile.ReadError(f"impossible size at byte {self.offset:,}")
        return header


def _tar_headers(file: BinaryIO) -> Iterator[tarfile.TarInfo]:
    file.seek(0)
    # Reading on past zeros finds the members of tars that were joined with cat.
    with tarfile.open(fileobj=file, mode="r:", tarinfo=_StrictHeader, ignore_zeros=True) as tar:
        end = 0
        while header := tar.next():
            end = tar.offset
            tar.members.clear()  # type: ignore[attr-defined]
            yield header
        if tar.offset == end:
            raise tarfile.ReadError("it has no end marker")


def _read_tar_member(file: BinaryIO, header: tarfile.TarInfo | None, image: Image) -> Image:
    if header is None or header.issparse():
        raise UnreadableImageError("it is a sparse file, or a link to one that the archive lacks")
    file.seek(header.offset_data)
    data = file.read(header.size)
    if len(data) < header.size:
        raise UnreadableImageError("the archive ends inside it")
    return image._replace(offset=header.offset_data, length=header.size, data=data)


def _read_zip_member(file: BinaryIO, entry: zipfile.ZipInfo, image: Image) -> Image:
    deflated = entry.compress_type == zipfile.ZIP_DEFLATED
    if entry.flag_bits & _ZIP_ENCRYPTED or not (deflated or entry.compress_type == zipfile.ZIP_STORED):
        raise UnreadableImageError("it is encrypted, or compressed by a method other than deflate")
    file.seek(entry.header_offset)
    offset = file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), os.SEEK_CUR)
    packed = file.read(entry.compress_size)
    data = inflate(packed, entry.file_size) if deflated else packed
    if zlib.crc32(data) != entry.CRC:
        raise UnreadableImageError("it fails the archive's checksum")
    return image._replace(offset=offset, length=len(packed), packing=DEFLATE if deflated else None, data=data)
