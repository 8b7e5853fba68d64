"""The command that serves the store."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cli.help import Command
from cli.options import BatchSize, Device, Fast, Json, Models, Preset, StorePath, chosen_models
from cli.terminal import print_json, say

app = typer.Typer()


@app.command(cls=Command, rich_help_panel="Service")
def serve(
    folders: Annotated[
        list[Path] | None, Argument(metavar="[FOLDER]...", help="Runs and model bundles to offer.")
    ] = None,
    host: Annotated[
        str, Option(help="The address to listen at. Any but a loopback one needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes any free one.")] = 7997,
    token: Annotated[
        str | None,
        Option(
            envvar="EMBEDSTORE_TOKEN",
            help="The secret that clients must send. Other users can see a command line, "
            "so prefer the variable.",
        ),
    ] = None,
    hostname: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Another name that clients call this server by. Repeatable."),
    ] = None,
    fetch_from: Annotated[
        list[str] | None,
        Option(metavar="HOST", help="A host whose image URLs requests may name. Repeatable."),
    ] = None,
    workspace: Annotated[
        Path | None,
        Option(show_default="service/ in the store", help="The folder for jobs, their runs and corrections."),
    ] = None,
    models: Models = None,
    preset: Preset = None,
    fast: Fast = False,
    batch_size: BatchSize = None,
    device: Device = None,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Serve the store over HTTP, with a web page to search and review.

    embedstore serve run/ model/
    """
    from embedstore.service.access import Access

    access = Access(host, token, hostname or ())

    from cli.service import create_app
    from embedstore import Store
    from embedstore.service.app import listen, run, url_of

    with listen(host, port) as listener:
        application = create_app(
            folders or (),
            store=Store(store_path, device=device, batch_size=batch_size),
            models=chosen_models(models, preset, fast),
            access=access,
            fetch_from=fetch_from or (),
            workspace=workspace,
        )
        url = url_of(listener)
        if as_json:
            print_json({"url": url})
        else:
            say(f"Open {url}, or {url}/docs for the API. Ctrl-C stops the server.")
        sys.stdout.flush()
        run(application, listener)
