"""Forward passes in lanes: threads that each take a whole batch.

On a CPU, lanes with a core each beat one batch spread over all cores: they never wait for each other, nor
for a core that is busy decoding. On a GPU each lane has a stream, so one copies while the other computes.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Self, TypeVar

import numpy as np
import torch

from embedstore.backbones.encoder import TunedEncoder
from embedstore.backbones.networks import load_network
from embedstore.devices import fastest_dtype, resolve_device
from embedstore.parallel import map_ahead
from embedstore.spaces import Space

Tag = TypeVar("Tag")

MAX_CPU_LANES = 8  # more would queue for the interpreter lock
CPU_BATCH = 16  # small enough to stay in cache, large enough to pay for reading the weights
GPU_BATCH = 256


class Lanes:
    """Each model is loaded by the lane that gets its first batch: only lanes ever touch the device."""

    def __init__(self, device: str | None, batch_size: int | None) -> None:
        self._device = resolve_device(device)
        on_cpu = self._device.type == "cpu"
        self.batch_size = batch_size or (CPU_BATCH if on_cpu else GPU_BATCH)
        self._threads = torch.get_num_threads()
        lanes = max(n for n in range(1, MAX_CPU_LANES + 1) if self._threads % n == 0)
        self._count = lanes if on_cpu else 2 if self._device.type == "cuda" else 1
        self._encoders: dict[Space, TunedEncoder] = {}
        self._lane = threading.local()
        self._pool = ThreadPoolExecutor(self._count, "lane", self._start_lane)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        torch.set_num_threads(self._threads)  # a lane's setting is also the default for later threads

    def encode(
        self, batches: Iterable[tuple[Space, Sequence[np.ndarray], Tag]]
    ) -> Iterator[tuple[Tag, np.ndarray]]:
        """Each batch's tag and vectors, in order."""
        work = ((self._encoder(space), images, tag) for space, images, tag in batches)
        return map_ahead(self._pool, self._run, work, 2 * self._count)

    def _encoder(self, space: Space) -> TunedEncoder:
        if space not in self._encoders:
            load, recipe, dtype = (
                partial(load_network, space),
                space.network.preprocessing,
                fastest_dtype(self._device),
            )
            self._encoders[space] = TunedEncoder(load, recipe, self._device, dtype, self.batch_size)
        return self._encoders[space]

    def _start_lane(self) -> None:
        torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
        torch.set_num_threads(max(1, self._threads // self._count))
        self._lane.stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None

    def _run(self, work: tuple[TunedEncoder, Sequence[np.ndarray], Tag]) -> tuple[Tag, np.ndarray]:
        encoder, images, tag = work
        with torch.cuda.stream(self._lane.stream) if self._lane.stream is not None else nullcontext():
            return tag, encoder(images)
