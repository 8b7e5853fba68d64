"""What a method hands to the training loop, and what it gets back."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
import torch

from transfer_engine.training.objectives import Objective

WARM_UP = 0.05
MOMENTUM = 0.9
CURVE_POINTS = 200


@dataclass(frozen=True)
class Schedule:
    """AdamW, with a linear warm-up and a cosine decay. `batch_size` is that of the whole team."""

    MAX_GRADIENT_NORM: ClassVar[float] = 5.0

    epochs: int
    batch_size: int
    rate: float
    weight_decay: float = 0.05

    def steps(self, examples: int) -> int:
        return math.ceil(self.epochs * examples / self.batch_size)

    def rate_at(self, step: int, steps: int) -> float:
        warmth = min(1, (step + 1) / max(1, WARM_UP * steps))
        return self.rate * warmth * (1 + math.cos(math.pi * step / steps)) / 2

    def optimiser(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, fused=True)


@dataclass(frozen=True)
class SgdSchedule(Schedule):
    """SGD with Nesterov momentum and no warm-up, decaying as in ProxyMix or as in FixMatch."""

    MAX_GRADIENT_NORM = 50.0  # a limit that usual gradients reach would lower the rate of SGD

    weight_decay: float = 1e-3
    decay: Literal["inverse", "cosine"] = "inverse"

    def rate_at(self, step: int, steps: int) -> float:
        done = step / steps
        return self.rate * (
            (1 + 10 * done) ** -0.75 if self.decay == "inverse" else math.cos(7 * math.pi * done / 16)
        )

    def optimiser(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return torch.optim.SGD(groups, momentum=MOMENTUM, nesterov=True, foreach=True)


@dataclass(frozen=True)
class Stage:
    """`objective` holds all that is trained, and all else that a step changes.

    `batch` takes the numbers of some examples and the epoch that each is in. Exact resumption rests on its
    giving the same arrays for the same arguments.
    """

    name: str
    objective: Objective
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

    def thinned(self) -> dict[str, Any]:
        """For a record, with no more points than a chart can show."""

        def thin(curve: list[tuple[int, float]]) -> list[list[float]]:
            runs = np.array_split(np.array(curve), min(len(curve), CURVE_POINTS))
            return [[int(run[-1, 0]), round(float(run[:, 1].mean()), 5)] for run in runs]

        return asdict(self) | {"curves": {name: thin(curve) for name, curve in self.curves.items()}}
