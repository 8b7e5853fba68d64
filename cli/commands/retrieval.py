"""Commands that search a gallery, find its duplicates and draw transfer sets from it."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

import retrieval
from cli.help import Command
from cli.options import DATA_HELP, Data, Device, Json, Seed, StorePath, as_data, open_store
from cli.terminal import (
    complain,
    describe_bytes,
    flags,
    new_file,
    new_folder,
    print_json,
    print_table,
    report_skipped,
    say,
    suggest,
    unused,
)
from embedstore.errors import InputError

if TYPE_CHECKING:
    from embedstore import Store

PANEL = "Retrieval"
MAX_PRINTED_ROWS = 100
app = typer.Typer()

FirstModel = Annotated[
    str | None,
    Option(
        "--model",
        "-m",
        show_default="the first",
        help="The space to use. Of the default models, CLIP is first.",
    ),
]
LastModel = Annotated[
    str | None,
    Option(
        "--model",
        "-m",
        show_default="the last",
        help="The space to use. Of the default models, DINOv2 is last.",
    ),
]
Where = Annotated[
    list[str] | None,
    Option(metavar="CONDITION", help="Such as label=cat, 'width>=200' or caption~beach. Repeatable."),
]


@app.command(cls=Command, rich_help_panel=PANEL)
def search(
    data: Data,
    text: Annotated[list[str] | None, Option(help="Words to look for. Repeatable.")] = None,
    image: Annotated[
        list[str] | None, Option(metavar="FILE", help="An image to look for. Repeatable.")
    ] = None,
    key: Annotated[list[str] | None, Option(help="The key of one of DATA's images. Repeatable.")] = None,
    texts: Annotated[Path | None, Option(help="A file of texts, one a line or in a `query` column.")] = None,
    queries: Annotated[str | None, Option(metavar="DATA", help="Many images to look for.")] = None,
    k: Annotated[int, Option("-k", min=1, metavar="N", help="Hits for each query.")] = 10,
    where: Where = None,
    exact: Annotated[bool, Option("--exact", help="Do not use an index.")] = False,
    out: Annotated[
        Path | None, Option(help="A .parquet, .csv or .html file, or a folder for the images.")
    ] = None,
    model: FirstModel = None,
    device: Device = None,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Find the images nearest to a text or an image.

    embedstore search photos/ --text 'a dog on a beach' --out hits.html
    """
    with open_store(store_path, device) as store:
        result = retrieval.search(
            data,
            text=text or (),
            image=image or (),
            key=key or (),
            texts=texts,
            queries=queries,
            k=k,
            where=where or (),
            model=model,
            exact=exact,
            out=out,
            store=store,
        )
    skipped, hits = report_skipped(result.skipped), result.hits
    for note in result.notes:
        complain(note)
    if as_json:
        about = {"space": result.space, "method": result.method, "out": out, "skipped": skipped}
        return print_json({"hits": hits.to_pylist()} | about)
    if out is not None:
        say(f"Found {len(hits):,} hits. Open {out}.")
    elif not len(hits):
        say("No image meets those conditions.")
    else:
        print_table(hits.column_names, [list(row.values()) for row in hits[:MAX_PRINTED_ROWS].to_pylist()])
        if len(hits) > MAX_PRINTED_ROWS:
            say(f"... and {len(hits) - MAX_PRINTED_ROWS:,} more; --out and --json give them all.")
    if len(hits):
        suggest(
            "search", data, *flags(key=hits["key"][0].as_py(), model=model, out=new_file("similar", ".html"))
        )


