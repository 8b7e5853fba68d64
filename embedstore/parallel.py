"""Running a function over a stream in threads, in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from itertools import islice
from typing import TypeVar

In = TypeVar("In")
Out = TypeVar("Out")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def batched(items: Iterable[In], size: int) -> Iterator[list[In]]:
    """`itertools.batched`, which Python 3.11 lacks."""
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def map_ahead(
    pool: Executor, function: Callable[[In], Out], inputs: Iterable[In], ahead: int
) -> Iterator[Out]:
    """Like `pool.map`, but never more than `ahead` inputs beyond the reader."""
    pending: deque[Future[Out]] = deque()
    try:
        for value in inputs:
            pending.append(pool.submit(function, value))
            while pending and (len(pending) > ahead or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
