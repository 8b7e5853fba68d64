"""Heads on a backbone's features. Each is an objective too, to be trained from the cache."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from embedstore import Space
from embedstore.arrays import unit_length
from transfer_engine.networks.deeplab import DeepLabHead, resized
from transfer_engine.training.objectives import Objective, label_loss
from turtle_engine.probe import fit_logistic

# Each space is scaled to this root-mean-square length, which sets how sure of itself a probe is.
PROBE_LENGTH = 15.0
HIDDEN_DROPOUT = 0.1


class Head(Objective):
    """It takes a batch of features from each of its spaces."""

    def forward(self, labels: torch.Tensor, *features: torch.Tensor) -> torch.Tensor:
        return label_loss(self.logits(*features), labels)

    def logits(self, *features: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class PooledHead(Head):
    """Features are brought to unit length, centred and scaled, so that every space weighs alike."""

    centre: torch.Tensor
    scale: torch.Tensor

    def __init__(self, spaces: Sequence[Space], classes: int, hidden_layers: int = 0) -> None:
        super().__init__()
        width = sum(space.shape[0] for space in spaces)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        self.hidden = nn.Sequential(
            *(
                nn.Sequential(
                    nn.Linear(width, width), nn.ReLU(), nn.BatchNorm1d(width), nn.Dropout(HIDDEN_DROPOUT)
                )
                for _ in range(hidden_layers)
            )
        )
        self.bottleneck: nn.Module = nn.Identity()
        self.classifier = nn.Linear(width, classes)

    def logits(self, *features: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.scale.device.type, enabled=False):
            return self.classifier(self.embedded(*features))

    def embedded(self, *features: torch.Tensor) -> torch.Tensor:
        """What the classifier reads."""
        with torch.autocast(self.scale.device.type, enabled=False):
            joined = torch.cat([F.normalize(rows.float()) for rows in features], dim=1)
            return self.bottleneck(self.hidden((joined - self.centre) * self.scale))

    def add_bottleneck(self) -> None:
        """An affine layer before the classifier, which changes nothing until it is trained."""
        if isinstance(self.bottleneck, nn.Identity):
            self.bottleneck = layer = nn.Linear(len(self.scale), len(self.scale), device=self.scale.device)
            nn.init.eye_(layer.weight)
            nn.init.zeros_(layer.bias)

    @torch.no_grad()
    def fit(self, features: Sequence[np.ndarray], labels: np.ndarray) -> None:
        """Sets the scaling, and unless there are hidden layers the classifier, by logistic regression."""
        blocks = list(map(unit_length, features))
        scales = [
            np.full(b.shape[1], PROBE_LENGTH / max(b.var(0).sum() ** 0.5, 1e-6), b.dtype) for b in blocks
        ]
        joined, scale = np.hstack(blocks), np.concatenate(scales)
        fitted = {self.centre: joined.mean(0), self.scale: scale}
        if not self.hidden:
            weight, bias = fit_logistic((joined - joined.mean(0)) * scale, labels)
            fitted |= {self.classifier.weight: weight, self.classifier.bias: bias}
        for tensor, values in fitted.items():
            tensor.copy_(torch.from_numpy(values))


class DenseHead(Head):
    """DeepLabV3 on patch features. Several spaces are joined on the finest grid."""

    def __init__(self, spaces: Sequence[Space], classes: int) -> None:
        super().__init__()
        self._grid = max(space.shape[:2] for space in spaces)
        self.head = DeepLabHead(sum(space.shape[2] for space in spaces), classes, self._grid)

    def logits(self, *features: torch.Tensor) -> torch.Tensor:
        maps = (F.layer_norm(grid.float(), grid.shape[-1:]).permute(0, 3, 1, 2) for grid in features)
        return self.head(torch.cat([resized(grid, self._grid) for grid in maps], dim=1))