@app.command(cls=Command, rich_help_panel=PANEL)
def index(
    data: Data,
    recall: Annotated[
        float | None, Option(show_default="0.95", help="The share of true neighbours to find.")
    ] = None,
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", show_default="half of this machine's", help="Such as 500MB or 4GB."),
    ] = None,
    queries: Annotated[
        str | None,
        Option(metavar="DATA", show_default="rows of DATA", help="Typical query images, to tune on."),
    ] = None,
    model: FirstModel = None,
    seed: Seed = 0,
    device: Device = None,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Build or extend a FAISS index, which `search` then uses.

    embedstore index gallery --memory 2GB
    """
    with open_store(store_path, device) as store:
        result = retrieval.build_index(
            data, model, recall=recall, memory=memory, queries=queries, seed=seed, store=store
        )
    if as_json:
        return print_json(asdict(result) | {"efforts": [effort._asdict() for effort in result.efforts]})
    if result.action == "skipped":
        say(f"{result.rows:,} rows need no index: exact search is as quick.")
    else:
        say(
            f"{result.action.capitalize()} {result.kind} of {result.space}: "
            f"{result.rows:,} rows in {describe_bytes(result.bytes)}."
        )
        print_table(
            ["queries", "k up to", "lists scanned", "rows re-ranked", "held-out recall"],
            [list(e) for e in result.efforts],
        )
        say("Other searches are exact.")
    first_key = store.dataset(result.dataset).column("key")[:1].to_pylist()
    suggest("search", data, *flags(key=first_key, model=model))


@app.command(cls=Command, rich_help_panel=PANEL)
def dedup(
    data: Data,
    against: Annotated[
        str | None, Option(metavar="DATA", help="List the images of DATA that are in this too.")
    ] = None,
    threshold: Annotated[
        float | None, Option(show_default="0.6, or 0.95 by vectors only", help="The least cosine of a copy.")
    ] = None,
    vectors_only: Annotated[
        bool, Option("--vectors-only", help="Read no image: quicker, and less sure.")
    ] = False,
    name: Annotated[str | None, Option(help="A name for a new dataset of DATA without the copies.")] = None,
    out: Annotated[Path | None, Option(help="A folder for duplicates.csv and report.html.")] = None,
    model: LastModel = None,
    device: Device = None,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Find exact and near copies, or leaks between two sets. Nothing is deleted.

    embedstore dedup train/ --against test/ --out leaks/
    """
    with open_store(store_path, device) as store:
        result = retrieval.dedup(
            data,
            against,
            model=model,
            threshold=threshold,
            vectors_only=vectors_only,
            name=name,
            out=out,
            store=store,
        )
    skipped, copies = report_skipped(result.skipped), len(result.table)
    if as_json:
        about = {"images": result.images, "copies": copies, "method": result.method, "name": name, "out": out}
        return print_json({"groups": result.groups} | about | {"skipped": skipped})
    if copies:
        shown = result.table[: MAX_PRINTED_ROWS // 5].select(["group", "key", "copy_of", "score"])
        print_table(shown.column_names, [list(row.values()) for row in shown.to_pylist()])
    say(f"{copies:,} of {result.images:,} are copies, in {len(result.groups):,} groups ({result.method}).")
    say(f"Open {out / 'report.html'}." if out else "Add --out DIR for the whole table and a report.")
    if result.kept is not None:
        say(f"'{name}' has the other {len(result.kept):,}.")
        suggest("discover", as_data(result.kept.name, store), "--out", new_folder("run"))
    elif copies:
        say("--name makes a dataset without the copies.")
        clean = unused("clean", {dataset.name for dataset in store.datasets()}.__contains__)
        options = flags(against=against, threshold=threshold, model=model, name=clean)
        suggest("dedup", data, *(["--vectors-only"] if vectors_only else []), *options)
    else:
        suggest("discover", data, *flags(model=model, out=new_folder("run")))


@app.command("transfer-set", cls=Command, rich_help_panel=PANEL)
def transfer_set(
    queries: Annotated[str, Option(metavar="DATA", help=f"The task's images. {DATA_HELP}")],
    gallery: Annotated[str, Option(metavar="DATA", help="The images to draw from.")],
    size: Annotated[int, Option(min=1, metavar="N", help="How many to draw.")],
    name: Annotated[str, Option(help="The new dataset's name.")],
    method: Annotated[str, Option(help="balanced (every query its share), best or random.")] = "balanced",
    crops: Annotated[int, Option(metavar="N", help="Draw from this many crops of each image.")] = 0,
    exclude: Annotated[
        list[str] | None, Option(metavar="DATA", help="Keep out whatever is like these. Repeatable.")
    ] = None,
    exclude_above: Annotated[float, Option(help="The cosine that counts as alike.")] = 0.95,
    vectors_only: Annotated[bool, Option("--vectors-only", help="Exclude without comparing pixels.")] = False,
    include_queries: Annotated[bool, Option("--include-queries", help="Add the queries themselves.")] = False,
    where: Where = None,
    out: Annotated[Path | None, Option(help="A folder to copy the images into, with the report.")] = None,
    tars: Annotated[bool, Option("--tars", help="Fill --out with WebDataset tars.")] = False,
    report: Annotated[Path | None, Option(help="An .html file for the report alone.")] = None,
    model: LastModel = None,
    seed: Seed = 0,
    device: Device = None,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Draw from a gallery the images that resemble a task's, as a new dataset.

    embedstore transfer-set --queries labelled/ --gallery web --size 50000 --name task --exclude test/
    """
    with open_store(store_path, device) as store:
        result = retrieval.transfer_set(
            queries,
            gallery,
            size,
            name,
            method=method,
            crops=crops,
            exclude=exclude or (),
            exclude_above=exclude_above,
            vectors_only=vectors_only,
            include_queries=include_queries,
            where=where or (),
            model=model,
            out=out,
            tars=tars,
            report=report,
            seed=seed,
            store=store,
        )
    skipped, dataset = report_skipped(result.skipped), result.dataset
    for note in result.notes:
        complain(note)
    counts = {"retrieved": result.retrieved, "duplicates": result.duplicates, "excluded": result.excluded}
    if as_json:
        about = {"name": dataset.name, "version": dataset.version, "rows": len(dataset), "out": out}
        return print_json(about | counts | {"skipped": skipped})
    say(
        f"'{name}' has {len(dataset):,} rows; {result.duplicates:,} duplicates "
        f"and {result.excluded:,} excluded images were passed over."
    )
    page = report or (out and out / "report.html")
    say(f"Open {page}." if page else "Add --report FILE.html to see it.")
    _suggest_teacher(queries, as_data(name, store), model, store)


def _suggest_teacher(queries: str, transfer: str, model: str | None, store: "Store") -> None:
    """Distillation needs a run of the queries, which other suggestions call run or run-2, or their labels."""
    from embedstore.io.places import absolute
    from embedstore.store.naming import dataset_named, name_for_source
    from turtle_engine import Run

    layout, student = store.layout, flags(transfer=transfer, out=new_folder("model"))
    asking = dataset_named(layout, queries) or store.dataset(name_for_source(layout, absolute(queries), None))
    for folder in sorted(Path().glob("run*"), reverse=True):
        with suppress(InputError):
            if Run.open(folder).open_dataset(store).fingerprint == asking.fingerprint:
                return suggest("distill", "--from-run", f"{folder}/", *student)
    classes = asking.column("label").drop_null().unique() if "label" in asking.schema.names else []
    if len(classes) > 1:
        say(f"If '{classes[0]}', '{classes[1]}' and such are not your classes, `discover` the queries first.")
        return suggest("distill", *flags(labelled=queries, model=model), *student)
    say(f"To learn from it, give `distill` --transfer {transfer} and a run of the queries as --from-run.")
    suggest("discover", queries, *flags(model=model, out=new_folder("run")))
