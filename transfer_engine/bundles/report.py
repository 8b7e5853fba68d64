"""A bundle's report: its figures, its curves, and some of its answers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from embedstore.arrays import evenly
from embedstore.reports.charts import LineChart, colour
from embedstore.reports.pages import render
from embedstore.reports.thumbnails import data_url, thumbnails
from transfer_engine.bundles.bundle import RIVALS, Bundle, Rival
from transfer_engine.examples.marking import Exam, Marks

SHOWN_CLASSES = 40
SHOWN_IMAGES = 20
SHOWN_MASKS = 4
MASK_WIDTH = 320


@dataclass(frozen=True)
class Miss:
    key: str
    picture: str | None
    ours: str
    theirs: str
    truth: str | None


def render_report(bundle: Bundle, exam: Exam, marks: Marks) -> str:
    is_dense = bundle.blueprint.task == "segmentation"
    return render(
        "transfer_engine.bundles",
        "report.html.jinja",
        {},
        bundle=bundle,
        metrics=bundle.metrics,
        rival=bundle.rival and RIVALS[bundle.rival],
        charts=stage_charts(bundle.stages),
        classes=_weakest_classes(exam, marks, is_dense),
        misses=_misses(bundle, exam, marks),
        masks=_masks(exam, bundle.rival) if is_dense else [],
        is_dense=is_dense,
    )


def stage_charts(stages: list[dict[str, Any]]) -> list[tuple[dict[str, Any], list[LineChart]]]:
    return [(stage, _charts(stage)) for stage in stages]


def _charts(stage: dict[str, Any]) -> list[LineChart]:
    scores = {name.replace("mean_iou", "mean IoU"): curve for name, curve in stage["curves"].items()}
    loss = LineChart.of({"loss": scores.pop("loss")}, "step")
    return [loss, LineChart.of(scores, "step")] if scores else [loss]


def _weakest_classes(exam: Exam, marks: Marks, is_dense: bool) -> list[tuple[int, str, float, float]]:
    if marks.ours is None or marks.theirs is None or exam.examples.truth is None:
        return []
    ours, theirs = (c.ious() if is_dense else c.recalls() for c in (marks.ours, marks.theirs))
    rows = [(n, name, ours[n], theirs[n]) for n, name in enumerate(exam.examples.truth.names)]
    return sorted((row for row in rows if np.isfinite(row[2])), key=lambda row: row[2])[:SHOWN_CLASSES]


def _misses(bundle: Bundle, exam: Exam, marks: Marks) -> list[Miss]:
    """Where the model differs from the truth, or from its rival if its classes are not the truth's."""
    if marks.answers is None:
        return []
    examples, names, (ours, theirs, true) = exam.examples, bundle.classes, marks.answers
    has_truth = true is not None and not exam.clusters
    expected = true if true is not None and has_truth else theirs
    wrong = np.flatnonzero(ours != expected)
    wrong = wrong[evenly(len(wrong), SHOWN_IMAGES)]
    rows = examples.rows[wrong].tolist()
    pictures = thumbnails(examples.dataset, rows)
    return [
        Miss(
            examples.dataset.keys[row],
            pictures[row],
            names[ours[n]],
            names[theirs[n]],
            names[expected[n]] if has_truth else None,
        )
        for n, row in zip(wrong, rows, strict=True)
    ]


def _masks(exam: Exam, rival: Rival | None) -> list[dict[str, str]]:
    examples, shown = exam.examples, []
    palette = np.array(
        [
            *(
                ImageColor.getrgb(colour(n))
                for n in range(len(examples.truth.names) if examples.truth else exam.classes)
            ),
            (0, 0, 0),
        ],
        np.uint8,
    )  # void is -1
    chosen = evenly(len(examples), SHOWN_MASKS)
    for row, (ours, theirs, true) in zip(examples.rows[chosen].tolist(), exam.answers(chosen), strict=True):
        image = examples.dataset.image(row, enough=MASK_WIDTH)
        size = MASK_WIDTH, min(2 * MASK_WIDTH, max(1, round(MASK_WIDTH * image.height / image.width)))
        image = image.resize(size)
        pictures = {examples.dataset.keys[row]: data_url(image)}
        for title, mask in (("truth", true), (rival, theirs), ("model", ours)):
            if title is not None and mask is not None:
                colours = Image.fromarray(palette[mask[0]]).resize(size, Image.Resampling.NEAREST)
                pictures[title] = data_url(Image.blend(image, colours, 0.7))
        shown.append(pictures)
    return shown
