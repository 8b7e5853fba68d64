"""Commands that look after the store. All are safe beside running readers and writers."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from cli.help import Command
from cli.options import Json, StorePath, open_store
from cli.terminal import complain, describe_bytes, print_json, say, suggest

if TYPE_CHECKING:
    from embedstore.maintenance.tidying import Tidying

PANEL = "Upkeep"
app = typer.Typer()


@app.command(cls=Command, rich_help_panel=PANEL)
def verify(
    repair: Annotated[
        bool, Option("--repair", help="Drop what is damaged, for the next run to redo.")
    ] = False,
    drop_imported: Annotated[
        bool, Option("--drop-imported", help="Also drop damaged imports, which cannot be computed again.")
    ] = False,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Check every stored file against its checksum. Exits with 1 if damage remains."""
    with open_store(store_path) as store:
        result = store.verify(repair=repair, drop_imported=drop_imported)
    for problem in result.problems:
        complain(problem)
    if as_json:
        print_json({"ok": result.ok} | asdict(result))
    else:
        for sentence in result.repairs:
            say(sentence)
        verdict = "all sound" if result.ok else f"{len(result.problems):,} damaged"
        say(f"Checked {result.vectors:,} vectors and {result.datasets:,} datasets: {verdict}.")
        if not (result.ok or repair):
            suggest("verify", "--repair")
    raise typer.Exit(0 if result.ok else 1)


@app.command(cls=Command, rich_help_panel=PANEL)
def compact(store_path: StorePath = None, as_json: Json = False) -> None:
    """Merge small segments, and delete what killed commands left behind."""
    with open_store(store_path) as store:
        result = store.compact()
    _show(
        result,
        f"Merged {result.segments + result.fewer_segments:,} segments into {result.segments:,}",
        as_json,
    )


@app.command("rm", cls=Command, rich_help_panel=PANEL)
def remove(
    dataset: Annotated[str | None, Argument(metavar="[DATASET]", help="A dataset's name.")] = None,
    model: Annotated[str | None, Option("--model", "-m", help="Instead, a space's name or id.")] = None,
    unused: Annotated[bool, Option("--unused", help="Instead, the vectors that no dataset names.")] = False,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Remove a dataset with the vectors that no other needs, or a whole space. Images are never touched.

    embedstore rm photos
    """
    with open_store(store_path) as store:
        result = store.remove(dataset, model=model, unused=unused)
    what = "" if unused else f"'{dataset or model}' with "
    _show(result, f"Removed {what}{result.fewer_vectors:,} vectors", as_json)


@app.command(cls=Command, rich_help_panel=PANEL)
def relocate(
    dataset: Annotated[str, Argument(metavar="DATASET", help="A dataset's name.")],
    source: Annotated[str, Argument(metavar="SOURCE", help="Where its images are now.")],
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Point a dataset at a source that has moved. Only a sample of the images is read.

    embedstore relocate gallery s3://bucket/gallery
    """
    with open_store(store_path) as store:
        moved = store.relocate(dataset, source)
    if as_json:
        return print_json({"name": moved.name, "version": moved.version, "source": moved.source})
    say(f"'{moved.name}' now reads its {len(moved):,} images from {moved.source}.")


def _show(result: "Tidying", done: str, as_json: bool) -> None:
    if as_json:
        return print_json(asdict(result))
    freed, held = describe_bytes(result.freed_bytes), describe_bytes(result.bytes)
    say(f"{done} and freed {freed}; the store holds {held}.")
