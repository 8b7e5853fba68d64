"""Prints docs/cli.md, from the help of each command."""

from typing import Any

import typer

from cli.main import app

WIDTH = 110
INTRODUCTION = """# Command reference

`make docs` writes this page from the help text. [Commands](commands.md) has what they share.
"""


def reference() -> str:
    group: Any = typer.main.get_command(app)
    root = group.context_class(group, info_name="embedstore", terminal_width=WIDTH, **group.context_settings)
    pages = {"embedstore": root} | {
        name: group.context_class(command, root, name) for name, command in group.commands.items()
    }
    sections = (f"## {name}\n\n```text\n{context.get_help()}\n```\n" for name, context in pages.items())
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    print(reference(), end="")
