"""A network's last feature map, in place of its pooled vector."""

from typing import Any

import torch
from open_clip import transformer as clip
from open_clip.modified_resnet import ModifiedResNet
from torch import nn

from embedstore.errors import InputError


def feature_map(network: Any, features: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
    """(images, channels, rows, columns) from a timm network's `forward_features` on images of this size."""
    if features.ndim == 3:
        return _on_grid(features[:, getattr(network, "num_prefix_tokens", 0) :], size)
    return features.permute(0, 3, 1, 2) if getattr(network, "output_fmt", "") == "NHWC" else features


class Patches(nn.Module):
    """Gives (images, rows, columns, channels)."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network = getattr(network, "trunk", network)  # open_clip wraps timm's for SigLIP
        # Told that the class token is not all that is read, the lean blocks compute every token.
        if isinstance(network, clip.VisionTransformer):
            network.pool_type, network.output_tokens = "avg", True
        elif isinstance(network, ModifiedResNet):
            network.attnpool = nn.Identity()
        elif getattr(network, "global_pool", None) == "token":
            network.global_pool = ""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        network, size = self.network, images.shape[2:]
        if isinstance(network, clip.VisionTransformer):
            grid = _on_grid(network(images)[1], size)
        elif isinstance(network, ModifiedResNet):
            grid = network(images)
        else:
            grid = feature_map(network, network.forward_features(images), size)
        return grid.permute(0, 2, 3, 1)


class MeanPatch(nn.Module):
    def forward(self, grid: torch.Tensor) -> torch.Tensor:
        return grid.mean((1, 2))


def _on_grid(tokens: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
    count = tokens.shape[1]
    rows = max(1, round((count * size[0] / size[1]) ** 0.5))
    if count % rows:
        raise InputError("This model's tokens do not lie on a grid; choose another.")
    return tokens.unflatten(1, (rows, -1)).permute(0, 3, 1, 2)
