"""The command that looks inside backbones."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import transfer_engine
from cli.commands.training_options import PANEL
from cli.help import Command
from cli.options import Data, Device, Json, Models, Preset, Seed, StorePath, chosen_models, open_store
from cli.terminal import flags, new_folder, print_json, report_skipped, say, suggest

app = typer.Typer()


@app.command(cls=Command, rich_help_panel=PANEL)
def diagnose(
    data: Data,
    out: Annotated[Path, Option(help="The folder for the report.")] = Path("diagnosis"),
    labels: Annotated[
        Path | None, Option(show_default="folder names", help="A table of labels: key, label.")
    ] = None,
    cue_conflict: Annotated[
        str | None,
        Option(
            metavar="DATA", help="Images of one class's shape and another's texture, named SHAPE-TEXTURE."
        ),
    ] = None,
    images: Annotated[int, Option(metavar="N", help="How many to look at.")] = 256,
    models: Models = None,
    preset: Preset = None,
    seed: Seed = 0,
    device: Device = None,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Compare backbones layer by layer, and learn which features to cache.

    embedstore diagnose labelled/ --model dinov2-s --model clip-vit-b32 --out diagnosis/
    """
    with open_store(store_path, device) as store:
        result = transfer_engine.diagnose(
            data,
            out,
            models=chosen_models(models, preset),
            labels=labels,
            cue_conflict=cue_conflict,
            images=images,
            seed=seed,
            store=store,
        )
    skipped = report_skipped(result.skipped)
    if as_json:
        return print_json({"out": out} | asdict(result) | {"skipped": skipped})
    say(result.advice)
    say(f"Open {out / 'report.html'}.")
    suggest("discover", data, *flags(model=result.recommended or list(result.models), out=new_folder("run")))
