"""All that it takes to build a student again."""

from dataclasses import dataclass, field
from typing import Any, Literal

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
