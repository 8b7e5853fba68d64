"""The models that have a short name. They are data: see catalogue.toml."""

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, Literal

from embedstore.backbones.weights import HubFile
from embedstore.errors import InputError
from embedstore.spaces import Backbone, Preprocessing, Space


@dataclass(frozen=True)
class Entry:
    name: str
    family: str
    library: Literal["open_clip", "timm"]
    architecture: str
    repository: str
    file: str
    width: int
    size: int
    mean: list[float]
    std: list[float]
    revision: str | None = None
    resize: int | None = None
    fit: Literal["cover", "squash"] = "cover"
    quick_gelu: bool = False
    fast_size: int | None = None
    patch: int | None = None

    def space(self, revision: str) -> Space:
        resize = self.resize or self.size
        preprocessing = Preprocessing(
            (self.size, self.size), (resize, resize), tuple(self.mean), tuple(self.std), self.fit
        )
        weights = str(HubFile(self.repository, revision, self.file))
        backbone = Backbone(self.library, self.architecture, weights, preprocessing, self.quick_gelu)
        return Space(self.name, (self.width,), backbone)


def catalogue() -> dict[str, Entry]:
    families = _document()["families"]
    return {name: Entry(name, **families[row["family"]] | row) for name, row in _document()["models"].items()}


def preset_models(name: str = "default") -> list[str]:
    presets = _document()["presets"]
    if name not in presets:
        raise InputError(f"There is no preset '{name}'; choose from {', '.join(presets)}.")
    return list(presets[name])


@cache
def _document() -> dict[str, Any]:
    return tomllib.loads((files(__package__) / "catalogue.toml").read_text(encoding="utf-8"))
