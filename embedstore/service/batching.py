"""The misses of all requests, each computed once, in batches that grow with the load."""

import asyncio
import hashlib
import logging
import math
from collections import deque
from collections.abc import Coroutine, Sequence
from typing import Any, Protocol

import numpy as np

from embedstore.arrays import finite_rows
from embedstore.errors import EmbedstoreError, InputError
from embedstore.service import limits
from embedstore.service.inputs import off_the_loop_if_large
from embedstore.service.limits import BusyError, UnavailableError
from embedstore.service.live_space import LiveSpace
from embedstore.service.metrics import Metrics
from embedstore.store.keys import Keys, items_from_digests

_log = logging.getLogger(__name__)


class Tower(Protocol):
    """A model that can work on `slots` batches at once."""

    slots: int
    batch_size: int

    async def check(self, inputs: Sequence[bytes]) -> None:
        """Raises if a request's inputs are past a limit."""

    async def prepare(self, data: bytes) -> Any:
        """What `encode` takes of one input, or InputError."""

    async def encode(self, prepared: list[Any]) -> np.ndarray: ...


class Batcher:
    """It belongs to the event loop. An answer is sent only once its vector is in the store.

    `uploads` notes the inputs that were computed here, whose bytes nobody keeps.
    """

    def __init__(
        self, live: LiveSpace, tower: Tower, uploads: LiveSpace | None, name: str, metrics: Metrics
    ) -> None:
        self.live, self._tower, self._uploads = live, tower, uploads
        self._under_way: dict[bytes, asyncio.Future[Exception | None]] = {}
        self._ready: deque[tuple[bytes, Any]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._free_slots = tower.slots
        self.hits, self.misses = metrics.hits.labels(name), metrics.misses.labels(name)
        self._computed, self._batches = metrics.computed.labels(name), metrics.batches.labels(name)
        metrics.queue.labels(name).set_function(lambda: len(self._under_way))

    async def vectors(self, inputs: Sequence[bytes]) -> np.ndarray:
        digests = await off_the_loop_if_large(
            lambda: [hashlib.sha256(data).digest() for data in inputs], inputs
        )
        keys, missed = Keys.of(items_from_digests(digests)), 0
        if (vectors := await self.live.read(keys)) is None:
            held = (await asyncio.to_thread(self.live.refresh)).holds(keys)
            await self._tower.check([data for data, has in zip(inputs, held, strict=True) if not has])
            # Nothing else runs between this look and the admission, so no input is computed twice.
            lacking = np.flatnonzero(~self.live.snapshot.holds(keys)).tolist()
            self._admit({digests[n]: inputs[n] for n in lacking if digests[n] not in self._under_way})
            outcomes = await asyncio.shield(asyncio.gather(*(self._under_way[digests[n]] for n in lacking)))
            for number, error in zip(lacking, outcomes, strict=True):
                if isinstance(error, InputError):
                    raise InputError(f"Cannot use input {number}: {error}.")
                if error is not None:
                    raise UnavailableError("The model or the store failed; the server's log has the cause.")
            vectors, missed = (
                await asyncio.to_thread(lambda: self.live.snapshot.vectors(keys)[:]),
                len(lacking),
            )
        self.hits.inc(len(keys) - missed)
        self.misses.inc(missed)
        return vectors

    async def close(self) -> None:
        """Finishes and keeps what has been begun."""
        while self._tasks:
            await asyncio.wait(self._tasks)
        self.live.close()

    def _admit(self, new: dict[bytes, bytes]) -> None:
        if new and len(self._under_way) + len(new) > limits.QUEUE:
            raise BusyError(f"The model's queue is at its limit of {limits.QUEUE:,} inputs; try again.")
        self._under_way |= {digest: asyncio.get_running_loop().create_future() for digest in new}
        self._start(self._prepare(new))

    async def _prepare(self, new: dict[bytes, bytes]) -> None:
        results = await asyncio.gather(*map(self._tower.prepare, new.values()), return_exceptions=True)
        for digest, result in zip(new, results, strict=True):
            if isinstance(result, Exception):
                self._settle(digest, result)
            else:
                self._ready.append((digest, result))
        self._dispatch()

    def _dispatch(self) -> None:
        while self._ready and self._free_slots:
            size = min(self._tower.batch_size, math.ceil(len(self._ready) / self._free_slots))
            self._free_slots -= 1
            self._start(self._compute(dict(self._ready.popleft() for _ in range(size))))

    async def _compute(self, batch: dict[bytes, Any]) -> None:
        errors: list[Exception | None]
        try:
            try:
                vectors = await self._tower.encode(list(batch.values()))
            finally:
                self._free_slots += 1
                self._dispatch()
            finite = finite_rows(vectors)
            await asyncio.to_thread(self._keep, Keys.of(items_from_digests(batch))[finite], vectors[finite])
            errors = [None if is_finite else InputError("its vector is not finite") for is_finite in finite]
            self._computed.inc(len(batch))
            self._batches.inc()
        except Exception as error:  # no fault of the inputs
            _log.error("%s", error, exc_info=not isinstance(error, EmbedstoreError))
            errors = [UnavailableError()] * len(batch)
        for digest, outcome in zip(batch, errors, strict=True):
            self._settle(digest, outcome)

    def _keep(self, keys: Keys, vectors: np.ndarray) -> None:
        if self._uploads is not None:
            self._uploads.add(keys, np.ones((len(keys), 1), np.float16))
        self.live.add(keys, vectors)

    def _settle(self, digest: bytes, error: Exception | None) -> None:
        self._under_way.pop(digest).set_result(error)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
