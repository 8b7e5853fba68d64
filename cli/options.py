"""The arguments and options that commands share."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from cli.terminal import suggest_store
from embedstore.errors import InputError

if TYPE_CHECKING:
    from embedstore import Store

SOURCE_HELP = "A folder, .tar, .zip, .parquet, list of paths or brace pattern, on disk or at a URL."
DATA_HELP = f"{SOURCE_HELP} Or a dataset's name."

Data = Annotated[str, Argument(metavar="DATA", help=DATA_HELP)]
RunFolder = Annotated[Path, Argument(metavar="RUN", help="A folder that `discover` wrote.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="The same seed gives the same result.")]
StorePath = Annotated[
    str | None,
    Option(
        "--store",
        envvar="EMBEDSTORE_HOME",
        metavar="PATH",
        show_default="your data folder",
        help="The folder or bucket that keeps the vectors.",
    ),
]
Device = Annotated[str | None, Option(show_default="the best present", help="cpu, cuda, cuda:N or mps.")]
Models = Annotated[
    list[str] | None,
    Option(
        "--model", "-m", help="A name from `models`, open_clip:ARCH/TAG, timm:NAME or a folder. Repeatable."
    ),
]
Preset = Annotated[
    str | None,
    Option(help="A set of models: default (clip-vit-b32, dinov2-s) or paper (clip-vit-l14, dinov2-g)."),
]
BatchSize = Annotated[int | None, Option(min=1, metavar="N", help="Images in one forward pass.")]

Fast = Annotated[
    bool, Option("--fast", help="Run the models in a quicker, less exact way, in spaces of their own.")
]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Spread the work over this Ray cluster.")]


def chosen_models(models: list[str] | None, preset: str | None, fast: bool = False) -> list[str] | None:
    from embedstore.backbones.catalogue import preset_models
    from embedstore.spaces import FAST_SUFFIX

    if models and preset:
        raise InputError("--model and --preset both choose the models; give only one.")
    models = preset_models(preset) if preset else models
    return (
        [name.removesuffix(FAST_SUFFIX) + FAST_SUFFIX for name in models or preset_models()]
        if fast
        else models
    )


def as_data(name: str, store: "Store") -> str:
    """A dataset's name as DATA, which a folder of the same name would make ambiguous."""
    from embedstore.store.naming import DATASET_PREFIX, dataset_named

    with suppress(InputError):
        dataset_named(store.layout, name)
        return name
    return DATASET_PREFIX + name


@contextmanager
def open_store(
    path: str | Path | None, device: str | None = None, batch_size: int | None = None, ray: str | None = None
) -> Iterator["Store"]:
    """A store whose progress shows on stderr until the block ends."""
    from cli.progress import progress_display
    from embedstore import Store
    from embedstore.io.places import absolute
    from embedstore.store.layout import default_address

    suggest_store(str(path) if path and absolute(path) != absolute(default_address()) else None)
    with progress_display() as on_progress:
        yield Store(path, device=device, batch_size=batch_size, ray=ray, on_progress=on_progress)
