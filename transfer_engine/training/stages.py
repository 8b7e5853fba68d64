"""What a method hands to the training loop, and what it gets back."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import nn

WARM_UP = 0.05


@dataclass(frozen=True)
class Schedule:
    """AdamW, with a linear warm-up and a cosine decay. `batch_size` is that of the whole team."""

    epochs: int
    batch_size: int
    rate: float
    weight_decay: float = 0.05

    def steps(self, examples: int) -> int:
        return math.ceil(self.epochs * examples / self.batch_size)

    def rate_at(self, step: int, steps: int) -> float:
        warmth = min(1, (step + 1) / max(1, WARM_UP * steps))
        return self.rate * warmth * (1 + math.cos(math.pi * step / steps)) / 2


@dataclass(frozen=True)
class Stage:
    """`objective` holds all that is trained, and turns the arrays of a batch into a loss.

    `batch` takes the numbers of some examples and the epoch that each is in. Exact resumption rests on its
    giving the same arrays for the same arguments.
    """

    name: str
    objective: nn.Module
    examples: int
    batch: Callable[[np.ndarray, np.ndarray], Sequence[np.ndarray]]
    schedule: Schedule
    validate: Callable[[], Mapping[str, float]] = dict


@dataclass
class History:
    """Curves of (step, value), by name: the `loss`, and each figure that validation gives."""

    stage: str
    steps: int
    epochs: int
    seconds: float = 0.0
    curves: dict[str, list[tuple[int, float]]] = field(default_factory=dict)

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self.curves.setdefault(name, []).append((step, value))

    def latest(self) -> dict[str, float]:
        return {name: curve[-1][1] for name, curve in self.curves.items()}
