"""Running many discovery jobs, resumably."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import pyarrow as pa

from embedstore import EmbedstoreError, InputError, Progress, Store
from embedstore.files import user_path
from embedstore.outputs import check_output_file, output_file
from embedstore.tables import write_csv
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
    jobs, folder = read_jobs(user_path(file))
    folder = folder if out is None else user_path(out)
    check_output_file(folder / SUMMARY)
    results: list[JobResult] = []
    for job in jobs:
        store.on_progress(Progress("Jobs", len(results), len(jobs)))
        results.append(_attempt(job, folder / job.name, store))
    store.on_progress(Progress("Jobs", len(jobs), len(jobs)))
    with output_file(folder / SUMMARY) as draft:
        write_csv(pa.Table.from_pylist([asdict(result) for result in results]), draft)
    return JobsSummary(folder, results)


def _attempt(job: Job, out: Path, store: Store) -> JobResult:
    result = JobResult(
        job.name, "failed", str(job.data), " ".join(job.models or ()), str(job.k), job.seed, job.solver
    )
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
    except InputError as error:
        return replace(result, status="refused", error=str(error))
    except Exception as error:
        return replace(result, error=str(error) if isinstance(error, EmbedstoreError) else repr(error))
    scores = run.scores or {}
    return replace(
        result,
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
