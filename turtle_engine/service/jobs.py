"""Discovery jobs. They take turns, each in a process of its own, and their records outlast the server."""

import asyncio
import json
import logging
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from embedstore import EmbedstoreError, Store
from embedstore.io.files import published
from embedstore.io.records import refuse_newer
from embedstore.service import limits
from embedstore.service.limits import BusyError, ConflictError, NotFoundError
from embedstore.service.messages import without_paths
from turtle_engine.service.corrections import Corrections

FORMAT_VERSION = 1
MOST_STARTS = 3  # a job that takes the machine down must not do so at every restart
PREFIX = "job: "  # of the worker's messages
DIED = "The job died; the server's log may have the cause."

_log = logging.getLogger(__name__)


class JobProgress(BaseModel):
    stage: str
    done: int
    total: int


class JobCard(BaseModel):
    """Once it is `done`, its `id` names a run."""

    id: str
    state: Literal["queued", "running", "done", "failed", "cancelled"] = "queued"
    dataset: str
    refit_of: str | None = None
    submitted: float
    progress: JobProgress | None = None
    error: str | None = None


class Order(BaseModel):
    dataset: str
    spaces: list[dict]
    n_clusters: int | None
    seed: int
    refit_of: str | None = None


class Job(JobCard, Order):
    format_version: int = FORMAT_VERSION
    starts: int = 0


class Jobs:
    """It belongs to the event loop."""

    def __init__(self, workspace: Path, store: Store) -> None:
        self._workspace, self._store = workspace, store
        jobs = sorted(map(read_job, workspace.glob("jobs/*.json")), key=lambda job: job.submitted)
        self.by_id = {job.id: job for job in jobs}
        self._wanted = asyncio.Event()
        self._process: asyncio.subprocess.Process | None = None

    def get(self, job_id: str) -> Job:
        if job_id not in self.by_id:
            raise NotFoundError(f"There is no job '{job_id}'; GET /v1/jobs lists them.")
        return self.by_id[job_id]

    def submit(self, job_id: str, order: Order, known: Corrections | None) -> Job:
        if len(self._unfinished()) >= limits.WAITING_JOBS:
            raise BusyError(f"The queue is at its limit of {limits.WAITING_JOBS} jobs; wait, or cancel some.")
        job = Job(id=job_id, submitted=time.time(), **order.model_dump())
        if known is not None:
            known.write(known_file(self._workspace, job_id))
        self._save(job)
        self.by_id = self.by_id | {job.id: job}  # a new one, as threads read it
        self._wanted.set()
        return job

    def cancel(self, job_id: str) -> Job:
        job = self.get(job_id)
        if job.state in ("done", "failed"):
            raise ConflictError(f"The job '{job_id}' has ended already.")
        if job.state == "running":
            self._kill()
        job.state, job.progress = "cancelled", None
        self._save(job)
        return job

    async def work(self) -> None:
        """Until it is cancelled. The job that is running then starts again with the next server."""
        while True:
            self._wanted.clear()
            while waiting := self._unfinished():
                try:
                    await self._run(waiting[0])
                except Exception:  # such as a full disk; later jobs may fare better
                    _log.exception("The job %s could not be run.", waiting[0].id)
                    waiting[0].state, waiting[0].error = "failed", DIED
                    with suppress(OSError):
                        self._save(waiting[0])
            await self._wanted.wait()

    async def _run(self, job: Job) -> None:
        job.state, job.starts, last = "running", job.starts + 1, {}
        self._save(job)
        if job.starts <= MOST_STARTS:
            try:
                last = await self._follow(job)
            except asyncio.CancelledError:
                job.starts -= 1  # an orderly stop is no fault of the job's
                self._save(job)
                raise
        if job.state == "running":
            job.state, job.progress = "done" if last.get("finished") else "failed", None
            job.error = None if job.state == "done" else without_paths(last.get("error", DIED))
            self._save(job)

    async def _follow(self, job: Job) -> dict:
        """The worker's last message."""
        arguments = str(self._workspace), job.id, self._store.address, self._store.device or "auto"
        pipe, last = asyncio.subprocess.PIPE, {}
        # -P keeps the working folder, which may hold anything, off the module path.
        self._process = process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-P",
            "-m",
            f"{__package__}.worker",
            *arguments,
            stdin=pipe,
            stdout=pipe,
            start_new_session=True,
        )
        assert process.stdout is not None
        try:
            while job.state == "running" and (line := await process.stdout.readline()):
                if not line.startswith(PREFIX.encode()):  # a library's chatter
                    continue
                if "stage" in (last := json.loads(line[len(PREFIX) :])) and job.state == "running":
                    job.progress = JobProgress(**last)
        finally:
            self._kill()
            await process.wait()
        return last

    def _kill(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                self._process.kill()

    def _unfinished(self) -> list[Job]:
        return [job for job in self.by_id.values() if job.state in ("queued", "running")]

    def _save(self, job: Job) -> None:
        with published(job_file(self._workspace, job.id), replace=True) as draft:
            draft.write_text(job.model_dump_json(indent=2, exclude={"progress"}), encoding="utf-8")


def job_file(workspace: Path, job_id: str) -> Path:
    return workspace / "jobs" / f"{job_id}.json"


def run_folder(workspace: Path, job_id: str) -> Path:
    return workspace / "runs" / job_id


def known_file(workspace: Path, job_id: str) -> Path:
    return workspace / "jobs" / f"{job_id}.parquet"


def corrections_file(workspace: Path, job_id: str) -> Path:
    return workspace / "corrections" / "jobs" / f"{job_id}.parquet"


def read_job(path: Path) -> Job:
    try:
        job = Job.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise EmbedstoreError(f"{path} is damaged; restore it, or delete it to forget that job.") from error
    refuse_newer(f"The job {path}", job.format_version, FORMAT_VERSION)
    return job
