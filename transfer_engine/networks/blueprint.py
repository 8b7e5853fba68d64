"""All that it takes to build a network again."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from embedstore.backbones.tuned.record import TunedModel
from embedstore.spaces import Preprocessing

Task = Literal["classification", "segmentation"]
Fit = Literal[
    "cover", "squash"
]  # the image's centre, as a backbone pools it; or all of it, as in its patches


@dataclass(frozen=True)
class Blueprint:
    """`architecture` and `options` go to timm.create_model. `size` is (height, width)."""

    architecture: str
    task: Task
    classes: int
    size: tuple[int, int]
    fit: Fit
    mean: tuple[float, ...]
    std: tuple[float, ...]
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.size, self.size, self.mean, self.std, self.fit)


@dataclass(frozen=True)
class TunedBlueprint:
    """A head on a backbone. It has `hidden_layers`, and after adaptation a `bottleneck`, if it classifies."""

    model: TunedModel
    task: Task
    classes: int
    hidden_layers: int = 0
    bottleneck: bool = False

    @property
    def architecture(self) -> str:
        base = self.model.base
        return Path(base.name).name if base.folder else base.name

    @property
    def preprocessing(self) -> Preprocessing:
        return self.model.base.network.preprocessing

    @property
    def size(self) -> tuple[int, int]:
        return self.preprocessing.size
