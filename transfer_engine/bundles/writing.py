"""Measuring a trained network, and writing its bundle."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from embedstore import Progress, Space
from embedstore.io.files import sha256_of
from embedstore.io.outputs import output_folder
from embedstore.sources.rows import Failure
from transfer_engine.bundles import bundle as files
from transfer_engine.bundles.bundle import Bundle, Rival
from transfer_engine.bundles.exporting import export_onnx, measure_speed
from transfer_engine.bundles.report import render_report
from transfer_engine.examples.marking import Exam
from transfer_engine.examples.reading import read_whole
from transfer_engine.networks.blueprint import Blueprint, TunedBlueprint
from transfer_engine.networks.heads import Head
from transfer_engine.networks.network import Network
from transfer_engine.networks.tuned import TunedNetwork
from transfer_engine.training.checkpoints import for_saving
from transfer_engine.training.loop import Trainer
from transfer_engine.training.stages import History

CHECKED_IMAGES = 16
STAGE = "Scoring and saving"


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What training leaves. `record` has the bundle's `data` and `settings`, and `figures` more `metrics`.

    `network` may be a head alone, with the `body` that it came with. `exam` compares it with its `rival`.
    """

    blueprint: Blueprint | TunedBlueprint
    network: Network | Head
    body: dict[str, torch.Tensor] = field(default_factory=dict)
    classes: list[str]
    name_sources: list[str]
    mask_values: list[int] | None
    exam: Exam
    rival: Rival = "teacher"
    scored_on: str
    spaces: Sequence[Space]
    record: dict[str, Any]
    figures: dict[str, Any] = field(default_factory=dict)
    histories: Sequence[History]
    notes: list[str]
    skipped: list[Failure]
    onnx: bool = True

    def weights(self) -> dict[str, torch.Tensor]:
        return self.body | self.network.state_dict(prefix="head." if isinstance(self.network, Head) else "")


def write_bundle(outcome: Outcome, out: Path, trainer: Trainer) -> Bundle:
    """Once it is written, the checkpoints are discarded."""
    blueprint, exam, on_progress = outcome.blueprint, outcome.exam, trainer.on_progress
    on_progress(Progress(STAGE, 0, 2))
    marks = exam.mark()
    on_progress(Progress(STAGE, 1, 2))
    metrics: dict[str, Any] = {
        "accuracy": None,
        **marks.figures(blueprint.task, outcome.rival),
        "compared_with": outcome.rival,
        "scored_on": outcome.scored_on,
        "scored_images": len(exam.examples),
        **_parameter_counts(outcome.network),
        **outcome.figures,
    }
    with output_folder(out, files.OUTPUT_KIND) as folder:
        (folder / files.WEIGHTS).write_bytes(save(for_saving(outcome.weights())))
        if isinstance(blueprint, TunedBlueprint):
            blueprint.model.write(folder)
        metrics |= _export(outcome, folder / files.ONNX) if outcome.onnx else {}
        bundle = Bundle(
            path=out,
            blueprint=blueprint,
            classes=outcome.classes,
            name_sources=outcome.name_sources,
            mask_values=outcome.mask_values,
            metrics=metrics,
            spaces=list(map(_without_paths, outcome.spaces)),
            stages=[history.thinned() for history in outcome.histories],
            checksums={file.name: sha256_of(file) for file in sorted(folder.glob("model.*"))},
            notes=outcome.notes,
            skipped=outcome.skipped,
            **outcome.record,
        )
        (folder / files.REPORT).write_text(render_report(bundle, exam, marks), encoding="utf-8")
        (folder / files.RECORD).write_text(json.dumps(bundle.to_json(), indent=2), encoding="utf-8")
    trainer.checkpoints.discard()
    on_progress(Progress(STAGE, 2, 2))
    return bundle


def trained_parameters(network: Network | Head) -> int:
    return sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)


def _parameter_counts(network: Network | Head) -> dict[str, int]:
    """Without the backbone at hand, `parameters` is not known."""
    counts = {} if isinstance(network, Head) else {"parameters": sum(p.numel() for p in network.parameters())}
    return counts | {"trained_parameters": trained_parameters(network)}


def _export(outcome: Outcome, file: Path) -> dict[str, float]:
    blueprint, network, shown = (
        outcome.blueprint,
        outcome.network,
        outcome.exam.examples.sample(CHECKED_IMAGES),
    )
    if isinstance(network, Head):
        assert isinstance(blueprint, TunedBlueprint)
        network = TunedNetwork(blueprint, network)
        network.load_state_dict(outcome.weights())
    pixels = read_whole(shown, blueprint.preprocessing)
    difference = export_onnx(network, pixels, file)
    return {"onnx_bytes": file.stat().st_size, "onnx_difference": difference} | measure_speed(file, pixels)


def _without_paths(space: Space) -> dict[str, Any]:
    """A bundle gets shipped, and needs no teacher."""
    return space.to_json() | {"name": Path(space.name).name if space.folder else space.name, "folder": None}
