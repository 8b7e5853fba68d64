"""The process that runs one job. It reports on stdout, a JSON object a line."""

import json
import os
import sys
import threading
from dataclasses import replace
from pathlib import Path

from embedstore import EmbedstoreError, Progress, Space, Store
from embedstore.lazy import spare_imports_from_collection
from turtle_engine.service.corrections import Corrections
from turtle_engine.service.jobs import PREFIX, corrections_file, job_file, known_file, read_job, run_folder

NICENESS = 10  # requests come first


def main(workspace: Path, job_id: str, address: str, device: str) -> None:
    from turtle_engine.runs.discovery import discover

    def report(progress: Progress) -> None:
        _tell(stage=progress.stage, done=progress.done, total=progress.total)

    job, store = read_job(job_file(workspace, job_id)), Store(address, device=device, on_progress=report)
    dataset = store.dataset(job.dataset)
    spaces = tuple(dataset.space(Space.from_json(space)) for space in job.spaces)
    known = Corrections.read(known_file(workspace, job_id)) if job.refit_of else None
    run = discover(
        replace(dataset, spaces=spaces, complete=True),
        run_folder(workspace, job_id),
        n_clusters="auto" if job.n_clusters is None else job.n_clusters,
        labels=None if known is None else known.by_key(dataset),
        seed=job.seed,
        store=store,
        reuse=True,
    )
    if known is not None:
        known.after_refit(dataset, run.labels()["name"]).write(corrections_file(workspace, job_id))


def _tell(**message: object) -> None:
    print(PREFIX + json.dumps(message), flush=True)


def _end_with_the_server() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the server's end of the pipe closes
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    spare_imports_from_collection()
    if hasattr(os, "nice"):
        os.nice(NICENESS)
    try:
        main(Path(sys.argv[1]), *sys.argv[2:])
        _tell(finished=True)
    except EmbedstoreError as error:
        print(error, file=sys.stderr)
        _tell(error=str(error)[:2000])
