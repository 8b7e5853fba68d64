"""Submitting, watching and cancelling discovery."""

import asyncio
from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from embedstore.service.messages import Message, Name
from embedstore.service.service import Service
from turtle_engine.service.jobs import JobCard, Order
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
        dataset = await asyncio.to_thread(service.datasets.get, request.dataset)
        spaces = await asyncio.to_thread(
            lambda: [
                service.models.of_dataset(dataset, name).to_json() for name in dict.fromkeys(request.models)
            ]
        )
        order = Order(
            dataset=dataset.name,
            spaces=spaces or [space.to_json() for space in dataset.spaces],
            n_clusters=request.n_clusters,
            seed=request.seed,
        )
        return workspace.submit(order)

    @router.post("/runs/{run}/refit", status_code=202)
    async def refit(run: Name, request: Refit) -> JobCard:
        """Discovery on the dataset as it is now, with the corrections as known labels."""
        review = await asyncio.to_thread(workspace.review, run)
        count = request.n_clusters or max(2, int(review.grouping.sizes().astype(bool).sum()))
        order = Order(
            dataset=review.dataset.name,
            spaces=[space.to_json() for space in review.run.spaces],
            n_clusters=count,
            seed=review.run.settings["seed"],
            refit_of=run,
        )
        return workspace.submit(order, await asyncio.to_thread(review.known))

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
