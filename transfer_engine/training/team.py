"""The processes that train together under torchrun. Without it, the team is one process."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from embedstore import Store
from embedstore.devices import resolve_device
from embedstore.errors import EmbedstoreError
from embedstore.progress import ignore_progress

LONGEST_WAIT = timedelta(days=7)  # the others wait while the leader embeds a gallery

Value = TypeVar("Value")


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def from_leader(self, work: Callable[[], Value]) -> Value:
        """Only the leader does the work, and all get its result, or the error that it ended in."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = work() if self.is_leader else None
        except EmbedstoreError as error:
            outcome[1] = error
        dist.broadcast_object_list(outcome, device=torch.device("cpu"))
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def leader_first(self, work: Callable[[], Value]) -> Value:
        """The others then find in the store what the leader has put there."""
        results: list[Value] = []
        self.from_leader(lambda: results.append(work()))
        return results[0] if results else work()

    def mean(self, value: float) -> float:
        total = torch.tensor(value, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(total)
        return total.item() / self.size

    def gathered(self, rows: torch.Tensor) -> torch.Tensor:
        """The rows of all, of which each has as many."""
        parts = [rows] if self.size == 1 else [torch.empty_like(rows) for _ in range(self.size)]
        if self.size > 1:
            dist.all_gather(parts, rows.contiguous())
        return torch.cat(parts)

    def own_store(self, store: Store) -> Store:
        """Each process embeds on its own device, and only the leader shows progress."""
        if self.size > 1:
            store = copy.copy(store)
            store.device = str(self.device)
            store.on_progress = store.on_progress if self.is_leader else ignore_progress
        return store

    def wait(self) -> None:
        self.mean(0)  # unlike a barrier, this never keeps a GPU busy


@contextmanager
def joined(device_name: str | None) -> Iterator[Team]:
    device = resolve_device(device_name)
    if not dist.is_torchelastic_launched():
        yield Team(device)
        return
    if device.type == "cuda":
        device = resolve_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    if is_ours := not dist.is_initialized():
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=LONGEST_WAIT
        )
    try:
        yield Team(device, dist.get_rank(), dist.get_world_size())
    finally:
        if is_ours:
            dist.destroy_process_group()
