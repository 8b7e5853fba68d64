"""What the loop trains: a module that turns the arrays of a batch into a loss."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import nn

from transfer_engine.examples.examples import VOID
from transfer_engine.networks.deeplab import resized

RAREST_SHARE = 1e-3  # a few stray pixels of a class must not outweigh the rest


class Objective(nn.Module):
    """Before each step the loop sets `progress`, which rises from 0 towards 1, and the optimiser's `rate`."""

    progress = 0.0
    rate = 0.0

    def rate_factors(self) -> dict[nn.Parameter, float]:
        """The parameters that learn faster or slower than the schedule says."""
        return {}

    def after_step(self) -> None:
        """Runs without gradients, once the optimiser has moved the parameters."""


class MatchLabels(Objective):
    """With `keep_statistics`, batch norms stay as they are. A head may have a `head_factor` of the rate."""

    def __init__(
        self, student: Any, keep_statistics: bool = False, smoothing: float = 0.0, head_factor: float = 1.0
    ) -> None:
        super().__init__()
        self.student, self._keep_statistics = student, keep_statistics
        self._smoothing, self._head_factor = smoothing, head_factor

    def forward(self, pixels: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return label_loss(self.student.logits(pixels), labels, self._smoothing)

    def rate_factors(self) -> dict[nn.Parameter, float]:
        return dict.fromkeys(self.student.head.parameters(), self._head_factor)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for part in self.modules() if self._keep_statistics else ():
            if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d):
                part.eval()
        return self


def label_loss(logits: torch.Tensor, labels: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
    """Cross-entropy, of images or of pixels, which are never smoothed. A batch that is all void gives zero.

    Pixels of rare classes weigh more: mean IoU counts a pedestrian as much as the road.
    """
    logits, labels = logits.float(), labels.long()
    if logits.ndim == 2:
        return F.cross_entropy(logits, labels, label_smoothing=smoothing)
    counts = torch.bincount(labels.flatten() - VOID, minlength=logits.shape[1] + 1)[1:]
    weights = (counts + RAREST_SHARE * labels.numel()).rsqrt()
    total = F.cross_entropy(
        resized(logits, labels.shape[1:]), labels, weights, ignore_index=VOID, reduction="sum"
    )
    return total / (weights * counts).sum().clamp(min=1e-6)
