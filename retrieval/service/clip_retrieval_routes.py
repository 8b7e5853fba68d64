"""The protocol of clip-retrieval's server. A dataset is an index, and a row's number is its id."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any, Literal

import numpy as np
import pybase64
from fastapi import APIRouter
from pydantic import BaseModel, Field

from embedstore import Dataset, InputError
from embedstore.arrays import unit_length
from embedstore.service import limits
from embedstore.service.datasets import jpeg_of
from embedstore.service.limits import NotFoundError
from embedstore.service.messages import EncodedImage, Name, Text
from embedstore.service.service import Service
from retrieval.service.finder import Finder, Found, Query, describe
from retrieval.service.search_routes import MOST_DIMENSIONS

COLUMNS = ("key", "url", "caption")
SAME_IMAGE = 0.94
COMPARED_ROWS = 256
MOST_PICTURES = 100
PICTURE_SIDE = 256

Count = Annotated[int, Field(ge=0, le=limits.HITS)]


class KnnRequest(BaseModel):
    """Other fields are ignored. There is no safety, violence or aesthetic model here."""

    text: Text | None = None
    image: EncodedImage | None = None
    image_url: Text | None = None
    embedding_input: list[float] | None = Field(None, max_length=MOST_DIMENSIONS)
    modality: Literal["image", "text"] = "image"
    num_images: Count
    num_result_ids: Count | None = None
    indice_name: Name | None = None
    deduplicate: bool | None = False

    def query(self) -> Query:
        if self.text:
            return Query(text=self.text)
        if image := self.image or self.image_url:
            return Query(image=image)
        if self.embedding_input is None:
            raise InputError("Say what to look for, with text, image, image_url or embedding_input.")
        return Query(vector=self.embedding_input)


class MetadataRequest(BaseModel):
    indice_name: Name | None = None
    ids: list[int] = Field(max_length=limits.HITS)


def clip_retrieval_routes(service: Service, finder: Finder) -> APIRouter:
    router = APIRouter(tags=["clip-retrieval"], strict_content_type=False)  # its client sends none

    @router.get("/indices-list")
    def list_indices() -> list[str]:
        return [dataset.name for dataset in service.store.datasets()]

    def first_index() -> str:
        if not (names := list_indices()):
            raise NotFoundError("The store has no dataset; the operator can add one with `embedstore embed`.")
        return names[0]

    @router.post("/knn-service")
    async def knn(request: KnnRequest) -> list[dict[str, Any]]:
        if request.modality == "text":
            raise InputError(
                'Captions are not embedded, so only the images can be searched; send "modality": "image".'
            )
        name = request.indice_name or await asyncio.to_thread(first_index)
        k = request.num_images if request.num_result_ids is None else request.num_result_ids
        return (
            await asyncio.to_thread(_hits, await finder.find(name, None, request.query(), k), request)
            if k
            else []
        )

    @router.post("/metadata")
    def metadata(request: MetadataRequest) -> list[dict[str, Any]]:
        dataset = service.datasets.get(request.indice_name or first_index())
        if not all(0 <= row < len(dataset) for row in request.ids):
            raise NotFoundError(f"The ids of '{dataset.name}' are from 0 to {len(dataset) - 1}.")
        rows = _metadata(dataset, np.array(request.ids, int))
        return [{"id": row, "metadata": about} for row, about in zip(request.ids, rows, strict=True)]

    return router


def _hits(found: Found, request: KnnRequest) -> list[dict[str, Any]]:
    rows, scores = found.rows, found.scores
    if request.deduplicate:
        vectors = unit_length(found.searcher.vectors[rows])
        blocks = range(0, len(rows), COMPARED_ROWS)
        alike = (np.tril(vectors[at : at + COMPARED_ROWS] @ vectors.T > SAME_IMAGE, at - 1) for at in blocks)
        is_first = ~np.concatenate([block.any(axis=1) for block in alike])
        rows, scores = rows[is_first], scores[is_first]
    hits = [
        {"id": row, "similarity": score} for row, score in zip(rows.tolist(), scores.tolist(), strict=True)
    ]
    for hit, about in zip(hits, _metadata(found.dataset, rows[: request.num_images]), strict=False):
        hit |= about
    return hits


def _metadata(dataset: Dataset, rows: np.ndarray) -> list[dict[str, object]]:
    described = describe(dataset, rows, COLUMNS)
    for number, (row, about) in enumerate(zip(rows.tolist(), described, strict=True)):
        about["image_path"] = about.pop("key")
        if number < MOST_PICTURES:
            with suppress(NotFoundError):
                about["image"] = pybase64.b64encode_as_string(jpeg_of(dataset, row, PICTURE_SIDE))
    return described
