"""The runs that a server shows, and the folder in which it keeps jobs, their runs and corrections."""

import asyncio
import itertools
import secrets
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from pathlib import Path

from filelock import FileLock, Timeout

from embedstore import InputError, Space, Store
from embedstore.io.files import content_id
from embedstore.service.limits import NotFoundError
from embedstore.store.datasets import as_name
from turtle_engine.runs.run import RECORD, Run
from turtle_engine.service.jobs import Job, Jobs, corrections_file, run_folder
from turtle_engine.service.review import Review

OPEN_REVIEWS = 8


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
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._review = lru_cache(OPEN_REVIEWS)(self._open)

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
        done = (job.id for job in reversed(self.jobs.by_id.values()) if job.state == "done")
        folders = {name: run_folder(self._folder, name) for name in done} | dict(self._given)
        return {name: folder for name, folder in folders.items() if (folder / RECORD).is_file()}

    def review(self, name: str) -> Review:
        """Of the run as it is now, should the operator have made it again."""
        if name not in (folders := self.run_folders()):
            raise NotFoundError(f"There is no run '{name}'; GET /v1/runs lists them.")
        with self._opening:
            return self._review(name, folders[name], (folders[name] / RECORD).stat().st_mtime_ns)

    def submit(
        self,
        dataset: str,
        spaces: list[Space],
        n_clusters: int | None,
        seed: int,
        refit: tuple[str, Review] | None = None,
    ) -> Job:
        taken = {name.casefold() for name in (*self._given, *self.jobs.by_id)}
        names = (f"{dataset}-{number}" for number in itertools.count(1))
        job_id = next(
            name
            for name in names
            if name.casefold() not in taken and not run_folder(self._folder, name).exists()
        )
        lineage = refit[1].file.stem if refit else f"{job_id}-{secrets.token_hex(4)}"
        return self.jobs.submit(
            job_id, dataset, spaces, n_clusters, seed, lineage, refit[0] if refit else None
        )

    def _open(self, name: str, folder: Path, _stamp: int) -> Review:
        run, job = Run.open(folder), self.jobs.by_id.get(name)
        lineage = job.lineage if job else f"{as_name(name)}-{content_id(run.dataset['name'])[:8]}"
        file = corrections_file(self._folder, lineage)
        return Review(run, file, self._locks[lineage], self._store, is_refit=job is not None)
