"""From the address of a source to its parts. This lists and reads tables, and reads no image."""

import itertools
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import InputError
from embedstore.io import places
from embedstore.io.files import content_id, printable
from embedstore.io.remote import is_url, is_web
from embedstore.parallel import map_ahead
from embedstore.sources.archives import Tar, Zip
from embedstore.sources.containers import Container
from embedstore.sources.lists import TABLE_SUFFIXES, read_list
from embedstore.sources.loose import READERS, LooseFiles, as_paths, runs
from embedstore.sources.metadata import (
    UNJOINABLE,
    comparable,
    is_metadata,
    no_such_images,
    read_metadata,
    rows_for,
)
from embedstore.sources.parquet import ImageParquet, image_column, open_parquet
from embedstore.sources.parts import IMAGE_SUFFIXES, Part, suffix_of
from embedstore.sources.patterns import expand, split_pattern
from embedstore.sources.rows import Failure, cannot_read, made_unique, stack
from embedstore.sources.sidecars import SIDECAR_SUFFIXES, sample_of

KINDS = "a folder, a .tar, .zip or .parquet file, or a list of paths"

_CONTAINERS: dict[str, type[Container]] = {"tar": Tar, "zip": Zip, "parquet": ImageParquet}
_IMG2DATASET_SHARD = re.compile(r"(^|/)\d+\.parquet$")
_COMPRESSED_TAR = re.compile(r"\.(tgz|tar\.(gz|bz2|xz|zst))$", re.IGNORECASE)

Listing = Iterable[tuple[str, places.Status | OSError | None]]


@dataclass
class Plan:
    """The parts' paths are relative to `root`. `failures` are what could not be listed.

    `unmatched` are the paths in metadata files that name an image in a zip, or none: only the scans can tell.
    """

    address: str
    root: str
    parts: list[Part] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    unmatched: pa.ChunkedArray | None = None


def plan_source(address: str) -> Plan:
    try:
        if pattern := split_pattern(address):
            return _plan_files(address, pattern[0], _look_up(pattern[0], expand(pattern[1])))
        if _is_folder(address):
            return _plan_files(address, address, places.walk(address))
        return _plan_file(address, places.status(address))
    except FileNotFoundError as error:
        raise InputError(f"{error.filename} does not exist; give {KINDS}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or address}: {error.strerror or error}.") from error


def is_source(address: str) -> bool:
    """Whether there may be something to read. It does not ask any server."""
    return not places.is_gone(address) or split_pattern(address) is not None


def _is_folder(address: str) -> bool:
    if not is_url(address):
        return Path(address).is_dir()
    if is_web(address) or suffix_of(address) in ("tar", "zip"):  # one may read, and not be allowed to list
        return False
    return next(places.walk(address), None) is not None


def _look_up(root: str, paths: list[str]) -> Listing:
    """The files that a pattern names, and those in the folders that it names. All must exist."""

    def listing(path: str) -> Listing:
        address = places.join(root, path)
        _refuse_compressed(address)
        if suffix_of(path) in ("csv", "tsv", "jsonl") and not is_metadata(path):
            raise InputError(f"A pattern cannot name lists such as {path}; join them, or embed each.")
        if suffix_of(path) in _CONTAINERS or not _is_folder(address):
            return [(path, places.status(address))]
        return ((f"{path}/{inner}", found) for inner, found in places.walk(address))

    with ThreadPoolExecutor(READERS, "stat") as pool:
        for found in map_ahead(pool, listing, paths, 4 * READERS):
            yield from found


def _refuse_compressed(address: str) -> None:
    if _COMPRESSED_TAR.search(address):
        raise InputError(f"{address} is compressed, so it cannot be read in place; decompress it to a .tar.")


def _plan_file(address: str, status: places.Status) -> Plan:
    _refuse_compressed(address)
    suffix = suffix_of(address)
    if suffix in _CONTAINERS and (suffix != "parquet" or _holds_images(address, status.size)):
        return Plan(address, address, [_CONTAINERS[suffix](address, "", status)])
    if suffix not in TABLE_SUFFIXES:
        raise InputError(f"{address} is no source of images; give {KINDS}.")

    listed = read_list(address, status.size)
    if listed is None:
        raise InputError(f"No column of {address} holds images or their paths; call that column 'path'.")
    plan, names, start = Plan(address, places.split(address)[0]), made_unique(listed.paths), 0
    for run_id, run in runs((name for block in names.chunks for name in block.to_pylist()), str):
        rows, start = slice(start, start + len(run)), start + len(run)
        paths = listed.paths[rows].cast(pa.binary()).combine_chunks()
        given = listed.columns[rows]
        plan.parts.append(
            LooseFiles(run_id, plan.root, paths, len(run), None, names[rows], given, status.stamp)
        )
    return plan


