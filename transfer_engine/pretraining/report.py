"""The report of a pretraining: its curve, and some images as the network fills them in."""

from typing import Any

import torch
from PIL import Image

from embedstore.reports.pages import render
from embedstore.reports.thumbnails import data_url
from transfer_engine.bundles.report import stage_charts
from transfer_engine.examples.augmentations import GREY
from transfer_engine.examples.examples import Examples
from transfer_engine.examples.reading import read_whole
from transfer_engine.pretraining.hybrid import Hybrid, Masked
from transfer_engine.training.loop import seeded

SHOWN_IMAGES = 8


def render_report(record: dict[str, Any], objective: Hybrid, examples: Examples) -> str:
    return render(
        "transfer_engine.bundles",
        "pretraining.html.jinja",
        {},
        settings=record["settings"],
        images=len(examples),
        charts=stage_charts(record["stages"]),
        pictures=[]
        if objective.masked is None
        else _filled_in(objective.masked, examples.sample(SHOWN_IMAGES)),
    )


@torch.no_grad()
def _filled_in(masked: Masked, examples: Examples) -> list[dict[str, str]]:
    device, recipe = masked.token.device, masked.student.blueprint.preprocessing
    pixels = torch.from_numpy(read_whole(examples, recipe)).to(device).float()
    with seeded(device, 0):
        hidden = masked.hidden(len(pixels))
    filled = torch.where(hidden, masked.restored(masked.predict(pixels, hidden)), pixels)
    kinds = {"image": pixels, "shown": pixels.masked_fill(hidden, GREY), "filled in": filled.clamp(0, 255)}
    return [
        {title: data_url(Image.fromarray(images[n].byte().cpu().numpy())) for title, images in kinds.items()}
        for n in range(len(pixels))
    ]
