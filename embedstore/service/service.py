"""What all routes share: the store, its models and its datasets."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

from embedstore.backbones.catalogue import preset_models
from embedstore.errors import InputError
from embedstore.extraction.lanes import Lanes
from embedstore.extraction.pipeline import MAX_DECODERS
from embedstore.extraction.texts import text_space_of
from embedstore.parallel import usable_cores
from embedstore.service.batching import Batcher, Tower
from embedstore.service.datasets import OpenDatasets, public_name
from embedstore.service.inputs import ImageReader
from embedstore.service.live_space import LiveSpace
from embedstore.service.metrics import Metrics
from embedstore.service.towers import ImageTower, TextTower
from embedstore.spaces import UPLOADS, Space
from embedstore.store.segments import SpaceFolder
from embedstore.store.store import Model, Store


class Service:
    """It offers `models`, and any other in which the operator has embedded a dataset."""

    def __init__(
        self, store: Store, models: Sequence[Model] | None = None, fetch_from: Sequence[str] = ()
    ) -> None:
        self.store, self.images, self.metrics = store, ImageReader(fetch_from), Metrics()
        chosen = store.spaces_of(models or preset_models())
        self._chosen = {public_name(space): space for space in chosen}
        if len(self._chosen) < len(chosen):
            raise InputError("Two models are in folders of the same name; rename one.")
        self._resources = ExitStack()
        self._lanes = self._resources.enter_context(Lanes(store.device, store.batch_size))
        self._decoders = self._resources.enter_context(
            ThreadPoolExecutor(min(usable_cores(), MAX_DECODERS), "decode")
        )
        store.layout.create()
        self.datasets = OpenDatasets(store.layout)
        self._uploads = LiveSpace(SpaceFolder(store.layout, UPLOADS))
        self._offered = dict(self._chosen)
        self._batchers: dict[tuple[str, bool], Batcher] = {}

    def models(self) -> dict[str, Space]:
        spaces = (space for dataset in self.store.datasets() for space in dataset.spaces if space.backbone)
        self._offered = self._chosen | {
            name: s for s in spaces if (name := public_name(s)) not in self._chosen
        }
        return self._offered

    async def model(self, name: str | None) -> Space:
        """Without a name, the first."""
        name = name or next(iter(self._chosen))
        offered = self._offered if name in self._offered else await asyncio.to_thread(self.models)
        if name not in offered:
            raise InputError(
                f"This server has no model '{name}'; it has {', '.join(offered)}, "
                "and the operator can add one with --model."
            )
        return offered[name]

    async def embed_images(self, images: Sequence[bytes], space: Space) -> np.ndarray:
        return await (await self.batcher(space, is_text=False)).vectors(images)

    async def embed_texts(self, texts: Sequence[str], space: Space) -> np.ndarray:
        if not all(text.strip() for text in texts):
            raise InputError("A text is empty; write some words.")
        return await (await self.batcher(space, is_text=True)).vectors([text.encode() for text in texts])

    async def batcher(self, space: Space, *, is_text: bool) -> Batcher:
        if (known := self._batchers.get((space.id, is_text))) is not None:
            return known
        name = public_name(space)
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
