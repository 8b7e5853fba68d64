"""A bundle's report: its figures, its curves, and some of its answers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from embedstore.arrays import evenly
from embedstore.reports.charts import LineChart, colour
from embedstore.reports.pages import render
from embedstore.reports.thumbnails import data_url, thumbnails
from transfer_engine.bundles.bundle import Bundle
from transfer_engine.examples.marking import Exam, Marks

SHOWN_CLASSES = 40
SHOWN_IMAGES = 20
SEARCHED_IMAGES = 1000
SHOWN_MASKS = 4
MASK_WIDTH = 320


@dataclass(frozen=True)
class Miss:
    key: str
    picture: str | None
    student: str
    teacher: str
    truth: str | None


def render_report(bundle: Bundle, exam: Exam, marks: Marks) -> str:
    is_dense = bundle.blueprint.task == "segmentation"
    return render(
        "transfer_engine.bundles",
        "report.html.jinja",
        {},
        bundle=bundle,
        metrics=bundle.metrics,
        charts=[(stage, _charts(stage)) for stage in bundle.stages],
        classes=_weakest_classes(exam, marks, is_dense),
        misses=[] if is_dense else _misses(bundle, exam),
        masks=_masks(exam) if is_dense else [],
        is_dense=is_dense,
    )


def _charts(stage: dict[str, Any]) -> list[LineChart]:
    scores = {name.replace("mean_iou", "mean IoU"): curve for name, curve in stage["curves"].items()}
    loss = LineChart.of({"loss": scores.pop("loss")}, "step")
    return [loss, LineChart.of(scores, "step")] if scores else [loss]


def _weakest_classes(exam: Exam, marks: Marks, is_dense: bool) -> list[tuple[int, str, float, float]]:
    if marks.student is None or marks.teacher is None or exam.examples.truth is None:
        return []
    student, teacher = (c.ious() if is_dense else c.recalls() for c in (marks.student, marks.teacher))
    rows = [(n, name, student[n], teacher[n]) for n, name in enumerate(exam.examples.truth.names)]
    return sorted((row for row in rows if np.isfinite(row[2])), key=lambda row: row[2])[:SHOWN_CLASSES]


def _misses(bundle: Bundle, exam: Exam) -> list[Miss]:
    """Where the student differs from the truth, or from the teacher if its classes are not the truth's."""
    examples, names = exam.examples, bundle.classes
    chosen = evenly(len(examples), SEARCHED_IMAGES)
    student, teacher, true = zip(*exam.answers(chosen), strict=True)
    ours, theirs = np.concatenate(student), np.concatenate(teacher)
    has_truth = examples.truth is not None and not exam.clusters
    expected = np.concatenate(true) if has_truth else theirs
    wrong = np.flatnonzero(ours != expected)
    wrong = wrong[evenly(len(wrong), SHOWN_IMAGES)]
    rows = examples.rows[chosen[wrong]].tolist()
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


def _masks(exam: Exam) -> list[dict[str, str]]:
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
    for row, (student, teacher, true) in zip(
        examples.rows[chosen].tolist(), exam.answers(chosen), strict=True
    ):
        image = examples.dataset.image(row, enough=MASK_WIDTH)
        size = MASK_WIDTH, min(2 * MASK_WIDTH, max(1, round(MASK_WIDTH * image.height / image.width)))
        image = image.resize(size)
        pictures = {examples.dataset.keys[row]: data_url(image)}
        for title, mask in (("truth", true), ("teacher", teacher), ("student", student)):
            if mask is not None:
                colours = Image.fromarray(palette[mask[0]]).resize(size, Image.Resampling.NEAREST)
                pictures[title] = data_url(Image.blend(image, colours, 0.7))
        shown.append(pictures)
    return shown
