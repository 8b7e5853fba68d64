"""Commands that train small models."""

import os
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

import transfer_engine
from cli.options import DATA_HELP, Device, Json, Models, Preset, Seed, StorePath, chosen_models, open_store
from cli.terminal import complain, print_json, report_skipped, say
from embedstore.errors import InputError

if TYPE_CHECKING:
    from transfer_engine import Bundle, Forecast

PANEL = "Models"
app = typer.Typer()


@app.command(rich_help_panel=PANEL)
def distill(
    out: Annotated[Path, Option(help="The folder for the model bundle.")],
    labelled: Annotated[
        str | None,
        Option(metavar="DATA", help=f"Labelled images, or a folder with images/ and masks/. {DATA_HELP}"),
    ] = None,
    from_run: Annotated[
        Path | None, Option(metavar="RUN", help="A discovery run as the teacher, in place of --labelled.")
    ] = None,
    transfer: Annotated[str | None, Option(metavar="DATA", help="Unlabelled images to learn from.")] = None,
    gallery: Annotated[
        str | None, Option(metavar="DATA", help="Retrieve the transfer set from these.")
    ] = None,
    transfer_size: Annotated[int | None, Option(min=1, metavar="N", help="How many to retrieve.")] = None,
    test: Annotated[
        str | None, Option(metavar="DATA", help="Labelled images to score on, and never train on.")
    ] = None,
    labels: Annotated[
        Path | None, Option(help="A table (key, label) in place of --labelled's folder names.")
    ] = None,
    classes: Annotated[Path | None, Option(help="The names of the masks' values from 0, one a line.")] = None,
    void: Annotated[str, Option(metavar="N", help="The masks' value for pixels to ignore, or none.")] = "255",
    method: Annotated[
        str,
        Option(
            help="task; or to compare: agnostic-image, agnostic-patch, agnostic-contrastive, scratch, "
            "finetune."
        ),
    ] = "task",
    student: Annotated[
        str | None,
        Option(
            show_default="mobilenetv4_conv_small", help="Any timm model, such as fastvit_s12, or its folder."
        ),
    ] = None,
    pretrained: Annotated[
        bool | None,
        Option(show_default="pretrained", help="Whether the student starts from its published weights."),
    ] = None,
    image_size: Annotated[
        int | None, Option(metavar="N", help="The longer side of the student's input.")
    ] = None,
    views: Annotated[
        int | None, Option(metavar="N", help="Views of each transfer image that the teacher embeds.")
    ] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="Passes over the transfer set.")] = None,
    finetune_epochs: Annotated[int | None, Option(metavar="N", help="Passes over the labels.")] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Images in one training step.")] = None,
    rate: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    temperature: Annotated[float | None, Option(help="Softens the teacher's answers.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Stop after the estimate of time and disk.")] = False,
    models: Models = None,
    preset: Preset = None,
    seed: Seed = 0,
    device: Device = None,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Train a small model from a few labels, or from a discovery run.

    embedstore distill --labelled labelled/ --transfer unlabelled/ --out model/

    Sizes and lengths that you leave out are chosen to suit the data and the device.
    After an interruption, the same command goes on where it was.
    """
    if not (void.isdecimal() or void.casefold() == "none"):
        raise InputError(f"--void must be a whole number, or none, not '{void}'.")
    recipe = transfer_engine.Recipe(
        method=method,
        student=student,
        pretrained=pretrained,
        image_size=image_size,
        views=views,
        epochs=epochs,
        finetune_epochs=finetune_epochs,
        batch_size=batch_size,
        rate=rate,
        temperature=temperature,
        seed=seed,
    )

    def show_forecast(forecast: "Forecast") -> None:
        for line in [*forecast.notes, *_describe_forecast(forecast)]:
            complain(line)
        if dry_run:
            if as_json:
                print_json(asdict(forecast))
            raise typer.Exit

    is_launched = "TORCHELASTIC_RUN_ID" in os.environ
    if dry_run and is_launched:
        raise InputError("--dry-run needs one process; run it without torchrun.")
    with open_store(store_path, device) as store:
        bundle = transfer_engine.distill(
            out,
            labelled=labelled,
            transfer=transfer,
            gallery=gallery,
            transfer_size=transfer_size,
            from_run=from_run,
            test=test,
            labels=labels,
            classes=classes,
            void=int(void) if void.isdecimal() else None,
            models=chosen_models(models, preset),
            recipe=recipe,
            store=store,
            on_forecast=show_forecast,
        )
    if not is_launched or os.environ["RANK"] == "0":
        _show_bundle(bundle, as_json)


def _describe_forecast(forecast: "Forecast") -> list[str]:
    height, width = forecast.size
    teacher = (
        f"The teacher has {forecast.vectors:,} views to embed, once: "
        f"about {_duration(forecast.embedding_seconds)} and {forecast.bytes / 1e6:,.1f} MB of disk."
        if forecast.vectors
        else "The store holds all that the teacher needs."
    )
    return [
        teacher,
        f"Training {forecast.student} at {width}x{height} pixels takes {forecast.steps:,} steps: "
        f"about {_duration(forecast.training_seconds)}.",
    ]


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:,.1f} hours"


def _show_bundle(bundle: "Bundle", as_json: bool) -> None:
    skipped, metrics = report_skipped(bundle.skipped), bundle.metrics
    if as_json:
        record = {
            name: value for name, value in bundle.to_json().items() if name not in ("stages", "metrics")
        }
        return print_json({"out": bundle.path} | metrics | record | {"skipped": skipped})
    is_dense = bundle.blueprint.task == "segmentation"
    name, title = ("mean_iou", "mean IoU") if is_dense else ("accuracy", "accuracy")
    score = (
        f"{title} {metrics[name]:.1%} (the teacher's is {metrics[f'teacher_{name}']:.1%}), "
        if metrics.get(name) is not None
        else ""
    )
    say(
        f"On {metrics['scored_images']:,} {metrics['scored_on']}: {score}agreement with the teacher "
        f"{metrics['agreement']:.1%}."
    )
    say(
        f"{bundle.path / 'model.onnx'} is {metrics['onnx_bytes'] / 1e6:.1f} MB, and takes "
        f"{metrics['latency_ms']:.1f} ms an image ({metrics['images_per_second']:,.0f} images/s in batches)."
    )
    say(
        f"Open {bundle.path / 'report.html'}, or: embedstore predict {shlex.quote(str(bundle.path))} "
        f"new-images/ --out {'masks/' if is_dense else 'labels.csv'}"
    )
