"""Forward passes in lanes: threads that each take a whole batch.

On a CPU, lanes with a core each beat one batch spread over all cores: they never wait for each other, nor
for a core that is busy decoding. Each GPU has two lanes, so one copies while the other computes.
"""

import itertools
import logging
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Self

import torch

from embedstore.backbones.encoder import TunedEncoder, agree
from embedstore.backbones.networks import load_network
from embedstore.devices import fastest_dtype, resolve_devices
from embedstore.extraction.tasks import Done, Prepared, Task, prepare
from embedstore.images import device_decoding
from embedstore.parallel import map_ahead
from embedstore.spaces import Space
from embedstore.views import WHOLE_IMAGE

MAX_CPU_LANES = 8  # more would queue for the interpreter lock
LANES_PER_GPU = 2
CPU_BATCH = 32  # large enough to pay for reading the weights
GPU_BATCH = 256

_log = logging.getLogger(__name__)


class Lanes:
    """Each model is loaded by the lane that gets its first batch: only lanes ever touch a device."""

    def __init__(self, device: str | None, batch_size: int | None) -> None:
        devices = resolve_devices(device)
        kind = devices[0].type
        self.batch_size = batch_size or (CPU_BATCH if kind == "cpu" else GPU_BATCH)
        self._threads = torch.get_num_threads()
        cpu_lanes = max(n for n in range(1, MAX_CPU_LANES + 1) if self._threads % n == 0)
        self.count = {"cpu": cpu_lanes, "cuda": LANES_PER_GPU * len(devices)}.get(kind, 1)
        self._devices = itertools.cycle(devices)
        self._encoders: dict[tuple[Space, torch.device], TunedEncoder] = {}
        self._decoding = device_decoding.is_available(devices[0])
        self._decoding_was_tried: set[object] = set()
        self._lane = threading.local()
        self._pool = ThreadPoolExecutor(self.count, "lane", self._start_lane)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._encoders.clear()  # the pool refers back to us, so the weights would wait for the collector
        torch.set_num_threads(self._threads)  # a lane's setting is also the default for later threads

    def decodes(self, task: Task) -> bool:
        """Whether a lane would rather have this image's bytes than its pixels."""
        return (
            self._decoding
            and all(view == WHOLE_IMAGE for _, view in task.targets)
            and device_decoding.suits(task.data, [space.network.preprocessing for space, _ in task.targets])
        )

    def encode(self, batches: Iterable[list[Prepared]]) -> Iterator[Done]:
        return map_ahead(self._pool, self._run, batches, 2 * self.count)

    def submit(self, batch: list[Prepared]) -> Future[Done]:
        return self._pool.submit(self._run, batch)

    def _start_lane(self) -> None:
        torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
        torch.set_num_threads(max(1, self._threads // self.count))
        device = self._lane.device = next(self._devices)
        self._lane.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def _encoder(self, space: Space) -> TunedEncoder:
        device = self._lane.device
        load, recipe = partial(load_network, space), space.network.preprocessing
        unloaded = TunedEncoder(
            load, recipe, device, fastest_dtype(device), self.batch_size, space.network.int8
        )
        return self._encoders.setdefault((space, device), unloaded)

    def _run(self, batch: list[Prepared]) -> Done:
        with torch.cuda.stream(self._lane.stream) if self._lane.stream is not None else nullcontext():
            return self._from_bytes(batch) if batch[0].data else self._from_pixels(batch)

    def _from_pixels(self, batch: list[Prepared]) -> Done:
        done = Done(
            [image.hash for image in batch if image.pixels],
            failures={image.hash: image.failure for image in batch if image.failure},
        )
        by_target = zip(*(image.pixels for image in batch if image.pixels), strict=True)
        for target, pixels in zip(batch[0].targets, by_target, strict=False):
            done.vectors[target] = self._encoder(target.space)(pixels)
        return done

    def _from_bytes(self, batch: list[Prepared]) -> Done:
        """The first batch goes both ways. Unless the vectors agree, Pillow decodes all the rest."""
        targets = batch[0].targets
        done = self._decoded_on_device(batch) if self._decoding else None
        if done is not None and targets in self._decoding_was_tried:
            return done
        exact = self._from_pixels([prepare(Task(image.hash, image.data, targets)) for image in batch])
        if done is not None and not exact.failures:
            if all(agree(exact.vectors[t], done.vectors[t], t.space.network.int8) for t in targets):
                self._decoding_was_tried.add(targets)
            else:
                _log.warning("JPEGs decoded on the GPU give other vectors, so the CPU decodes them.")
                self._decoding = False
        return exact

    def _decoded_on_device(self, batch: list[Prepared]) -> Done | None:
        targets = batch[0].targets
        recipes = [space.network.preprocessing for space, _ in targets]
        try:
            pixels = device_decoding.decode([image.data for image in batch], recipes, self._lane.device)
        except RuntimeError:  # one bad file fails the batch, and so does a lack of memory
            return None
        vectors = {t: self._encoder(t.space)(stack) for t, stack in zip(targets, pixels, strict=True)}
        return Done([image.hash for image in batch], vectors)
