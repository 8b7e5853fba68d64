"""The datasets and their images, and how the server is doing."""

import time
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

from embedstore.arrays import evenly
from embedstore.service.datasets import jpeg_of, public_columns, row_named
from embedstore.service.messages import Name, Text
from embedstore.service.service import Service


class DatasetCard(BaseModel):
    name: str
    version: int
    images: int
    models: list[str]
    takes_text: bool
    columns: list[str]


def store_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["store"])

    @router.get("/health")
    async def health() -> dict[str, float]:
        return {"unix": time.time()}

    @router.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/v1/datasets")
    def list_datasets() -> list[DatasetCard]:
        return [
            DatasetCard(
                name=dataset.name,
                version=dataset.version,
                images=len(dataset),
                models=list(map(service.models.name_of, dataset.spaces)),
                takes_text=any(space.has_text_tower for space in dataset.spaces),
                columns=public_columns(dataset),
            )
            for dataset in service.store.datasets()
        ]

    @router.get("/v1/datasets/{dataset}/keys")
    def sample_keys(dataset: Name, count: Annotated[int, Query(ge=1, le=1000)] = 60) -> list[str]:
        """Keys from all over the dataset."""
        keys = service.datasets.get(dataset).column("key")
        return keys.take(evenly(len(keys), count)).to_pylist()

    @router.get(
        "/v1/datasets/{dataset}/image",
        response_class=Response,
        responses={200: {"content": {"image/jpeg": {}}}},
    )
    def get_image(
        dataset: Name,
        key: Text,
        size: Annotated[int, Query(ge=16, le=2048)] = 256,
        version: Annotated[int | None, Query(ge=1)] = None,
    ) -> Response:
        """A JPEG of at most `size` pixels a side, without the file's metadata."""
        opened = service.datasets.get(dataset, version)
        picture = jpeg_of(opened, row_named(opened, key), size)
        return Response(picture, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=300"})

    return router
