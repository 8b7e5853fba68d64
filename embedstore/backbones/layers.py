"""The tokens of a vision transformer after any of its blocks, in place of its pooled vector."""

from typing import Any

import torch
from open_clip import transformer as clip
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from embedstore.errors import InputError


class Tokens(nn.Module):
    """Runs the first `depth` blocks (default: all) and then the final norm. It takes `network` apart."""

    def __init__(self, network: Any, depth: int | None = None) -> None:
        super().__init__()
        self.vit = vit = getattr(network, "trunk", network)  # open_clip wraps timm's for SigLIP
        self._is_clip = isinstance(vit, clip.VisionTransformer) and vit.attn_pool is None
        if self._is_clip:
            vit.pool_type, vit.proj, owner, name = "none", None, vit.transformer, "resblocks"
        elif isinstance(vit, VisionTransformer):
            vit.global_pool, owner, name = "", vit, "blocks"
        else:
            raise InputError(
                "Layers can be looked into only in a plain vision transformer; choose such a model."
            )
        blocks = getattr(owner, name)
        if depth is not None and not 1 <= depth <= len(blocks):
            raise InputError(f"This model has the layers 1 to {len(blocks)}, and no layer {depth}.")
        setattr(owner, name, blocks[:depth])
        self.prefix: int = 1 if self._is_clip else vit.num_prefix_tokens  # class and register tokens
        self.has_class_token = self._is_clip or vit.cls_token is not None

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """(images, tokens, width)."""
        return self.vit(images) if self._is_clip else self.vit.forward_features(images)

    def normed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.vit.ln_post(tokens) if self._is_clip else self.vit.norm(tokens)

    def pooled(self, tokens: torch.Tensor, pooling: str) -> torch.Tensor:
        if pooling == "cls" and not self.has_class_token:
            raise InputError("This model has no class token; use pool=mean.")
        return tokens[:, 0] if pooling == "cls" else tokens[:, self.prefix :].mean(1)

    def replace_blocks(self, blocks: nn.Module) -> None:
        setattr(self.vit, "transformer" if self._is_clip else "blocks", blocks)


class Layer(nn.Module):
    def __init__(self, network: nn.Module, depth: int | None, pooling: str) -> None:
        super().__init__()
        self.tokens, self._pooling = Tokens(network, depth), pooling

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.tokens.pooled(self.tokens(images), self._pooling)
