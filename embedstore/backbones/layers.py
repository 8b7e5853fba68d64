"""The tokens of a vision transformer after any of its blocks, in place of its pooled vector."""

import torch
from torch import nn

from embedstore.backbones.tuned.prompts import AfterPrompts, PromptLayer
from embedstore.backbones.vits import Vit
from embedstore.errors import InputError


class Tokens(nn.Module):
    """Runs the first `depth` blocks (default: all) and then the final norm. It takes `network` apart."""

    def __init__(self, network: nn.Module, depth: int | None = None) -> None:
        super().__init__()
        vit = Vit.inside(network)
        if vit is None or (vit.is_clip and vit.module.attn_pool is not None):
            raise InputError(
                "Layers can be looked into only in a plain vision transformer; choose such a model."
            )
        self.vit, self.prefix, self._is_clip = vit.module, vit.prefix, vit.is_clip
        self.has_class_token = vit.is_clip or vit.module.cls_token is not None
        if vit.is_clip:
            vit.module.pool_type, vit.module.proj = "none", None
        else:
            vit.module.global_pool = ""
        layers = vit.layers
        ends = [number for number, layer in enumerate(layers, 1) if not isinstance(layer, PromptLayer)]
        if depth is not None and not 1 <= depth <= len(ends):
            raise InputError(f"This model has the layers 1 to {len(ends)}, and no layer {depth}.")
        end = ends[-1 if depth is None else depth - 1]
        vit.set_layers(layers[:end] + [layer for layer in layers[end:] if isinstance(layer, AfterPrompts)])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """(images, tokens, width)."""
        return self.vit(images) if self._is_clip else self.vit.forward_features(images)

    def normed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.vit.ln_post(tokens) if self._is_clip else self.vit.norm(tokens)

    def pooled(self, tokens: torch.Tensor, pooling: str) -> torch.Tensor:
        if pooling == "cls" and not self.has_class_token:
            raise InputError("This model has no class token; use pool=mean.")
        return tokens[:, 0] if pooling == "cls" else tokens[:, self.prefix :].mean(1)


class Layer(nn.Module):
    def __init__(self, network: nn.Module, depth: int | None, pooling: str) -> None:
        super().__init__()
        self.tokens, self._pooling = Tokens(network, depth), pooling

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.tokens.pooled(self.tokens(images), self._pooling)
