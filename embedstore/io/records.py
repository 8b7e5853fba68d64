"""The JSON record that describes an output folder, such as a run or a model bundle."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from embedstore.errors import InputError

Record = TypeVar("Record")


def refuse_newer(what: str, version: int, known: int) -> None:
    if version > known:
        raise InputError(
            f"{what} has format version {version}, and this release reads up to {known}; upgrade Embedstore."
        )


def read_folder_record(
    file: Path, kind: str, command: str, known_version: int, parse: Callable[[dict[str, Any]], Record]
) -> Record:
    """`command` is the one that writes a folder of this `kind`."""
    if not file.is_file():
        raise InputError(
            f"{file.parent} is not a {kind}: it has no {file.name}; give the --out of `embedstore {command}`."
        )
    try:
        record = json.loads(file.read_bytes())
        refuse_newer(f"The {kind} {file.parent}", record.pop("format_version"), known_version)
        return parse(record)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise changed(file, command) from error


def changed(file: Path, command: str) -> InputError:
    return InputError(f"{file} is missing or was changed; run `embedstore {command}` again.")
