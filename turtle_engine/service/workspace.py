"""The runs that a server shows, and the folder in which it keeps jobs, their runs and corrections."""

import asyncio
import itertools
import logging
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

from filelock import FileLock, Timeout

from embedstore import InputError, Store
from embedstore.io.files import content_id
from embedstore.service.limits import ConflictError, NotFoundError
from embedstore.store.datasets import as_name, versions
from turtle_engine.runs.run import RECORD, Run
from turtle_engine.service.corrections import Corrections
from turtle_engine.service.jobs import Job, Jobs, Order, corrections_file, run_folder
from turtle_engine.service.review import Review

OPEN_REVIEWS = 8

_log = logging.getLogger(__name__)


class Workspace:
    """`given` are the operator's run folders, by name. They are only ever read."""

    def __init__(self, folder: Path, given: Mapping[str, Path], store: Store) -> None:
        self._folder, self._given, self._store = folder, given, store
        for path in given.values():
            Run.open(path).open_dataset(store)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lease = FileLock(folder / ".lock", timeout=0, thread_local=False).acquire().lock
        except Timeout:
            raise InputError(
                f"Another server is using {folder}; stop it, or give this one its own --workspace."
            ) from None
        self.jobs = Jobs(folder, store)
        if clash := given.keys() & self.jobs.by_id.keys():
            raise InputError(f"A job has made a run called '{min(clash)}' already; rename your folder.")
        self._opening = threading.Lock()
        # A review that is in use is always found again, so no two ever write one file.
        self._reviews: WeakValueDictionary[tuple[str, int], Review] = WeakValueDictionary()
        self._recent: dict[str, Review] = {}

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self.jobs.work())
        try:
            yield
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
            self._lease.release()

    def run_folders(self) -> dict[str, Path]:
        """The newest first, and then the operator's."""
        jobs = (job for job in reversed(self.jobs.by_id.values()) if job.state == "done")
        done = (job.id for job in jobs if versions(self._store.layout, job.dataset))
        folders = {name: run_folder(self._folder, name) for name in done} | dict(self._given)
        return {name: folder for name, folder in folders.items() if (folder / RECORD).is_file()}

    def review(self, name: str) -> Review:
        """Of the run as it is now, should the operator have made it again."""
        if name not in (folders := self.run_folders()):
            raise NotFoundError(f"There is no run '{name}'; GET /v1/runs lists them.")
        key = name, (folders[name] / RECORD).stat().st_mtime_ns
        if (review := self._reviews.get(key)) is None:
            with self._opening:
                review = self._reviews[key] = self._reviews.get(key) or self._open(name, folders[name])
                self._recent.pop(name, None)
                self._recent = dict([*self._recent.items()][1 - OPEN_REVIEWS :]) | {name: review}
        return review

    def submit(self, order: Order, known: Corrections | None = None) -> Job:
        taken = {name.casefold() for name in (*self._given, *self.jobs.by_id)}
        names = (f"{order.dataset}-{number}" for number in itertools.count(1))
        free = (name for name in names if not corrections_file(self._folder, name).exists())
        return self.jobs.submit(next(name for name in free if name.casefold() not in taken), order, known)

    def _open(self, name: str, folder: Path) -> Review:
        try:
            run = Run.open(folder)
            if name not in self._given:  # its known labels are in its corrections
                return Review(run, corrections_file(self._folder, name), {}, self._store)
            file = f"{as_name(name)}-{content_id([name, run.dataset['name']])[:8]}.parquet"
            return Review(run, self._folder / "corrections" / file, run.known_labels(), self._store)
        except InputError as error:
            _log.error("%s", error)
            raise ConflictError(
                f"The run '{name}' or its dataset has changed; the server's log says how."
            ) from error
