"""Progress through a source whose archives have not all been counted yet."""

from collections.abc import Sequence

from embedstore.extraction.shares import Share
from embedstore.progress import OnProgress, Progress
from embedstore.sources.parts import GUESSED_IMAGE_BYTES

STAGE = "Embedding"


class Tally:
    """The total is an estimate until the last archive has been read."""

    def __init__(self, shares: Sequence[Share], on_progress: OnProgress) -> None:
        self._on_progress = on_progress
        self._parts_left = len(shares)
        sizes = [_size(share) for share in shares]
        self._images_ahead, self._bytes_ahead = sum(size[0] for size in sizes), sum(size[1] for size in sizes)
        self._counted = self._counted_before = 0  # in the parts that were scanned: all, and all but the last
        self._archived_images, self._archived_bytes = 0, 0.0
        self._streamed, self._streamed_bytes = 0, 0.0  # of the part that is being read
        self._seen = self._started = self._finished = self._unreadable = self._failed = 0

    def read(self, share: Share, images: int, size: int, started: int) -> None:
        """Some images of a part that is being scanned."""
        self._streamed += images
        self._streamed_bytes += size / share.count if _size(share)[1] else 0
        self._advance(self._counted + self._streamed, started)

    def scanned(self, share: Share, images: int, unreadable: int) -> None:
        expected, size = _size(share)
        self._images_ahead -= expected
        self._bytes_ahead -= size
        self._archived_images += images if size else 0
        self._archived_bytes += size
        self._counted_before, self._counted = self._counted, self._counted + images
        self._streamed, self._streamed_bytes = 0, 0.0
        self._parts_left -= 1
        self._unreadable += unreadable

    def looked_up(self, images: int, started: int) -> None:
        """The first `images` of the part that was scanned last."""
        self._advance(self._counted_before + images, started)

    def finish(self, images: int, failed: int) -> None:
        self._finished += images
        self._failed += failed
        self._advance(self._seen, 0)

    def _advance(self, seen: int, started: int) -> None:
        self._seen, self._started = max(self._seen, seen), self._started + started
        total = self._counted
        if self._parts_left:
            images = self._archived_images + (self._streamed if self._streamed_bytes else 0)
            image_bytes = (
                (self._archived_bytes + self._streamed_bytes) / images if images else GUESSED_IMAGE_BYTES
            )
            total = max(self._seen + 1, round(total + self._images_ahead + self._bytes_ahead / image_bytes))
        cached = max(0, self._seen - self._started - self._unreadable)
        counts = {"cached": cached, "failed": self._failed + self._unreadable}
        self._on_progress(Progress(STAGE, self._seen - self._started + self._finished, total, counts))


def _size(share: Share) -> tuple[float, float]:
    images, size = share.part.size()
    return images / share.count, size / share.count
