"""Measuring a trained student, and writing its bundle."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save

from embedstore import Progress, Space
from embedstore.io.files import sha256_of
from embedstore.io.outputs import output_folder
from embedstore.progress import OnProgress
from embedstore.sources.rows import Failure
from embedstore.views import WHOLE_IMAGE
from transfer_engine.bundles import bundle as files
from transfer_engine.bundles.bundle import Bundle
from transfer_engine.bundles.exporting import export_onnx, measure_speed
from transfer_engine.bundles.report import render_report
from transfer_engine.examples.marking import Exam
from transfer_engine.examples.reading import read_views
from transfer_engine.networks.students import Student
from transfer_engine.training.checkpoints import for_saving
from transfer_engine.training.stages import History

CHECKED_IMAGES = 16
CURVE_POINTS = 200


@dataclass(frozen=True)
class Outcome:
    """What training leaves. `record` has the bundle's `data` and `settings`."""

    student: Student
    classes: list[str]
    name_sources: list[str]
    mask_values: list[int] | None
    exam: Exam
    scored_on: str
    spaces: Sequence[Space]
    record: dict[str, Any]
    histories: Sequence[History]
    notes: list[str]
    skipped: list[Failure]


def write_bundle(outcome: Outcome, out: Path, on_progress: OnProgress) -> Bundle:
    student, exam = outcome.student, outcome.exam
    on_progress(Progress("Scoring and exporting", 0, 2))
    marks = exam.mark()
    rows = exam.examples.sample(CHECKED_IMAGES).rows.tolist()
    pixels = np.concatenate(
        [
            read_views(exam.examples.dataset, row, [WHOLE_IMAGE], student.blueprint.preprocessing)
            for row in rows
        ]
    )
    on_progress(Progress("Scoring and exporting", 1, 2))

    with output_folder(out, files.OUTPUT_KIND) as folder:
        (folder / files.WEIGHTS).write_bytes(save(for_saving(student.state_dict())))
        difference = export_onnx(student, pixels, folder / files.ONNX)
        metrics: dict[str, Any] = {"accuracy": None, **marks.figures(student.blueprint.task)}
        metrics |= {
            "scored_on": outcome.scored_on,
            "scored_images": len(exam.examples),
            "parameters": sum(parameter.numel() for parameter in student.parameters()),
            "onnx_bytes": (folder / files.ONNX).stat().st_size,
            "onnx_difference": difference,
        }
        bundle = Bundle(
            path=out,
            blueprint=student.blueprint,
            classes=outcome.classes,
            name_sources=outcome.name_sources,
            mask_values=outcome.mask_values,
            metrics=metrics | measure_speed(folder / files.ONNX, pixels),
            spaces=list(map(_without_paths, outcome.spaces)),
            stages=list(map(_thinned, outcome.histories)),
            checksums={name: sha256_of(folder / name) for name in (files.WEIGHTS, files.ONNX)},
            notes=outcome.notes,
            skipped=outcome.skipped,
            **outcome.record,
        )
        (folder / files.REPORT).write_text(render_report(bundle, exam, marks), encoding="utf-8")
        (folder / files.RECORD).write_text(json.dumps(bundle.to_json(), indent=2), encoding="utf-8")
    on_progress(Progress("Scoring and exporting", 2, 2))
    return bundle


def _without_paths(space: Space) -> dict[str, Any]:
    """A bundle gets shipped, and needs no teacher."""
    return space.to_json() | {"name": Path(space.name).name if space.folder else space.name, "folder": None}


def _thinned(history: History) -> dict[str, Any]:
    def thin(curve: list[tuple[int, float]]) -> list[list[float]]:
        runs = np.array_split(np.array(curve), min(len(curve), CURVE_POINTS))
        return [[int(run[-1, 0]), round(float(run[:, 1].mean()), 5)] for run in runs]

    return asdict(history) | {"curves": {name: thin(curve) for name, curve in history.curves.items()}}
