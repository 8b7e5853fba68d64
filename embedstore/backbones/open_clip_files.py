"""open_clip's configs and data files, read without importing it."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from embedstore.backbones.weights import LocalModel
from embedstore.spaces import Space


def open_clip_file(name: str) -> Path:
    package = find_spec("open_clip")
    assert package is not None and package.origin is not None
    return Path(package.origin).parent / name


def open_clip_config(space: Space) -> dict[str, Any]:
    if space.folder is None:
        return json.loads(open_clip_file(f"model_configs/{space.network.architecture}.json").read_bytes())
    return json.loads(LocalModel.find(Path(space.folder)).config.read_bytes())["model_cfg"]
