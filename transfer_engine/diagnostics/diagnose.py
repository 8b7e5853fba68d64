"""Comparing backbones layer by layer, and saying which features to cache."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from embedstore import Dataset, InputError, Store
from embedstore.backbones.catalogue import preset_models
from embedstore.io.files import user_path
from embedstore.io.outputs import check_output_folder, output_folder
from embedstore.sources.rows import Failure
from embedstore.store.keys import first_equal
from embedstore.store.store import Data, Model, as_list
from transfer_engine.diagnostics.examining import Conflicts, Findings, examine
from transfer_engine.diagnostics.probes import FOLDS, cues_of
from transfer_engine.diagnostics.report import render_report
from transfer_engine.examples.classes import class_numbers, classified
from transfer_engine.examples.examples import Examples

OUTPUT_KIND = "diagnosis"
IMAGES = (2 * FOLDS, 4096)
# The best of two dozen layers beats the usual output by a standard error or so through luck alone.
STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Diagnosis:
    """`recommended` is a name for `--model`, or None without labels. `models` has each one's measurements."""

    images: int
    recommended: str | None
    advice: str
    models: dict[str, dict[str, Any]]
    skipped: list[Failure] = field(default_factory=list)


def diagnose(
    data: Data,
    out: str | Path,
    *,
    models: Model | Sequence[Model] | None = None,
    labels: str | Path | None = None,
    cue_conflict: Data | None = None,
    images: int = 256,
    seed: int = 0,
    store: Store | None = None,
) -> Diagnosis:
    """Measures a random sample of `images`, and writes report.html and diagnosis.json to the folder `out`.

    The probes take their classes from the table `labels`, or else from the data. The images of `cue_conflict`
    have the shape of one class and the texture of another, and are named SHAPE-TEXTURE.
    """
    store, folder = store or Store(), user_path(out)
    if not IMAGES[0] <= images <= IMAGES[1]:
        raise InputError(f"--images must be from {IMAGES[0]} to {IMAGES[1]:,}, not {images}.")
    check_output_folder(folder, OUTPUT_KIND)
    spaces = store.spaces_of(as_list(models) or preset_models())
    for space in spaces:
        if space.backbone is None or not space.backbone.is_whole:
            raise InputError(f"'{space.name}' is not a whole model; name it without anything after an @.")

    dataset = store.load(data, spaces[0])
    examples = _sample(dataset, None if labels is None else user_path(labels), images, seed)
    conflicts = None
    if cue_conflict is not None:
        if examples.truth is None:
            raise InputError(
                "--cue-conflict needs classes to tell apart; give DATA a folder for each, or --labels."
            )
        conflicting = store.load(cue_conflict, spaces[0])
        chosen = Examples(conflicting, np.arange(len(conflicting))).sample(IMAGES[1])
        conflicts = Conflicts(chosen, cues_of(conflicting.keys, examples.truth.names)[chosen.rows])

    findings = [examine(space, examples, conflicts, seed, store) for space in spaces]
    measured = {
        found.space.name: {
            "accuracy": float(found.hits[found.space.name].mean()) if found.hits else None,
            "shape_bias": found.shape_bias,
            "curves": found.curves,
        }
        for found in findings
    }
    diagnosis = Diagnosis(len(examples), *advise(findings), measured, dataset.failures)
    with output_folder(folder, OUTPUT_KIND) as staging:
        report = render_report(examples, findings, diagnosis.recommended, diagnosis.advice)
        (staging / "report.html").write_text(report, encoding="utf-8")
        record = {name: value for name, value in asdict(diagnosis).items() if name != "skipped"}
        (staging / "diagnosis.json").write_text(json.dumps(record, indent=2), encoding="utf-8")
    return diagnosis


def advise(findings: Sequence[Findings]) -> tuple[str | None, str]:
    """A model's usual output, unless some layer is clearly better on the same images."""
    hits = {name: right for found in findings for name, right in found.hits.items()}
    if not hits:
        return (
            None,
            "Without labels no layer can be shown to beat a model's usual output; keep that, "
            "or give --labels.",
        )
    usual = max((found.space.name for found in findings), key=lambda name: hits[name].mean())
    best = max(hits, key=lambda name: hits[name].mean())
    gain, disagreements = int(hits[best].sum() - hits[usual].sum()), int((hits[best] != hits[usual]).sum())
    ours, theirs = (f"{hits[name].mean():.1%}" for name in (best, usual))
    if gain > STANDARD_ERRORS * math.sqrt(disagreements):
        return (
            best,
            f"Cache {best}: a probe on it is right on {ours}, "
            f"against {theirs} for the usual output of {usual}.",
        )
    doubt = f" The best layer, {best}, has {ours}, which on so few images could be luck." if gain else ""
    return usual, f"Cache {usual} as it is: a probe on it is right on {theirs}.{doubt}"


def _sample(dataset: Dataset, labels: Path | None, count: int, seed: int) -> Examples:
    """In random order, and with no image twice: a probe would meet its copy in another fold."""
    has_classes = labels is not None or len(set(dataset.labels) - {None}) > 1
    examples = classified(dataset, labels) if has_classes else Examples(dataset, np.arange(len(dataset)))
    keys = dataset.vector_keys()[examples.rows]
    distinct = np.flatnonzero(first_equal(keys, keys) == np.arange(len(keys)))
    sample = examples[np.random.default_rng(seed).permutation(distinct)[:count]]
    if len(sample) < IMAGES[0]:
        raise InputError(f"'{dataset.name}' has only {len(sample)} usable images; give at least {IMAGES[0]}.")
    if has_classes and len(set(class_numbers(sample).tolist())) < 2:
        raise InputError("The images that were drawn are all of one class; label another, or raise --images.")
    return sample
