"""The data files that open_clip ships, found without importing it."""

from importlib.util import find_spec
from pathlib import Path


def open_clip_file(name: str) -> Path:
    package = find_spec("open_clip")
    assert package is not None and package.origin is not None
    return Path(package.origin).parent / name
