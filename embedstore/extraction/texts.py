"""Embedding texts through the same cache as images."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from embedstore.errors import InputError
from embedstore.progress import OnProgress, Progress
from embedstore.spaces import FAST_SUFFIX, Space
from embedstore.store.keys import Keys, items_from_digests
from embedstore.store.layout import Layout
from embedstore.store.segments import SpaceFolder
from embedstore.store.vectors import Snapshot
from embedstore.store.writer import Writer


def embed_texts(
    layout: Layout, texts: Sequence[str], image_space: Space, device: str | None, on_progress: OnProgress
) -> np.ndarray:
    """Vectors that compare with those of `image_space`. They are kept in a space of their own."""
    folder = SpaceFolder(layout, text_space_of(image_space))
    distinct = list(dict.fromkeys(texts))
    missing = [
        text for text, held in zip(distinct, Snapshot(folder).holds(_keys(distinct)), strict=True) if not held
    ]
    if missing:
        from embedstore.backbones.text import TextEncoder

        keys, done = _keys(missing), 0
        with Writer(folder) as writer:
            for rows, vectors in TextEncoder(image_space, device)(missing):
                if not np.isfinite(vectors).all():
                    raise InputError(
                        f"'{image_space.name}' gives non-finite text vectors; check its weights."
                    )
                writer.add(keys[rows], vectors)
                done += len(rows)
                on_progress(Progress("Embedding words", done, len(missing)))
    return np.asarray(Snapshot(folder).vectors(_keys(texts)))


def text_space_of(space: Space) -> Space:
    if not space.has_text_tower:
        raise InputError(f"'{space.name}' has no text tower; use a CLIP model.")
    name = f"{space.name.removesuffix(FAST_SUFFIX)} (text)"
    return replace(space, name=name, backbone=replace(space.network, tower="text", int8=False))


def _keys(texts: Sequence[str]) -> Keys:
    return Keys.of(items_from_digests(hashlib.sha256(text.encode()).digest() for text in texts))
