"""Reading a source from end to end, with no store and no backbone."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from embedstore.progress import OnProgress, Progress
from embedstore.sources.parts import GUESSED_IMAGE_BYTES, Scan
from embedstore.sources.plan import plan_source
from embedstore.sources.rows import Failure

Result = TypeVar("Result")


def map_source(
    address: str, work: Callable[[Iterable[bytes]], Iterable[Result]], stage: str, on_progress: OnProgress
) -> Iterator[tuple[str, Result] | Failure]:
    """Each image's key with its result. `work` turns a stream of files' bytes into one result for each."""
    plan = plan_source(address)
    yield from plan.failures
    done, expected = (
        0,
        sum(images + size // GUESSED_IMAGE_BYTES for images, size in (p.size() for p in plan.parts)),
    )
    for part in plan.parts:
        scan, results = Scan(part, part.stamps(), None), deque[Result]()
        for result in work(image.data for image in scan if image.data is not None):
            results.append(result)
            done += 1
            on_progress(Progress(stage, done, max(expected, done + 1)))
        for key, failure in zip(*scan.table().select(["key", "failure"]).to_pydict().values(), strict=True):
            yield Failure(key, failure) if failure else (key, results.popleft())
    on_progress(Progress(stage, done, done))
