"""One encoder under two losses: SimMIM's (Xie et al., arXiv 2111.09886) and MoCo v3's (arXiv 2104.02057)."""

import itertools
import math

import torch
import torch.nn.functional as F
from timm.utils import ModelEmaV3
from torch import nn

from transfer_engine.examples.augmentations import recoloured, resized_crops
from transfer_engine.networks.students import Student
from transfer_engine.training.objectives import Objective

CONTRASTIVE_SHARE = 0.2
HIDDEN_SHARE = 0.6
BLOCKS_A_SIDE = 7  # blocks of 32 pixels in an image of 224
LEAST_AREAS = {"masked": 0.67, "contrastive": 0.2}
WIDTH, MOST_HIDDEN_WIDTH = 256, 4096
DECAY, TEMPERATURE = 0.99, 0.2


def masked_loss(predicted: torch.Tensor, pixels: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    """The mean absolute error where `hidden`, which is (images, height, width, 1), is true."""
    return ((predicted.float() - pixels).abs() * hidden).sum() / (3 * hidden.sum())


def momentum_contrast(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    with torch.autocast(queries.device.type, enabled=False):
        scores = F.normalize(queries.float()) @ F.normalize(keys.float()).T / TEMPERATURE
    return 2 * TEMPERATURE * F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


class Hybrid(Objective):
    """`share` of the loss is contrastive, and the rest masked. A part with no share is not built."""

    def __init__(self, student: Student, share: float = CONTRASTIVE_SHARE) -> None:
        super().__init__()
        self.student, self._share = student, share
        self.masked = Masked(student) if share < 1 else None
        self.contrastive = Contrastive(student) if share > 0 else None

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        parts = (self.masked, 1 - self._share), (self.contrastive, self._share)
        return torch.stack([weight * part(pixels) for part, weight in parts if part is not None]).sum()

    def after_step(self) -> None:
        if self.contrastive is not None:
            self.contrastive.keys.update(self.contrastive.projected)


class Masked(nn.Module):
    """The learnt token is a block of pixels, which suits convolutions as well as a linear patch embedding."""

    def __init__(self, student: Student) -> None:
        super().__init__()
        self.student, self._size = student, student.blueprint.size
        channels, *grid = student.map_shape()
        self._strides = [math.ceil(side / cells) for side, cells in zip(self._size, grid, strict=True)]
        # Whole patches, unless that leaves too few blocks to choose from.
        wanted, stride = min(self._size) / BLOCKS_A_SIDE, min(self._strides)
        self._block = stride * max(1, round(wanted / stride)) if stride <= 2 * wanted else round(wanted)
        self.token = nn.Parameter(torch.zeros(self._block, self._block, 3))
        self.decoder = nn.Linear(channels, 3 * math.prod(self._strides))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        views = resized_crops(pixels, self._size, LEAST_AREAS["masked"])
        hidden = self.hidden(len(views))
        return masked_loss(self.predict(views, hidden), self.standardised(views), hidden)

    def hidden(self, images: int) -> torch.Tensor:
        """(images, height, width, 1), true in the same number of random blocks of each."""
        rows, columns = (math.ceil(side / self._block) for side in self._size)
        ranks = torch.rand(images, rows * columns, device=self.token.device).argsort(1)
        blocks = (ranks < math.ceil(HIDDEN_SHARE * rows * columns)).view(images, rows, columns, 1)
        return self._cut(blocks.repeat_interleave(self._block, 1).repeat_interleave(self._block, 2))

    def predict(self, pixels: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """Standardised pixels, from those that are not hidden."""
        tiles = self.token.repeat(*(math.ceil(side / self._block) for side in self._size), 1)
        shown = torch.where(hidden, self.restored(self._cut(tiles[None])), pixels)
        cells = self.decoder(self.student.feature_map(shown).movedim(1, -1)).unflatten(
            -1, (*self._strides, 3)
        )
        return self._cut(cells.transpose(2, 3).flatten(1, 2).flatten(2, 3))

    def standardised(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels * self.student.scale.flatten() + self.student.shift.flatten()

    def restored(self, standardised: torch.Tensor) -> torch.Tensor:
        return (standardised - self.student.shift.flatten()) / self.student.scale.flatten()

    def _cut(self, images: torch.Tensor) -> torch.Tensor:
        return images[:, : self._size[0], : self._size[1]]


class Contrastive(nn.Module):
    def __init__(self, student: Student) -> None:
        super().__init__()
        self._size, hidden = student.blueprint.size, min(4 * max(student.width, WIDTH), MOST_HIDDEN_WIDTH)
        self.projected = _Projected(student, _mlp(student.width, hidden, hidden, WIDTH))
        self.predictor = _mlp(WIDTH, hidden, WIDTH)
        self.keys = ModelEmaV3(self.projected, DECAY).requires_grad_(False)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        views = recoloured(resized_crops(pixels.repeat(2, 1, 1, 1), self._size, LEAST_AREAS["contrastive"]))
        queries = self.predictor(self.projected(views)).chunk(2)
        with torch.no_grad():
            keys = self.keys(views).chunk(2)
        return momentum_contrast(queries[0], keys[1]) + momentum_contrast(queries[1], keys[0])


class _Projected(nn.Module):
    def __init__(self, student: Student, projector: nn.Module) -> None:
        super().__init__()
        self.student, self.projector = student, projector

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.projector(self.student.embedded(pixels))


def _mlp(*widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()
    return nn.Sequential(*layers[:-2], nn.BatchNorm1d(widths[-1], affine=False))
