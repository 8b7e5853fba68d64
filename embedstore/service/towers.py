"""The models behind the batches. Each is loaded by its first miss, and then stays."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Executor

import numpy as np

from embedstore.backbones import text
from embedstore.errors import InputError
from embedstore.extraction.lanes import Lanes
from embedstore.extraction.tasks import Prepared, Target, Task, prepare
from embedstore.service.inputs import check_pixels
from embedstore.spaces import Space
from embedstore.views import WHOLE_IMAGE


class ImageTower:
    def __init__(self, space: Space, lanes: Lanes, decoders: Executor) -> None:
        self._target, self._lanes, self._decoders = Target(space, WHOLE_IMAGE), lanes, decoders
        self.slots, self.batch_size = lanes.count, lanes.batch_size

    async def check(self, inputs: Sequence[bytes]) -> None:
        await asyncio.to_thread(check_pixels, inputs)

    async def prepare(self, data: bytes) -> Prepared:
        prepared = await asyncio.wrap_future(self._decoders.submit(prepare, Task(b"", data, (self._target,))))
        if prepared.failure:
            raise InputError(prepared.failure)
        return prepared

    async def encode(self, prepared: list[Prepared]) -> np.ndarray:
        return (await asyncio.wrap_future(self._lanes.submit(prepared))).vectors[self._target]


class TextTower:
    slots, batch_size = 1, text.BATCH_SIZE

    def __init__(self, space: Space, device: str | None) -> None:
        self._space, self._device = space, device
        self._encoder: text.TextEncoder | None = None

    async def check(self, inputs: Sequence[bytes]) -> None:
        """The request's schema limits a text's length."""

    async def prepare(self, data: bytes) -> str:
        return data.decode()

    async def encode(self, prepared: list[str]) -> np.ndarray:
        return await asyncio.to_thread(self._encode, prepared)

    def _encode(self, texts: list[str]) -> np.ndarray:
        self._encoder = self._encoder or text.TextEncoder(self._space, self._device)
        vectors = np.empty((len(texts), *self._space.shape), np.float16)
        for rows, block in self._encoder(texts):
            vectors[rows] = block
        return vectors
