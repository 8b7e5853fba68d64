"""Visual prompts (Jia et al., arXiv 2203.12119): learnt tokens between the blocks of a frozen transformer."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from embedstore.backbones.tuned.record import Tuning
from embedstore.backbones.vits import Vit
from embedstore.errors import InputError

DEEP_DROPOUT = 0.1


class PromptLayer(nn.Module):
    """Whatever lies between the blocks and is no block."""


class Prompts(PromptLayer):
    """Sets its prompts after the class token, in the place of the `replaced` ones that are there."""

    embedding: torch.Tensor | None

    def __init__(self, vit: Vit, tuning: Tuning, replaced: int, dropout: float) -> None:
        super().__init__()
        self._prefix, self._replaced, self._are_added = vit.prefix, replaced, tuning.placement == "add"
        embedding = vit.patch_embedding.weight.detach().flatten(1)  # (width, values in a patch)
        are_pixels, bound = tuning.placement == "pixels", math.sqrt(6 / sum(embedding.shape))
        shape = vit.patches if self._are_added else tuning.prompts, embedding.shape[are_pixels]
        self.prompts = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.register_buffer("embedding", embedding.clone() if are_pixels else None, persistent=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:  # (images, tokens, width)
        prompts = self.prompts if self.embedding is None else F.linear(self.prompts, self.embedding)
        prompts = self.dropout(prompts.to(tokens.dtype).expand(len(tokens), -1, -1))
        prefix, rest = tokens[:, : self._prefix], tokens[:, self._prefix :]
        if self._are_added:
            return torch.cat([prefix, rest + prompts], dim=1)
        return torch.cat([prefix, prompts, rest[:, self._replaced :]], dim=1)


class AfterPrompts(PromptLayer):
    """Leaves the class token, and beside it only the tokens that the network's own pooling is to see."""

    def __init__(self, vit: Vit, tuning: Tuning) -> None:
        super().__init__()
        self._prefix, end = vit.prefix, vit.prefix + tuning.prompts
        spans = {"patches": (end, None), "prompts": (vit.prefix, end), "all": (vit.prefix, None)}
        self._kept = slice(*spans[tuning.pooled])

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return torch.cat([tokens[:, : self._prefix], tokens[:, self._kept]], dim=1)


def add_prompts(vit: Vit, tuning: Tuning) -> None:
    """Each of the first `depth` blocks gets its own. The outputs of the last ones pass on."""
    blocks, layers = vit.layers, list[nn.Module]()
    depth = tuning.depth or len(blocks)
    if depth > len(blocks):
        raise InputError(f"This model has {len(blocks)} blocks; give a --prompt-depth of no more than that.")
    for number, block in enumerate(blocks):
        if number < depth:
            layers.append(Prompts(vit, tuning, tuning.prompts if number else 0, DEEP_DROPOUT * (depth > 1)))
        layers.append(block)
    vit.set_layers(layers if tuning.placement == "add" else [*layers, AfterPrompts(vit, tuning)])
