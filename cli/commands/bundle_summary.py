"""What a command that trained a model says at its end."""

import os
import shlex
from typing import TYPE_CHECKING, Any

from cli.terminal import (
    complain,
    describe_bytes,
    new_file,
    new_folder,
    print_json,
    report_skipped,
    say,
    suggest,
)

if TYPE_CHECKING:
    from transfer_engine import Bundle


def is_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_leader() -> bool:
    """Of the processes that torchrun starts, one speaks."""
    return not is_launched() or os.environ["RANK"] == "0"


def show_bundle(bundle: "Bundle", as_json: bool, with_notes: bool = True) -> None:
    if not is_leader():
        return
    skipped, metrics, folder = report_skipped(bundle.skipped), bundle.metrics, shlex.quote(str(bundle.path))
    for note in bundle.notes if with_notes else ():
        complain(note)
    if as_json:
        record = {
            name: value for name, value in bundle.to_json().items() if name not in ("stages", "metrics")
        }
        return print_json({"out": bundle.path} | metrics | record | {"skipped": skipped})
    if trials := metrics.get("trials"):
        scores = ", ".join(f"{method} {score:.1%}" for method, score in trials.items())
        say(f"Chose {bundle.settings['method']} on a fifth of the labels: {scores}.")
    if scores := _scores(bundle, metrics):
        say(f"On {metrics['scored_images']:,} {metrics['scored_on']}: {scores}.")
    for role, row in metrics.get("distributions", {}).items():
        say(f"On the {role} distribution: {_scores(bundle, row)}.")
    if "head" in bundle.to_json():
        share = (
            f", {metrics['trained_parameters'] / metrics['parameters']:.2%} of all"
            if "parameters" in metrics
            else ""
        )
        say(
            f"Trained {metrics['trained_parameters']:,} parameters{share}. To embed with it: --model {folder}"
        )
    if "onnx_bytes" in metrics:
        say(
            f"{bundle.path / 'model.onnx'} is {describe_bytes(metrics['onnx_bytes'])}, and takes "
            f"{metrics['latency_ms']:.1f} ms an image ({metrics['images_per_second']:,.0f} images/s in "
            "batches)."
        )
    say(f"Open {bundle.path / 'report.html'}.")
    out = new_folder("masks") if bundle.mask_values else new_file("labels", ".csv")
    suggest("predict", bundle.path, "new-images/", "--out", out)


def _scores(bundle: "Bundle", figures: dict[str, Any]) -> str:
    from transfer_engine.bundles.bundle import RIVALS

    name, title = ("mean_iou", "mean IoU") if bundle.mask_values else ("accuracy", "accuracy")
    score, rival = figures.get(name), bundle.rival
    if rival is None:
        return "" if score is None else f"{title} {score:.1%}"
    agreement = f"agreement with {RIVALS[rival]} {figures['agreement']:.1%}"
    if score is None:
        return agreement
    return f"{title} {score:.1%} ({RIVALS[rival]}'s is {figures[f'{rival}_{name}']:.1%}), {agreement}"
