"""What all routes share: the store, its models and its datasets."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

from embedstore.errors import InputError
from embedstore.extraction.lanes import Lanes
from embedstore.extraction.pipeline import MAX_DECODERS
from embedstore.extraction.texts import text_space_of
from embedstore.parallel import usable_cores
from embedstore.service.batching import Batcher, Tower
from embedstore.service.datasets import OpenDatasets
from embedstore.service.inputs import ImageReader
from embedstore.service.live_space import LiveSpace
from embedstore.service.metrics import Metrics
from embedstore.service.models import Models
from embedstore.service.towers import ImageTower, TextTower
from embedstore.spaces import UPLOADS, Space
from embedstore.store.segments import SpaceFolder
from embedstore.store.store import Model, Store


class Service:
    def __init__(
        self, store: Store, models: Sequence[Model] | None = None, fetch_from: Sequence[str] = ()
    ) -> None:
        self.store, self.images, self.metrics = store, ImageReader(fetch_from), Metrics()
        self.models = Models(store, models)
        self._resources = ExitStack()
        self._lanes = self._resources.enter_context(Lanes(store.device, store.batch_size))
        self._decoders = self._resources.enter_context(
            ThreadPoolExecutor(min(usable_cores(), MAX_DECODERS), "decode")
        )
        store.layout.create()
        self.datasets = OpenDatasets(store.layout)
        self._uploads = LiveSpace(SpaceFolder(store.layout, UPLOADS))
        self._batchers: dict[tuple[str, bool], Batcher] = {}

    async def embed_images(self, images: Sequence[bytes], space: Space) -> np.ndarray:
        return await (await self.batcher(space, is_text=False)).vectors(images)

    async def embed_texts(self, texts: Sequence[str], space: Space) -> np.ndarray:
        if not all(text.strip() for text in texts):
            raise InputError("A text is empty; write some words.")
        return await (await self.batcher(space, is_text=True)).vectors([text.encode() for text in texts])

    async def batcher(self, space: Space, *, is_text: bool) -> Batcher:
        if (known := self._batchers.get((space.id, is_text))) is not None:
            return known
        name = self.models.name_of(space)
        if space.backbone is None:
            raise InputError(f"'{name}' was imported, so it can embed nothing new; send a vector or a key.")
        if is_text and not space.has_text_tower:
            raise InputError(f"'{name}' has no text tower; use a CLIP model, or send images.")
        folder = SpaceFolder(self.store.layout, text_space_of(space) if is_text else space)
        live, space = await asyncio.to_thread(lambda: (LiveSpace(folder), self.store.spaces_of([space])[0]))
        if (space.id, is_text) not in self._batchers:  # another request may have got here first
            tower: Tower = (
                TextTower(space, self.store.device)
                if is_text
                else ImageTower(space, self._lanes, self._decoders)
            )
            uploads, label = (None, f"{name} (text)") if is_text else (self._uploads, name)
            self._batchers[space.id, is_text] = Batcher(live, tower, uploads, label, self.metrics)
        return self._batchers[space.id, is_text]

    async def close(self) -> None:
        with self._resources:
            for batcher in self._batchers.values():
                await batcher.close()
            self._uploads.close()
