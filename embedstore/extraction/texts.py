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
    if image_space.backbone is None or image_space.backbone.library != "open_clip":
        raise InputError(f"'{image_space.name}' has no text tower; use a CLIP model.")
    backbone = replace(image_space.backbone, tower="text", int8=False)
    name = f"{image_space.name.removesuffix(FAST_SUFFIX)} (text)"
    folder = SpaceFolder(layout, replace(image_space, name=name, backbone=backbone))

    distinct = list(dict.fromkeys(texts))
    missing = [
        text for text, held in zip(distinct, Snapshot(folder).holds(_keys(distinct)), strict=True) if not held
    ]
    if missing:
        from embedstore.backbones.text import encode_texts

        keys, done = _keys(missing), 0
        with Writer(folder) as writer:
            for rows, vectors in encode_texts(image_space, missing, device):
                if not np.isfinite(vectors).all():
                    raise InputError(
                        f"'{image_space.name}' gives non-finite text vectors; check its weights."
                    )
                writer.add(keys[rows], vectors)
                done += len(rows)
                on_progress(Progress("Embedding words", done, len(missing)))
    return np.asarray(Snapshot(folder).vectors(_keys(texts)))


def _keys(texts: Sequence[str]) -> Keys:
    return Keys.of(items_from_digests(hashlib.sha256(text.encode()).digest() for text in texts))
