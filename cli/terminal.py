"""Printing results. Whatever came from the user is printed as text: no markup, no control codes."""

import json
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from embedstore.sources.rows import Failure

MAX_NAMED_FAILURES = 20

_store_words: list[str] = []


def say(text: str) -> None:
    print(_plain(text))


def suggest_store(address: str | None) -> None:
    """The store that `suggest` names from now on. The default one, None, needs no naming."""
    _store_words[:] = ["--store", address] if address else []


def suggest(*words: object) -> None:
    """A command's last line: the next one to try, on the same store unless `words` name another."""
    line = [*map(str, words), *([] if "--store" in words else _store_words)]
    say(f"Next: embedstore {shlex.join(line)}")


def flags(**options: object) -> list[object]:
    """Words for `suggest`. An option that is None is left out, and a list is repeated."""
    return [
        word
        for name, given in options.items()
        for value in (given if isinstance(given, list) else [given])
        if value is not None
        for word in (f"--{name}", value)
    ]


def unused(name: str, is_taken: Callable[[str], bool]) -> str:
    """NAME or NAME-2 and so on, so that a pasted line replaces nothing."""
    return next(word for n in count(1) if not is_taken(word := name if n == 1 else f"{name}-{n}"))


def new_folder(name: str) -> str:
    return new_file(name, "") + "/"


def new_file(stem: str, suffix: str) -> str:
    return unused(stem, lambda word: os.path.lexists(word + suffix)) + suffix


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


def describe_counts(counts: dict[str, int]) -> str:
    return "{images:,} images, {failed:,} skipped; {computed:,} vectors computed, {cached:,} cached.".format(
        **counts
    )


def describe_bytes(size: float) -> str:
    from rich.filesize import decimal

    return decimal(round(size))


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
