"""The entry point. Commands import their library calls when they run, which keeps --help quick."""

import signal
import sys
from typing import Any

import typer
from typer.core import TyperGroup

from cli.commands import (
    diagnosis,
    discovery,
    distillation,
    maintenance,
    retrieval,
    service,
    store,
    training,
)
from cli.terminal import complain
from embedstore.errors import EmbedstoreError, InputError
from embedstore.lazy import spare_imports_from_collection


class Sections(TyperGroup):
    """Lists the commands by subject. Help is plain text: loading rich would be half of its time."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for name, command in self.commands.items():
            summary = (command.help or "").partition("\n")[0]
            sections.setdefault(getattr(command, "rich_help_panel", ""), []).append((f"{name:12}", summary))
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)


app = typer.Typer(
    cls=Sections,
    rich_markup_mode=None,
    help="Embed each image once, then find its categories without labels.\n\n"
    "Try: embedstore discover photos/ --out run/",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.add_typer(discovery.app)
app.add_typer(retrieval.app)
app.add_typer(distillation.app)
app.add_typer(training.app)
app.add_typer(diagnosis.app)
app.add_typer(service.app)
app.add_typer(store.app)
app.add_typer(maintenance.app)


def main() -> None:
    """Exits with 2 if the user's input is at fault, and with 1 on any other failure."""
    # A machine that is being pre-empted gets SIGTERM. Unwinding commits finished work, as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    spare_imports_from_collection()
    try:
        app(prog_name="embedstore")
    except (EmbedstoreError, OSError) as error:
        complain(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
