"""Running many discovery jobs, resumably."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import pyarrow as pa

from embedstore import EmbedstoreError, InputError, Progress, Store
from embedstore.cluster import SharedStore, connect, unseen
from embedstore.io.files import user_path
from embedstore.io.outputs import check_output_file, output_file
from embedstore.io.tables import write_csv
from turtle_engine.runs.discovery import discover
from turtle_engine.runs.job_files import Job, read_jobs
from turtle_engine.runs.run import RECORD

SUMMARY = "summary.csv"


@dataclass(frozen=True)
class JobResult:
    """A row of the summary. A job is `kept` from earlier, `refused` for its input, or `failed` otherwise."""

    job: str
    status: Literal["done", "kept", "refused", "failed"]
    data: str
    models: str
    k: str
    seed: int
    solver: str
    images: int | None = None
    clusters: int | None = None
    mean_confidence: float | None = None
    accuracy: float | None = None
    nmi: float | None = None
    ari: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class JobsSummary:
    out: Path
    jobs: list[JobResult]


def run_jobs(file: str | Path, out: str | Path | None = None, *, store: Store | None = None) -> JobsSummary:
    """Gives each job a run folder under `out`, beside summary.csv. One failure does not stop the rest.

    A finished job is redone only if its images, models or settings have changed.
    """
    store = store or Store()
    jobs, folder = read_jobs(user_path(file).absolute() if store.ray else user_path(file))
    folder = folder if out is None else user_path(out)
    check_output_file(folder / SUMMARY)
    results = (
        _on_cluster(jobs, folder.absolute(), store, store.ray) if store.ray else _here(jobs, folder, store)
    )
    store.on_progress(Progress("Jobs", len(jobs), len(jobs)))
    with output_file(folder / SUMMARY) as draft:
        write_csv(pa.Table.from_pylist([asdict(result) for result in results]), draft)
    return JobsSummary(folder, results)


def _here(jobs: list[Job], folder: Path, store: Store) -> list[JobResult]:
    results: list[JobResult] = []
    for job in jobs:
        store.on_progress(Progress("Jobs", len(results), len(jobs)))
        results.append(_attempt(job, folder / job.name, store))
    return results


def _on_cluster(jobs: list[Job], folder: Path, store: Store, address: str) -> list[JobResult]:
    results: dict[int, JobResult] = {}
    folder.mkdir(parents=True, exist_ok=True)
    with connect(address, store.device) as cluster:
        # Embedding comes first, or the jobs on one source would each compute its vectors.
        for data, models in dict.fromkeys((job.data, tuple(job.models or ())) for job in jobs):
            with suppress(EmbedstoreError):  # each of its jobs will report it
                store.load(data, models)
        attempt = partial(_attempt_on_worker, SharedStore.of(store.layout), store.device, folder)
        for position, result in cluster.map(
            attempt, jobs, lambda: store.on_progress(Progress("Jobs", len(results), len(jobs)))
        ):
            results[position] = _failure(jobs[position], result) if isinstance(result, Exception) else result
    return [results[position] for position in range(len(jobs))]


def _attempt_on_worker(shared: SharedStore, device: str | None, folder: Path, job: Job) -> JobResult:
    if not folder.is_dir():
        raise unseen(str(folder))
    return _attempt(job, folder / job.name, Store(shared.open().address, device=device))


def _described(job: Job) -> JobResult:
    return JobResult(
        job.name, "failed", str(job.data), " ".join(job.models or ()), str(job.k), job.seed, job.solver
    )


def _failure(job: Job, error: Exception) -> JobResult:
    message = str(error) if isinstance(error, EmbedstoreError) else repr(error)
    return replace(
        _described(job), status="refused" if isinstance(error, InputError) else "failed", error=message
    )


def _attempt(job: Job, out: Path, store: Store) -> JobResult:
    written_before = _written_at(out)
    try:
        run = discover(
            job.data,
            out,
            n_clusters=job.k,
            models=job.models,
            labels=job.labels,
            names=job.names,
            solver=job.solver,
            steps=job.steps,
            seed=job.seed,
            store=store,
            reuse=True,
        )
        confidence = run.labels()["confidence"].to_numpy()
    except Exception as error:
        return _failure(job, error)
    scores = run.scores or {}
    return replace(
        _described(job),
        status="kept" if _written_at(out) == written_before else "done",
        models=" ".join(space.name for space in run.spaces),
        images=run.counts["images"],
        clusters=run.n_clusters,
        mean_confidence=float(confidence.mean()),
        accuracy=scores.get("accuracy"),
        nmi=scores.get("nmi"),
        ari=scores.get("ari"),
    )


def _written_at(run: Path) -> int | None:
    return (run / RECORD).stat().st_mtime_ns if (run / RECORD).is_file() else None
