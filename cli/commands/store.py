"""Commands that fill the store and show what it holds."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from cli.help import Command
from cli.options import (
    SOURCE_HELP,
    BatchSize,
    Data,
    Device,
    Fast,
    Json,
    Models,
    Preset,
    Ray,
    StorePath,
    as_data,
    chosen_models,
    open_store,
)
from cli.terminal import (
    describe_bytes,
    describe_counts,
    new_folder,
    print_json,
    print_table,
    report_skipped,
    say,
    suggest,
)
from embedstore.errors import InputError

if TYPE_CHECKING:
    from embedstore import Dataset

PANEL = "The store"
app = typer.Typer()


@app.command(cls=Command, rich_help_panel=PANEL)
def embed(
    source: Annotated[str, Argument(metavar="SOURCE", help=SOURCE_HELP)],
    name: Annotated[str | None, Option(show_default="the source's", help="The dataset's name.")] = None,
    models: Models = None,
    preset: Preset = None,
    fast: Fast = False,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Do part I, from 0, of N. The parts add up to one dataset.")
    ] = None,
    ray: Ray = None,
    batch_size: BatchSize = None,
    device: Device = None,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Compute the vectors that the store lacks.

    embedstore embed photos/ --model dinov2-b

    embedstore embed 's3://bucket/gallery/{00000..00099}.tar' --shard 3/8
    """
    with open_store(store_path, device, batch_size, ray) as store:
        dataset = store.embed(source, chosen_models(models, preset, fast), name=name, shard=shard)
    skipped = report_skipped(dataset.failures)
    counts = asdict(dataset.counts) if dataset.counts else {}
    if as_json:
        return print_json(_about(dataset) | counts | {"skipped": skipped})
    say(describe_counts(counts))
    if not dataset.complete:
        return say(f"'{dataset.name}' has {len(dataset):,} rows so far; the other shards add the rest.")
    suggest("discover", as_data(dataset.name, store), "--out", new_folder("run"))


@app.command("import", cls=Command, rich_help_panel=PANEL)
def import_(
    file: Annotated[
        Path,
        Argument(
            metavar="FILE",
            help="A .npy array, a Parquet file or a folder of them, or a clip-retrieval folder.",
        ),
    ],
    name: Annotated[str, Option(help="The dataset's name. Import again under it to add a second space.")],
    space: Annotated[str, Option(help="A name for these vectors, which --model then takes.")],
    column: Annotated[
        str | None, Option(show_default="embedding, or img_emb", help="Where the vectors are.")
    ] = None,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Take in vectors that were computed elsewhere.

    embedstore import clip.npy --name birds --space my-clip
    """
    with open_store(store_path) as store:
        dataset = store.import_vectors(file, name=name, space=space, column=column)
    if as_json:
        return print_json(_about(dataset))
    say(f"Imported {len(dataset):,} rows into '{dataset.name}' as '{space}'.")
    suggest("discover", as_data(dataset.name, store), "--out", new_folder("run"))


@app.command(cls=Command, rich_help_panel=PANEL)
def export(
    data: Data,
    out: Annotated[
        Path,
        Option(
            help="A .parquet file, a .npy file (with a .keys.csv beside it), or a folder for clip-retrieval."
        ),
    ],
    models: Annotated[
        list[str] | None, Option("--model", "-m", show_default="the first", help="The space to write.")
    ] = None,
    device: Device = None,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Write the vectors of one space to a file.

    embedstore export photos --model dinov2-s --out vectors.parquet
    """
    if models and len(models) > 1:
        raise InputError("A file holds one space; give one --model, and export again for the next.")
    with open_store(store_path, device) as store:
        result = store.export(data, out, models[0] if models else None)
    skipped = report_skipped(result.skipped)
    if as_json:
        about = {"out": out, "rows": result.rows, "space": result.space.to_json(), "files": result.files}
        return print_json(about | {"skipped": skipped})
    say(f"Wrote {result.rows:,} vectors of {result.space.name} to {' and '.join(map(str, result.files))}.")
    suggest("import", out, "--name", "NAME", "--space", result.space.name, "--store", "ANOTHER")


@app.command("ls", cls=Command, rich_help_panel=PANEL)
def list_datasets(store_path: StorePath = None, as_json: Json = False) -> None:
    """List the datasets."""
    with open_store(store_path) as store:
        datasets = store.datasets()
    if as_json:
        return print_json({"store": store.address, "datasets": [_about(dataset) for dataset in datasets]})
    if not datasets:
        say(f"{store.address} has no datasets yet; `embedstore embed FOLDER` makes one.")
        return suggest("demo")
    print_table(
        ["dataset", "version", "rows", "spaces", "source"],
        [
            [
                d.name if d.complete else f"{d.name} (incomplete)",
                d.version,
                len(d),
                ", ".join(s.name for s in d.spaces),
                _origin(d),
            ]
            for d in datasets
        ],
    )


@app.command(cls=Command, rich_help_panel=PANEL)
def info(
    name: Annotated[str | None, Argument(metavar="[DATASET]", help="Without it, the whole store.")] = None,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Describe the store's spaces, or one dataset."""
    with open_store(store_path) as store:
        dataset = None if name is None else store.dataset(name)
        usage = [row for row in store.usage() if dataset is None or row.space in dataset.spaces]
    spaces = [
        row.space.to_json() | {"vectors": row.vectors, "segments": row.segments, "bytes": row.bytes}
        for row in usage
    ]
    about: dict[str, Any] = {}
    if dataset is not None:
        about = _about(dataset) | {
            "columns": dataset.schema.names,
            "skipped": report_skipped(dataset.failures),
        }
    if as_json:
        return print_json(
            {"store": store.address, "format_version": store.format_version} | about | {"spaces": spaces}
        )
    say(f"Store {store.address}, format version {store.format_version}")
    if dataset is not None:
        say(f"{dataset.name}, version {dataset.version}: {len(dataset):,} rows from {_origin(dataset)}")
        say(f"Columns: {', '.join(about['columns'])}")
    print_table(
        ["space", "id", "shape", "vectors in store", "segments", "size"],
        [
            [u.space.name, u.space.id, list(u.space.shape), u.vectors, u.segments, describe_bytes(u.bytes)]
            for u in usage
        ],
    )


@app.command(cls=Command, rich_help_panel=PANEL)
def models(store_path: StorePath = None, as_json: Json = False) -> None:
    """List the models that have a short name."""
    from embedstore.backbones.catalogue import catalogue, preset_models

    entries, defaults = catalogue().values(), preset_models()
    if as_json:
        return print_json(
            {"models": [asdict(entry) | {"default": entry.name in defaults} for entry in entries]}
        )
    print_table(
        ["model", "width", "pixels", "weights", ""],
        [[e.name, e.width, e.size, e.repository, "default" if e.name in defaults else ""] for e in entries],
    )
    say("--model also takes open_clip:ARCH/TAG, timm:NAME or a local folder.")


def _origin(dataset: "Dataset") -> str:
    return dataset.source or (f"dataset:{dataset.selected_from}" if dataset.selected_from else "an import")


def _about(dataset: "Dataset") -> dict[str, Any]:
    about = {"name": dataset.name, "version": dataset.version, "rows": len(dataset), "source": dataset.source}
    return about | {"complete": dataset.complete, "spaces": [space.to_json() for space in dataset.spaces]}
