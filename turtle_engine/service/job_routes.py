"""Submitting, watching and cancelling discovery."""

import asyncio
from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from embedstore.service.datasets import space_named
from embedstore.service.messages import Message, Name
from embedstore.service.service import Service
from turtle_engine.service.jobs import JobCard
from turtle_engine.service.workspace import Workspace

MOST_CLUSTERS = 10_000

ClusterCount = Annotated[int, Field(ge=2, le=MOST_CLUSTERS)]


class Discovery(Message):
    dataset: Name
    n_clusters: ClusterCount | None = Field(None, description="By default it is estimated.")
    models: list[Name] = Field([], max_length=16, description="Some of the dataset's; by default all.")
    seed: int = Field(0, ge=0, lt=2**32)


class Refit(Message):
    n_clusters: ClusterCount | None = Field(None, description="By default, as many as there are now.")


def job_routes(service: Service, workspace: Workspace) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["discovery"])

    @router.post("/jobs", status_code=202)
    async def submit(request: Discovery) -> JobCard:
        dataset = await asyncio.to_thread(service.datasets.latest, request.dataset)
        spaces = [space_named(dataset, name) for name in dict.fromkeys(request.models)] or list(
            dataset.spaces
        )
        return workspace.submit(dataset.name, spaces, request.n_clusters, request.seed)

    @router.post("/runs/{run}/refit", status_code=202)
    async def refit(run: Name, request: Refit) -> JobCard:
        """Discovery on the dataset as it is now, with the corrections as known labels."""
        review = await asyncio.to_thread(workspace.review, run)
        await asyncio.to_thread(review.save)
        count = request.n_clusters or max(
            2, int((await asyncio.to_thread(review.current)).sizes().astype(bool).sum())
        )
        return workspace.submit(
            review.dataset.name, review.run.spaces, count, review.run.settings["seed"], (run, review)
        )

    @router.get("/jobs")
    async def list_jobs() -> list[JobCard]:
        return list(reversed(workspace.jobs.by_id.values()))

    @router.get("/jobs/{job}")
    async def watch(job: Name) -> JobCard:
        """Once it is done, its result is at /v1/runs/{job}."""
        return workspace.jobs.get(job)

    @router.post("/jobs/{job}/cancel")
    async def cancel(job: Name) -> JobCard:
        return workspace.jobs.cancel(job)

    return router
