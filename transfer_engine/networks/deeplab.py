"""The DeepLabV3 head (Chen et al., arXiv 1706.05587)."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 256
DILATIONS = (6, 12, 18)
PUBLISHED_GRID = 32  # on a much smaller map, the published dilations would reach nothing but padding


class DeepLabHead(nn.Module):
    """From a feature map of `grid` (rows, columns) to logits on the same grid."""

    def __init__(self, channels: int, classes: int, grid: tuple[int, ...]) -> None:
        super().__init__()
        dilations = [max(n, round(d * max(grid) / PUBLISHED_GRID)) for n, d in enumerate(DILATIONS, 1)]
        self.branches = nn.ModuleList([_block(channels, 1), *(_block(channels, 3, d) for d in dilations)])
        self.whole_image = _block(channels, 1)
        self.merge = nn.Sequential(_block(5 * WIDTH, 1), nn.Dropout(0.1), nn.Conv2d(WIDTH, classes, 1))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        context = self.whole_image(features.mean((2, 3), keepdim=True)).expand(-1, -1, *features.shape[2:])
        return self.merge(torch.cat([*(branch(features) for branch in self.branches), context], dim=1))


def resized(maps: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
    return maps if maps.shape[2:] == size else F.interpolate(maps, size, mode="bilinear")


def _block(channels: int, kernel: int, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(
        channels, WIDTH, kernel, padding=dilation * (kernel // 2), dilation=dilation, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(WIDTH), nn.ReLU(inplace=True))
