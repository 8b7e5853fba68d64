"""Stage 1: a teacher is a head on cached features. Its backbone is never loaded."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from embedstore import Space, View
from embedstore.arrays import unit_length
from transfer_engine.distillation.losses import label_loss
from transfer_engine.distillation.objectives import Logits
from transfer_engine.examples.classes import class_numbers
from transfer_engine.examples.examples import Examples
from transfer_engine.examples.feeds import feature_feeds
from transfer_engine.networks.deeplab import DeepLabHead, resized
from transfer_engine.training.precision import autocast, training_dtype
from turtle_engine import Run
from turtle_engine.baselines import fit_logistic

# Each space is scaled to this root-mean-square length, which sets how sure of itself the probe is.
PROBE_LENGTH = 15.0


@dataclass(frozen=True)
class Teacher:
    """`logits` takes a batch of features from each of `spaces`."""

    spaces: list[Space]
    logits: Logits


def probe_teacher(
    labelled: Examples, spaces: list[Space], views: Sequence[View], device: torch.device
) -> Teacher:
    """Logistic regression on these views of the labelled images, with every space weighted alike."""
    shown, examples = np.divmod(np.arange(len(views) * len(labelled)), len(labelled))
    blocks = [unit_length(feed(examples, shown)) for feed in feature_feeds(labelled, spaces, views)]
    scales = np.concatenate(
        [np.full(b.shape[1], PROBE_LENGTH / max(b.var(0).sum() ** 0.5, 1e-6), b.dtype) for b in blocks]
    )
    weight, bias = fit_logistic(np.hstack(blocks) * scales, class_numbers(labelled)[examples])
    head = [torch.tensor(array, dtype=torch.float32, device=device) for array in (weight * scales, bias)]

    def logits(features: Sequence[torch.Tensor]) -> torch.Tensor:
        with autocast(device, torch.float32):
            return F.linear(torch.cat([F.normalize(rows.float()) for rows in features], dim=1), *head)

    return Teacher(spaces, logits)


def run_teacher(run: Run, device: torch.device) -> Teacher:
    encoder = run.encoder().to(device)

    def logits(features: Sequence[torch.Tensor]) -> torch.Tensor:
        with autocast(device, torch.float32):
            return encoder.logits([rows.float() for rows in features])

    return Teacher(run.spaces, logits)


class DenseHead(nn.Module):
    """DeepLabV3 on patch features, as an objective. Several spaces are joined on the finest grid."""

    def __init__(self, spaces: list[Space], classes: int) -> None:
        super().__init__()
        self._spaces, self._grid = spaces, max(space.shape[:2] for space in spaces)
        self.head = DeepLabHead(sum(space.shape[2] for space in spaces), classes, self._grid)

    def forward(self, masks: torch.Tensor, *features: torch.Tensor) -> torch.Tensor:
        return label_loss(self._logits(features), masks)

    def as_teacher(self, device: torch.device) -> Teacher:
        dtype = training_dtype(self.requires_grad_(False), device)

        def logits(features: Sequence[torch.Tensor]) -> torch.Tensor:
            with autocast(device, dtype):
                return self._logits(features).float()

        return Teacher(self._spaces, logits)

    def _logits(self, features: Sequence[torch.Tensor]) -> torch.Tensor:
        maps = (F.layer_norm(grid.float(), grid.shape[-1:]).permute(0, 3, 1, 2) for grid in features)
        return self.head(torch.cat([resized(grid, self._grid) for grid in maps], dim=1))
