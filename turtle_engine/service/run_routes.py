"""Browsing a run, correcting it, and labelling new images with it."""

import asyncio
import io
from typing import Annotated, Literal

import numpy as np
import pyarrow.parquet as pq
from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from embedstore.io.tables import write_csv
from embedstore.service.messages import Images, Message, Name, Text, without_paths
from embedstore.service.service import Service
from turtle_engine.service.grouping import How
from turtle_engine.service.workspace import Workspace

SAMPLES = 6
MOST_KEYS = 1000
TABLE_TYPES = {"csv": "text/csv", "parquet": "application/vnd.apache.parquet"}


class ClusterCard(BaseModel):
    cluster: int
    name: str
    name_source: str
    size: int
    samples: list[str] = Field(description="The keys of a few of its images.")


class RunCard(BaseModel):
    name: str
    dataset: str
    version: int
    images: int
    is_outdated: bool = Field(description="Whether the dataset has changed since. A refit takes that in.")
    can_undo: bool
    notes: list[str]
    clusters: list[ClusterCard]


class Member(BaseModel):
    key: str
    confidence: float
    moved: bool


class Point(BaseModel):
    key: str
    cluster: int
    x: float
    y: float


class Label(BaseModel):
    cluster: int
    name: str
    confidence: float


class Split(Message):
    cluster: Text = Field(description="Its name.")


class Rename(Split):
    name: Text


class Merge(Split):
    into: Text


class Move(Message):
    keys: list[Text] = Field(min_length=1, max_length=MOST_KEYS)
    into: Text = Field(description="The name of a cluster, or of a new one.")


def run_routes(service: Service, workspace: Workspace) -> APIRouter:
    router = APIRouter(prefix="/v1/runs", tags=["runs"])

    @router.get("")
    def list_runs() -> list[str]:
        return list(workspace.run_folders())

    @router.get("/{run}")
    def get_run(run: Name) -> RunCard:
        """Its clusters, as corrected, the largest first."""
        review = workspace.review(run)
        grouping, dataset = review.grouping, review.dataset
        sources, keys = review.name_sources(grouping), dataset.column("key")
        clusters = [
            ClusterCard(
                cluster=n,
                name=grouping.names[n],
                name_source=sources[n],
                size=size,
                samples=[keys[row].as_py() for row in rows],
            )
            for n, size, rows in grouping.overview(SAMPLES)
        ]
        return RunCard(
            name=run,
            dataset=dataset.name,
            version=dataset.version,
            images=len(dataset),
            is_outdated=service.datasets.get(dataset.name).fingerprint != dataset.fingerprint,
            can_undo=review.can_undo,
            notes=list(map(without_paths, review.run.notes)),
            clusters=clusters,
        )

    @router.get("/{run}/images")
    def list_members(
        run: Name,
        cluster: Text,
        first: Literal["certain", "uncertain"] = "certain",
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Annotated[int, Query(ge=1, le=MOST_KEYS)] = 60,
    ) -> list[Member]:
        review = workspace.review(run)
        grouping, keys = review.grouping, review.dataset.column("key")
        rows = grouping.rows_of(cluster)[:: 1 if first == "certain" else -1][offset : offset + limit].tolist()
        return [
            Member(key=keys[r].as_py(), confidence=grouping.confidence[r], moved=grouping.how[r] >= How.GIVEN)
            for r in rows
        ]

    @router.get("/{run}/map")
    def get_map(run: Name) -> list[Point]:
        """A sample of the images, laid out in the unit square by t-SNE."""
        review = workspace.review(run)
        places, groups, keys = review.map, review.grouping.groups, review.dataset.column("key")
        return [
            Point(key=keys[row].as_py(), cluster=groups[row], x=x, y=y)
            for row, (x, y) in zip(places.rows.tolist(), places.positions.tolist(), strict=True)
        ]

    @router.get(
        "/{run}/labels",
        response_class=Response,
        responses={200: {"content": {kind: {} for kind in TABLE_TYPES.values()}}},
    )
    def get_labels(run: Name, format: Literal["csv", "parquet"] = "csv") -> Response:
        """Every image's label, with the corrections."""
        (write_csv if format == "csv" else pq.write_table)(
            workspace.review(run).labels(), file := io.BytesIO()
        )
        headers = {"Content-Disposition": f"attachment; filename=labels.{format}"}
        return Response(file.getvalue(), media_type=TABLE_TYPES[format], headers=headers)

    @router.post("/{run}/rename")
    def rename(run: Name, request: Rename) -> RunCard:
        names = request.cluster, request.name
        workspace.review(run).change(lambda grouping: grouping.renamed(*names), renaming=names)
        return get_run(run)

    @router.post("/{run}/merge")
    def merge(run: Name, request: Merge) -> RunCard:
        names = request.cluster, request.into
        workspace.review(run).change(lambda grouping: grouping.merged(*names), renaming=names)
        return get_run(run)

    @router.post("/{run}/split")
    def split(run: Name, request: Split) -> RunCard:
        workspace.review(run).split(request.cluster)
        return get_run(run)

    @router.post("/{run}/move")
    def move(run: Name, request: Move) -> RunCard:
        workspace.review(run).move(request.keys, request.into)
        return get_run(run)

    @router.post("/{run}/undo")
    def undo(run: Name) -> RunCard:
        workspace.review(run).undo()
        return get_run(run)

    @router.post("/{run}/predict")
    async def predict(run: Name, request: Images) -> list[Label]:
        """The run's own clusters, under their corrected names. A split takes effect once it is refitted."""
        review, images = (
            await asyncio.to_thread(workspace.review, run),
            await service.images.read(request.images),
        )
        spaces: list[np.ndarray] = [await service.embed_images(images, space) for space in review.run.spaces]

        def label() -> list[Label]:
            names, (clusters, confidence) = (
                review.cluster_names(),
                review.encoder.label(spaces, service.store.device),
            )
            return [
                Label(cluster=n, name=names[n], confidence=sure)
                for n, sure in zip(clusters.tolist(), confidence.tolist(), strict=True)
            ]

        return await asyncio.to_thread(label)

    return router
