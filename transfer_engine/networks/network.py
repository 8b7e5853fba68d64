"""What every network that is trained on pixels has in common."""

from typing import Any

import torch
from torch import nn

from transfer_engine.networks.blueprint import Blueprint, TunedBlueprint
from transfer_engine.networks.deeplab import resized


class Network(nn.Module):
    """A body and a head. It takes (images, height, width, 3) from 0 to 255, and normalises them itself."""

    blueprint: Blueprint | TunedBlueprint
    body: Any
    head: Any
    scale: torch.Tensor
    shift: torch.Tensor

    def __init__(self, blueprint: Blueprint | TunedBlueprint) -> None:
        super().__init__()
        self.blueprint, recipe = blueprint, blueprint.preprocessing
        mean, std = (torch.tensor(values)[:, None, None] for values in (recipe.mean, recipe.std))
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """(images, classes) logits, or (images, classes, height, width)."""
        logits = self.logits(pixels)
        return logits if logits.ndim == 2 else resized(logits, self.blueprint.size)

    def logits(self, pixels: torch.Tensor) -> torch.Tensor:
        """As `forward`, but a map stays as coarse as the head made it."""
        raise NotImplementedError

    def embedded(self, pixels: torch.Tensor) -> torch.Tensor:
        """What the `classifier` reads."""
        raise NotImplementedError

    @property
    def classifier(self) -> nn.Linear:
        raise NotImplementedError

    def _normalised(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels.permute(0, 3, 1, 2).float() * self.scale + self.shift
