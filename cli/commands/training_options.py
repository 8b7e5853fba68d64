"""The options that the commands that train share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from cli.options import DATA_HELP
from embedstore.errors import InputError

PANEL = "Models"
LABELLED_HELP = f"Labelled images, or a folder with images/ and masks/. {DATA_HELP}"

BundleOut = Annotated[Path, Option(help="The folder for the model bundle.")]
Test = Annotated[str | None, Option(metavar="DATA", help="Labelled images to score on, and never train on.")]
Labels = Annotated[Path | None, Option(help="A table (key, label) in place of --labelled's folder names.")]
Classes = Annotated[Path | None, Option(help="The names of the masks' values from 0, one a line.")]
Void = Annotated[str, Option(metavar="N", help="The masks' value for pixels to ignore, or none.")]
ImageSize = Annotated[int | None, Option(metavar="N", help="The longer side of the network's input.")]
StepSize = Annotated[int | None, Option(metavar="N", help="Images in one training step.")]
Rate = Annotated[float | None, Option(help="The peak learning rate.")]


def void_value(void: str) -> int | None:
    if not (void.isdecimal() or void.casefold() == "none"):
        raise InputError(f"--void must be a whole number, or none, not '{void}'.")
    return int(void) if void.isdecimal() else None
