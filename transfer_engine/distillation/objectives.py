"""What each stage trains, and towards what. `features` are the teacher's, from the cache."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from embedstore import Space
from transfer_engine.distillation.losses import contrastive_loss, cosine_loss, prediction_loss
from transfer_engine.distillation.recipe import Target
from transfer_engine.networks.students import Student
from transfer_engine.training.objectives import Objective

Logits = Callable[..., torch.Tensor]


class MatchPredictions(Objective):
    def __init__(self, student: Student, teacher: Logits, temperature: float) -> None:
        super().__init__()
        self.student, self._teacher, self._temperature = student, teacher, temperature

    def forward(self, pixels: torch.Tensor, *features: torch.Tensor) -> torch.Tensor:
        return prediction_loss(self.student.logits(pixels), self._teacher(*features), self._temperature)


class MatchFeatures(Objective):
    """Task-agnostic distillation, through a projection into each space that is discarded afterwards."""

    def __init__(self, student: Student, spaces: Sequence[Space], target: Target) -> None:
        super().__init__()
        self.student, self._by_patch = student, target == "patch"
        self._loss = contrastive_loss if target == "contrastive" else cosine_loss
        width = student.map_shape()[0] if self._by_patch else student.width
        self.projections = nn.ModuleList(nn.Linear(width, space.shape[-1]) for space in spaces)

    def forward(self, pixels: torch.Tensor, *features: torch.Tensor) -> torch.Tensor:
        ours = (
            self.student.feature_map(pixels).movedim(1, -1)
            if self._by_patch
            else self.student.embedded(pixels)
        )
        losses = [
            self._loss(project(ours).movedim(-1, 1), theirs.movedim(-1, 1))
            for project, theirs in zip(self.projections, features, strict=True)
        ]
        return torch.stack(losses).mean()
