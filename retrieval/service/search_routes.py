"""Search, with filters."""

from typing import Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from embedstore import InputError
from embedstore.service import limits
from embedstore.service.messages import EncodedImage, Message, Name, Text, reply
from retrieval.service.finder import Finder, Query

MOST_DIMENSIONS = 2**16
MOST_CONDITIONS = 32


class SearchRequest(Message):
    dataset: Name
    text: Text | None = None
    image: EncodedImage | None = None
    key: Text | None = None
    vector: list[float] | None = Field(None, max_length=MOST_DIMENSIONS)
    k: int = Field(10, ge=1, le=limits.HITS)
    where: list[Name] = Field(
        [], max_length=MOST_CONDITIONS, description="Such as label=cat, width>=200 or caption~beach."
    )
    model: Name | None = None


class Hit(BaseModel):
    key: str
    score: float
    label: str | None = None
    caption: str | None = None


class SearchReply(BaseModel):
    model: str
    method: Literal["index", "exact"]
    hits: list[Hit]
    notes: list[str]


def search_routes(finder: Finder) -> APIRouter:
    router = APIRouter(tags=["search"])

    @router.post("/v1/search", response_model=SearchReply)
    async def search(request: SearchRequest) -> Response:
        """The images nearest by cosine to one of `text`, `image`, `key` and `vector`."""
        query = Query(request.text, request.image, request.key, request.vector)
        if sum(value is not None for value in vars(query).values()) != 1:
            raise InputError("Say what to look for, with just one of text, image, key and vector.")
        found = await finder.find(
            request.dataset, request.model, query, request.k, request.where, ("key", "label", "caption")
        )
        hits = [
            row | {"score": score} for row, score in zip(found.columns, found.scores.tolist(), strict=True)
        ]
        return reply(
            {"model": found.model, "method": found.method, "hits": hits, "notes": found.searcher.notes}
        )

    return router
