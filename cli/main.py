"""The entry point. Commands import their library calls when they run, which keeps --help quick."""

import signal
import sys

import typer

from cli import discovery_commands, maintenance_commands, retrieval_commands, store_commands
from cli.terminal import complain
from embedstore.errors import EmbedstoreError, InputError

app = typer.Typer(
    help="Embed each image once, then find its categories without labels.\n\n"
    "Try: embedstore discover photos/ --out run/",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(discovery_commands.app)
app.add_typer(retrieval_commands.app)
app.add_typer(store_commands.app)
app.add_typer(maintenance_commands.app)


def main() -> None:
    """Exits with 2 if the user's input is at fault, and with 1 on any other failure."""
    # A machine that is being pre-empted gets SIGTERM. Unwinding commits finished work, as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="embedstore")
    except (EmbedstoreError, OSError) as error:
        complain(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
