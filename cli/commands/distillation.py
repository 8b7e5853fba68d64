"""The command that trains small models."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

import transfer_engine
from cli.commands.bundle_summary import is_launched, show_bundle
from cli.commands.training_options import (
    LABELLED_HELP,
    PANEL,
    BundleOut,
    Classes,
    ImageSize,
    Labels,
    Rate,
    StepSize,
    Test,
    Void,
    void_value,
)
from cli.help import Command
from cli.options import Device, Json, Models, Preset, Seed, StorePath, chosen_models, open_store
from cli.terminal import complain, describe_bytes, print_json
from embedstore.errors import InputError

if TYPE_CHECKING:
    from transfer_engine import Forecast

app = typer.Typer()


@app.command(cls=Command, rich_help_panel=PANEL)
def distill(
    out: BundleOut,
    labelled: Annotated[str | None, Option(metavar="DATA", help=LABELLED_HELP)] = None,
    from_run: Annotated[
        Path | None, Option(metavar="RUN", help="A discovery run as the teacher, in place of --labelled.")
    ] = None,
    transfer: Annotated[str | None, Option(metavar="DATA", help="Unlabelled images to learn from.")] = None,
    gallery: Annotated[
        str | None, Option(metavar="DATA", help="Retrieve the transfer set from these.")
    ] = None,
    transfer_size: Annotated[int | None, Option(min=1, metavar="N", help="How many to retrieve.")] = None,
    test: Test = None,
    labels: Labels = None,
    classes: Classes = None,
    void: Void = "255",
    method: Annotated[
        str,
        Option(
            help="task; or to compare: agnostic-image, agnostic-patch, agnostic-contrastive, "
            "self-supervised, scratch, finetune."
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
    image_size: ImageSize = None,
    views: Annotated[
        int | None, Option(metavar="N", help="Views of each transfer image that the teacher embeds.")
    ] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="Passes over the transfer set.")] = None,
    finetune_epochs: Annotated[int | None, Option(metavar="N", help="Passes over the labels.")] = None,
    batch_size: StepSize = None,
    rate: Rate = None,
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

    if dry_run and is_launched():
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
            void=void_value(void),
            models=chosen_models(models, preset),
            recipe=recipe,
            store=store,
            on_forecast=show_forecast,
        )
    show_bundle(bundle, as_json, with_notes=False)


def _describe_forecast(forecast: "Forecast") -> list[str]:
    height, width = forecast.size
    teacher = (
        f"The teacher has {forecast.vectors:,} views to embed, once: "
        f"about {_duration(forecast.embedding_seconds)} and {describe_bytes(forecast.bytes)} of disk."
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
