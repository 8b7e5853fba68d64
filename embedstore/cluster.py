"""Running calls on a Ray cluster. Ray schedules them, and retries one whose worker has died."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any, TypeVar

from embedstore.errors import EmbedstoreError, InputError
from embedstore.store.layout import Layout

RETRIES = 5
MAX_CPUS_WITHOUT_GPU = 4

In = TypeVar("In")
Out = TypeVar("Out")


@dataclass(frozen=True)
class Cluster:
    """It runs `slots` calls at once, each with these `resources`."""

    slots: int
    resources: dict[str, int]

    def map(
        self, function: Callable[[In], Out], inputs: Sequence[In], on_wait: Callable[[], None]
    ) -> Iterator[tuple[int, Out | Exception]]:
        """Each input's position, with what the call returned or raised, as soon as it ends."""
        import ray

        remote: Any = ray.remote(max_retries=RETRIES, **self.resources)(_call)  # type: ignore[call-overload]
        waiting = {remote.remote(function, value): position for position, value in enumerate(inputs)}
        try:
            while waiting:
                for call in ray.wait(list(waiting), timeout=2)[0]:
                    yield waiting.pop(call), _result(call)
                on_wait()
        finally:
            for call in waiting:
                ray.cancel(call)


@contextmanager
def connect(address: str, device: str | None) -> Iterator[Cluster]:
    """A caller who is connected already stays so. Where the cluster has GPUs, each call gets one."""
    try:
        import ray
    except ImportError:
        raise InputError(
            "--ray needs Ray; install this project with its extra: pip install '.[ray]'"
        ) from None
    ours = not ray.is_initialized()
    try:
        if ours:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError:
        raise InputError(f"The Ray cluster at {address} wants its token; set RAY_AUTH_TOKEN.") from None
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"No Ray cluster answers at {address}; check --ray against `ray status`.") from error
    try:
        with redirect_stdout(sys.stderr if ours else sys.stdout):  # Ray prints there when a worker dies
            yield _measure([node["Resources"] for node in ray.nodes() if node["Alive"]], device)
    finally:
        if ours:
            ray.shutdown()


@dataclass(frozen=True)
class SharedStore:
    """A store's address, and the id by which a worker can tell it from another at the same path."""

    address: str
    id: str | None

    @classmethod
    def of(cls, layout: Layout) -> "SharedStore":
        layout.create()
        return cls(layout.address, layout.id)

    def open(self) -> Layout:
        layout = Layout(self.address)
        if layout.id != self.id:
            raise unseen(self.address)
        return layout


def unseen(address: str) -> InputError:
    return InputError(f"A Ray worker cannot see {address}; put it in a bucket or on a disk that all share.")


def _measure(nodes: list[dict[str, float]], device: str | None) -> Cluster:
    sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
    with_gpus = [(cpus, gpus) for cpus, gpus in sizes if gpus and device != "cpu"]
    if with_gpus:
        cpus_each = min(cpus // gpus for cpus, gpus in with_gpus)
        return Cluster(sum(gpus for _, gpus in with_gpus), {"num_gpus": 1, "num_cpus": cpus_each})
    smallest = min((cpus for cpus, _ in sizes if cpus), default=1)
    cpus_each = max(1, min(MAX_CPUS_WITHOUT_GPU, smallest // 2))
    return Cluster(max(1, sum(cpus // cpus_each for cpus, _ in sizes)), {"num_cpus": cpus_each})


def _call(function: Callable[[In], Out], value: In) -> Out:
    """Ray takes only plain functions."""
    return function(value)


def _result(call: Any) -> Any:
    import ray

    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        return error.cause
    except ray.exceptions.RayError as error:
        return EmbedstoreError(
            f"Ray gave up on a worker ({type(error).__name__}); run this again: finished work is kept."
        )