def _holds_images(address: str, size: int) -> bool:
    try:
        with open_parquet(address, size) as file:
            return image_column(file.schema_arrow, address) is not None
    except (pa.ArrowException, UnicodeError):
        return False  # reading it as a list will say what is wrong


def _plan_files(address: str, root: str, listing: Listing) -> Plan:
    plan = Plan(address, root)
    containers: dict[str, places.Status] = {}
    metadata: dict[str, places.Status] = {}

    def loose_files() -> Iterator[tuple[str, str | None]]:
        for path, found in listing:
            suffix = suffix_of(path)
            describes = suffix in TABLE_SUFFIXES and is_metadata(path)
            try:
                if isinstance(found, OSError):
                    raise found
                if describes or suffix in _CONTAINERS:
                    status = found or places.status(places.join(root, path))
                    (metadata if describes else containers)[path] = status
                elif suffix in IMAGE_SUFFIXES or suffix in SIDECAR_SUFFIXES:
                    yield path, found and found.stamp
                elif _COMPRESSED_TAR.search(path):
                    plan.failures.append(Failure(printable(path), "a compressed tar cannot be read in place"))
            except OSError as error:
                plan.failures.append(Failure(printable(path), cannot_read(error)))

    loose = []
    for run_id, run in runs(_with_sidecars(loose_files()), lambda files: files[0][0]):
        files = [sample[0] for sample in run] + list(dict.fromkeys(f for sample in run for f in sample[1:]))
        paths, stamps = zip(*files, strict=True)
        listed = None if None in stamps else pa.array(stamps)
        loose.append(LooseFiles(run_id, root, as_paths(paths), len(run), listed))
    plan.parts += loose

    # A Parquet file beside a tar describes it, and as a part would upset the sharing of work.
    def follows_a_tar(path: str) -> bool:
        return suffix_of(path) == "parquet" and f"{path.rpartition('.')[0]}.tar" in containers

    for path in sorted(containers, key=follows_a_tar):
        if not (follows_a_tar(path) and _IMG2DATASET_SHARD.search(path)):
            plan.parts.append(_CONTAINERS[suffix_of(path)](root, path, containers[path]))
    _join_metadata(plan, metadata)
    return plan


def _with_sidecars(files: Iterable[tuple[str, str | None]]) -> Iterator[list[tuple[str, str | None]]]:
    """Each image, followed by its sidecars. In sorted order, names that agree up to a dot are adjacent."""
    for _, group in itertools.groupby(files, lambda file: sample_of(file[0])):
        images, sidecars = [], dict[str, list[tuple[str, str | None]]]()
        for file in group:
            if suffix_of(file[0]) in IMAGE_SUFFIXES:
                images.append(file)
            else:
                sidecars.setdefault(file[0].rpartition(".")[0], []).append(file)
        for image in images:
            stems = dict.fromkeys([image[0].rpartition(".")[0], sample_of(image[0])]) if sidecars else ()
            yield [image, *(sidecar for stem in stems for sidecar in sidecars.get(stem, ()))]


def _join_metadata(plan: Plan, files: dict[str, places.Status]) -> None:
    """Gives the rows of an imagefolder's metadata files to the loose images, and the zips, that they name."""
    tables = []
    for path, status in files.items():
        table = read_metadata(places.join(plan.root, path), status.size, printable(posixpath.dirname(path)))
        if table is None:
            plan.failures.append(Failure(printable(path), UNJOINABLE))
        else:
            tables.append(table)
    if not tables:
        return
    metadata, stamps = stack(tables), {path: status.stamp for path, status in files.items()}
    stamp = content_id(stamps) if all(stamps.values()) else ""

    loose = [part for part in plan.parts if isinstance(part, LooseFiles)]
    names = pa.chunked_array([_image_names(part) for part in loose], pa.string())
    given, start = rows_for(names, metadata), 0
    for part in loose:
        part.given, part.given_stamp, start = given.slice(start, part.n_images), stamp, start + part.n_images

    left = metadata.filter(pc.invert(pc.is_in(metadata["path"], comparable(names).combine_chunks())))
    zips = [part for part in plan.parts if isinstance(part, Zip)]
    for archive in zips:
        folder = comparable(pa.array([archive.folder]))[0].as_py()
        near = left.filter(pc.starts_with(left["path"], folder))
        members = pc.utf8_slice_codeunits(near["path"], len(folder))
        archive.beside = near.drop_columns("path").append_column("path", members) if len(near) else None
        archive.beside_stamp = stamp
    if zips:
        plan.unmatched = left["path"]
    else:
        plan.failures += no_such_images(left["path"])


def _image_names(part: LooseFiles) -> pa.Array:
    return pa.array(
        [printable(os.fsdecode(path)) for path in part.paths[: part.n_images].to_pylist()], pa.string()
    )
