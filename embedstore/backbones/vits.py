"""One way into the vision transformers of open_clip and timm, whose parts go by different names."""

from collections.abc import Iterable
from typing import Any

from open_clip import transformer as clip
from timm.models.vision_transformer import VisionTransformer
from torch import nn


class Vit:
    """A handle on `module`, which it changes in place."""

    def __init__(self, module: Any) -> None:
        self.module, self.is_clip = module, isinstance(module, clip.VisionTransformer)
        self.prefix: int = 1 if self.is_clip else module.num_prefix_tokens  # class and register tokens

    @classmethod
    def inside(cls, network: nn.Module) -> "Vit | None":
        kinds = clip.VisionTransformer, VisionTransformer
        return next((cls(part) for part in network.modules() if isinstance(part, kinds)), None)

    @property
    def layers(self) -> list[Any]:
        """The blocks, with any prompts between them."""
        stack = self.module.transformer if self.is_clip else self.module.blocks
        return list(getattr(stack, "resblocks", stack))

    def set_layers(self, layers: nn.Module | Iterable[nn.Module]) -> None:
        stack = layers if isinstance(layers, nn.Module) else nn.Sequential(*layers)
        setattr(self.module, "transformer" if self.is_clip else "blocks", stack)

    @property
    def patch_embedding(self) -> nn.Conv2d:
        return self.module.conv1 if self.is_clip else self.module.patch_embed.proj

    @property
    def width(self) -> int:
        return self.patch_embedding.out_channels

    @property
    def patches(self) -> int:
        rows, columns = (self.module if self.is_clip else self.module.patch_embed).grid_size
        return rows * columns

    @property
    def pools_class_token(self) -> bool:
        pooling = self.module.pool_type if self.is_clip else self.module.global_pool
        return pooling in ("tok", "token") and self.module.attn_pool is None
