"""Printing results. Whatever came from the user is printed as text: no markup, no control codes."""

import json
import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from embedstore.sources.rows import Failure

MAX_NAMED_FAILURES = 20


def say(text: str) -> None:
    print(_plain(text))


def suggest(*words: object) -> None:
    """A command's last line: the next one to try."""
    say(f"Next: embedstore {shlex.join(map(str, words))}")


def complain(text: str) -> None:
    print(_plain(text), file=sys.stderr)


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, indent=2, default=str))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    rows = list(rows)
    numeric = [any(isinstance(row[column], int | float) for row in rows) for column in range(len(headings))]
    columns = (
        Column(heading, justify="right" if is_number else "left", overflow="fold")
        for heading, is_number in zip(headings, numeric, strict=True)
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


def report_skipped(failures: Sequence["Failure"]) -> list[dict[str, str]]:
    """Names the skipped files on stderr, and returns them for --json."""
    for failure in failures[:MAX_NAMED_FAILURES]:
        complain(f"Skipped {failure.key}: {failure.reason}.")
    if len(failures) > MAX_NAMED_FAILURES:
        complain(f"Skipped {len(failures) - MAX_NAMED_FAILURES:,} more; --json lists them all.")
    return [{"key": failure.key, "reason": failure.reason} for failure in failures]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return f"{value:,}" if isinstance(value, int) else _plain("" if value is None else str(value))


def _plain(text: str) -> str:
    return "".join(
        repr(char)[1:-1] if char < " " or "\x7f" <= char <= "\x9f" or "\ud800" <= char <= "\udfff" else char
        for char in text
    )
