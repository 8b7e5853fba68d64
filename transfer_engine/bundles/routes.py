"""Prediction from model bundles over HTTP."""

import asyncio
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pybase64
from fastapi import APIRouter
from pydantic import BaseModel, Field

from embedstore import InputError
from embedstore.parallel import usable_cores
from embedstore.service.inputs import check_pixels
from embedstore.service.limits import NotFoundError
from embedstore.service.messages import Images, Name
from embedstore.service.service import Service
from embedstore.views import WHOLE_IMAGE
from transfer_engine.bundles.bundle import Bundle
from transfer_engine.bundles.predictor import Answer, Predictor


class BundleCard(BaseModel):
    name: str
    task: str
    classes: list[str]
    mask_values: list[int] | None
    metrics: dict[str, Any]


class Predicted(BaseModel):
    cluster: int | None = None
    name: str | None = None
    mask: str | None = Field(default=None, description="From a segmentation model, a PNG in base64.")
    confidence: float


def bundle_routes(service: Service, folders: Mapping[str, Path]) -> APIRouter:
    """The bundles are loaded now, and stay as they are until a restart."""
    router = APIRouter(prefix="/v1/bundles", tags=["bundles"])
    bundles = {name: Bundle.open(folder) for name, folder in folders.items()}
    predictors = {name: Predictor(bundle, service.store.device) for name, bundle in bundles.items()}
    cores = asyncio.Semaphore(usable_cores())

    @router.get("")
    async def list_bundles() -> list[BundleCard]:
        return [
            BundleCard(
                name=name,
                task=b.blueprint.task,
                classes=b.classes,
                mask_values=b.mask_values,
                metrics=b.metrics,
            )
            for name, b in bundles.items()
        ]

    @router.post("/{bundle}/predict", response_model_exclude_none=True)
    async def predict(bundle: Name, request: Images) -> list[Predicted]:
        if bundle not in bundles:
            raise NotFoundError(f"There is no bundle '{bundle}'; GET /v1/bundles lists them.")
        images, predictor = await service.images.read(request.images), predictors[bundle]
        await asyncio.to_thread(check_pixels, images)

        async def run(start: int) -> list[Answer | str]:
            files = [
                (partial(bytes, data), WHOLE_IMAGE) for data in images[start : start + predictor.batch_size]
            ]
            async with cores:
                return await asyncio.to_thread(predictor, files)

        batches = await asyncio.gather(*map(run, range(0, len(images), predictor.batch_size)))
        answers = (answer for batch in batches for answer in batch)
        return [_predicted(answer, number, bundles[bundle].classes) for number, answer in enumerate(answers)]

    return router


def _predicted(answer: Answer | str, number: int, classes: list[str]) -> Predicted:
    if isinstance(answer, str):
        raise InputError(f"Cannot use input {number}: {answer}.")
    if isinstance(answer.label, bytes):
        return Predicted(mask=pybase64.b64encode_as_string(answer.label), confidence=answer.confidence)
    return Predicted(cluster=answer.label, name=classes[answer.label], confidence=answer.confidence)
