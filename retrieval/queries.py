"""From the ways of asking to vectors in the gallery's own space."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from embedstore import Dataset, InputError, Store
from embedstore.arrays import Rows
from embedstore.images.decoding import decode_image
from embedstore.io import places
from embedstore.io.files import printable, user_path
from embedstore.io.name_lists import read_column
from embedstore.sources.parts import MAX_FILE_BYTES
from embedstore.sources.rows import Failure
from embedstore.store.store import Data

TEXT_HEADINGS = {"queries", "text", "texts", "caption", "prompt"}


@dataclass(frozen=True)
class Queries:
    """Of one `kind`, "image" or "text". `picture` gives the pixels of one, by its position."""

    kind: str
    names: pa.Array | pa.ChunkedArray
    vectors: np.ndarray
    picture: Callable[[int], Image.Image] | None = None
    skipped: list[Failure] = field(default_factory=list)


def gather_queries(
    store: Store,
    gallery: Dataset,
    vectors: Rows,
    text: str | Sequence[str],
    image: str | Path | Sequence[str | Path],
    key: str | Sequence[str],
    texts: str | Path | None,
    queries: Data | None,
) -> list[Queries]:
    space, groups = gallery.space(), []
    words = [printable(word) for word in _listed(text)]
    if words := words + ([] if texts is None else _read_texts(user_path(texts))):
        if not all(word.strip() for word in words):
            raise InputError("A text to look for is empty; write some words.")
        groups.append(Queries("text", pa.array(words), store.embed_texts(words, space)))
    if files := _listed(image):
        names = pa.array([printable(str(file)) for file in files])
        groups.append(Queries("image", names, store.embed_images(files, space), partial(_open, files)))
    if keys := _listed(key):
        rows = [gallery.row_of(printable(name)) for name in keys]
        names = gallery.column("key").take(rows)
        groups.append(Queries("image", names, vectors[rows], lambda position: gallery.image(rows[position])))
    if queries is not None:
        asking = store.load(queries, space)
        groups.append(
            Queries("image", asking.column("key"), asking.vectors()[:], asking.image, asking.failures)
        )
    return groups


def _listed(given: str | Path | Sequence[str | Path]) -> list[str]:
    return [str(given)] if isinstance(given, str | Path) else list(map(str, given))


def _open(files: Sequence[str | Path], position: int) -> Image.Image:
    return decode_image(places.read(places.absolute(files[position]), MAX_FILE_BYTES))


def _read_texts(path: Path) -> list[str]:
    if not (texts := read_column(path, "query", TEXT_HEADINGS)):
        raise InputError(f"{path} holds no texts; give one on each line.")
    return texts
