"""Embeddings as OpenAI and infinity serve them, and bulk lookup by hash."""

import asyncio
import io
import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import pybase64
from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from embedstore.arrays import unit_length
from embedstore.errors import InputError
from embedstore.service import limits
from embedstore.service.inputs import is_link
from embedstore.service.limits import TooLargeError
from embedstore.service.messages import EncodedImage, Message, Name, reply
from embedstore.service.service import Service
from embedstore.store.keys import HASH_TYPE, Keys, items_from_digests, items_to_arrow
from embedstore.store.vectors import Vectors

ARROW_STREAM = "application/vnd.apache.arrow.stream"
STREAMED_ROWS = 4096
INFINITY_DEFAULT_MODEL = "default/not-specified"


class EmbeddingRequest(BaseModel):
    input: EncodedImage | Annotated[list[EncodedImage], Field(min_length=1, max_length=limits.BATCH)] = Field(
        description="Texts, or images as data: URIs.", examples=["a heron"]
    )
    model: Name | None = None
    modality: Literal["text", "image"] | None = Field(
        None, description="By default, data:image/ URIs are images."
    )
    encoding_format: Literal["float", "base64"] | None = "float"
    dimensions: int | None = Field(None, description="Only the model's own number, or 0.")


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingReply(BaseModel):
    object: Literal["list"]
    id: str
    created: int
    model: str
    data: list[Embedding]
    usage: dict[str, int]


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "embedstore"
    capabilities: list[Literal["embed", "image_embed"]]
    dimensions: int
    space: str


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class LookupRequest(Message):
    hashes: list[Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")]] = Field(
        max_length=limits.HASHES, description="The SHA-256 of each file's bytes, or of each text in UTF-8."
    )
    model: Name | None = None
    modality: Literal["text", "image"] = "image"


def embedding_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["embeddings"])

    @router.post("/embeddings", response_model=EmbeddingReply)
    @router.post("/v1/embeddings", response_model=EmbeddingReply)
    async def embed(request: EmbeddingRequest) -> Response:
        """Vectors of unit length. Those that the store lacks are computed and kept."""
        space = await service.models.named(None if request.model == INFINITY_DEFAULT_MODEL else request.model)
        if request.dimensions not in (None, 0, space.shape[0]):
            raise InputError(
                f"'{service.models.name_of(space)}' gives {space.shape[0]} dimensions, and no other number."
            )
        inputs = [request.input] if isinstance(request.input, str) else request.input
        if (request.modality or _modality_of(inputs)) == "image":
            stored = await service.embed_images(await service.images.read(inputs), space)
        elif max(map(len, inputs)) > limits.TEXT_LENGTH:
            raise TooLargeError(f"A text is over the limit of {limits.TEXT_LENGTH:,} characters.")
        else:
            stored = await service.embed_texts(inputs, space)
        vectors = unit_length(stored)
        encoded = (
            map(pybase64.b64encode_as_string, vectors) if request.encoding_format == "base64" else vectors
        )
        return reply(
            {
                "object": "list",
                "id": f"embedstore-{secrets.token_hex(8)}",
                "created": int(time.time()),
                "model": service.models.name_of(space),
                "data": [
                    {"object": "embedding", "index": n, "embedding": row} for n, row in enumerate(encoded)
                ],
                "usage": {"prompt_tokens": len(inputs), "total_tokens": len(inputs)},
            }
        )

    @router.get("/models")
    @router.get("/v1/models")
    def list_models() -> ModelList:
        return ModelList(
            data=[
                ModelCard(
                    id=name,
                    capabilities=["embed", "image_embed"] if space.has_text_tower else ["image_embed"],
                    dimensions=space.shape[0],
                    space=space.id,
                )
                for name, space in service.models.look_again().items()
            ]
        )

    @router.post(
        "/v1/lookup", response_class=StreamingResponse, responses={200: {"content": {ARROW_STREAM: {}}}}
    )
    async def look_up(request: LookupRequest) -> Response:
        """An Arrow stream with a row for each: `hash`, `found`, and the `embedding` as stored, or null."""
        batcher = await service.batcher(
            await service.models.named(request.model), is_text=request.modality == "text"
        )
        keys = Keys.of(items_from_digests(map(bytes.fromhex, request.hashes)))
        found, vectors = await asyncio.to_thread(lambda: batcher.live.refresh().found(keys))
        batcher.hits.inc(len(vectors))
        batcher.misses.inc(len(keys) - len(vectors))
        return StreamingResponse(_arrow_stream(keys, found, vectors), media_type=ARROW_STREAM)

    return router


def _modality_of(inputs: list[str]) -> str:
    """An image that was embedded as if it were text would be a wrong vector, and nobody would notice."""
    are_images = {text.startswith("data:") and ";base64," in text[:256] for text in inputs}
    if len(are_images) > 1:
        raise InputError("The input mixes images and texts; send them apart.")
    if any(is_link(text) and " " not in text for text in inputs):
        raise InputError('A URL could be an image or a text; add "modality": "image", or "text".')
    return "image" if are_images.pop() else "text"


def _arrow_stream(keys: Keys, found: np.ndarray, vectors: Vectors) -> Iterator[bytes]:
    width, starts = vectors.shape[1], np.concatenate([[0], found.cumsum()])
    embedding = pa.list_(pa.from_numpy_dtype(vectors.dtype), width)
    schema = pa.schema({"hash": HASH_TYPE, "found": pa.bool_(), "embedding": embedding})
    with pa.ipc.new_stream(sink := io.BytesIO(), schema) as stream:
        for start in range(0, len(keys), STREAMED_ROWS):
            block = slice(start, start + STREAMED_ROWS)
            values = np.zeros((len(found[block]), width), vectors.dtype)
            values[found[block]] = vectors[starts[start] : starts[start + len(values)]]
            rows = pa.FixedSizeListArray.from_arrays(values.ravel(), width, mask=pa.array(~found[block]))
            stream.write(
                pa.record_batch([items_to_arrow(keys.items[block]), pa.array(found[block]), rows], schema)
            )
            yield sink.getvalue()
            sink.seek(0)
            sink.truncate()
    yield sink.getvalue()
