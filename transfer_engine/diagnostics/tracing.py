"""One pass through a transformer, measuring each layer on the way, so that no layer has to be kept."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from embedstore import InputError, Space
from embedstore.backbones.layers import Tokens
from embedstore.backbones.lean_vit import LeanBlock, find_stack, make_lean
from embedstore.backbones.networks import load_network
from embedstore.backbones.vits import Vit
from transfer_engine.diagnostics import measures

BATCH = 8
SPECTRUM_IMAGES = 16  # each takes a decomposition at every depth
MAPPED_IMAGES = 3


@dataclass(frozen=True)
class Trace:
    """Each measure's values by depth, with a row for each image measured. Depth 0 is the embedding."""

    values: dict[str, dict[int, np.ndarray]]

    def means(self, name: str) -> dict[int, np.ndarray]:
        return {depth: rows.mean(0) for depth, rows in self.values.get(name, {}).items()}


class Tracer:
    def __init__(self, space: Space, device: torch.device) -> None:
        self._recipe, self._device = space.network.preprocessing, device
        try:
            self._tokens = Tokens(load_network(space))
        except InputError as error:
            raise InputError(f"{space.name}: {error}") from None
        if (stack := find_stack(make_lean(self._tokens))) is None:
            raise InputError(
                f"The blocks of {space.name} are of an unusual kind; choose a plain vision transformer."
            )
        self._blocks = _MeasuredBlocks(stack, self._tokens, self._recipe.size)
        Vit(self._tokens.vit).set_layers(self._blocks)
        self._tokens.to(device)

    @torch.inference_mode()
    def add(self, pixels: np.ndarray) -> None:
        """(images, height, width, 3) bytes."""
        mean, std = (
            torch.tensor(values, device=self._device) for values in (self._recipe.mean, self._recipe.std)
        )
        self._tokens(((torch.from_numpy(pixels).to(self._device) / 255 - mean) / std).permute(0, 3, 1, 2))

    def result(self) -> Trace:
        found = self._blocks.found
        return Trace(
            {name: {depth: np.concatenate(rows) for depth, rows in found[name].items()} for name in found}
        )


class _MeasuredBlocks(nn.Module):
    def __init__(self, blocks: nn.Sequential, tokens: Tokens, size: tuple[int, int]) -> None:
        super().__init__()
        self.blocks, self._size, self._seen = blocks, size, 0
        self._prefix, self._normed, self._pooled = tokens.prefix, tokens.normed, tokens.pooled
        self._poolings = ("cls", "mean") if tokens.has_class_token else ("mean",)
        self.found: dict[str, dict[int, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        patch_side = math.sqrt(math.prod(self._size) / (tokens.shape[1] - self._prefix))
        grid = round(self._size[0] / patch_side), round(self._size[1] / patch_side)
        self._note(0, **self._of_tokens(tokens, grid))
        depth, patches = 0, slice(-math.prod(grid), None)  # prompts lie before the patches
        for block in self.blocks:
            if not isinstance(block, LeanBlock):
                tokens = block(tokens)
                continue
            depth += 1
            attention, heads, attended, after = block.step_by_step(tokens)
            attention = measures.among_patches(attention, tokens.shape[1] - math.prod(grid))
            normed = self._normed(torch.cat([after[:, : self._prefix], after[:, patches]], dim=1))
            centre = grid[0] // 2 * grid[1] + grid[1] // 2
            self._note(
                depth,
                distance=measures.attention_distance(attention, grid, patch_side),
                information=measures.mutual_information(attention),
                head_similarity=measures.mean_pair_cosine(heads[:, :, patches].transpose(1, 2)).mean(1),
                depth_similarity=F.cosine_similarity(tokens[:, patches], attended[:, patches], dim=-1).mean(
                    1
                ),
                maps=attention[: max(0, MAPPED_IMAGES - self._seen), :, centre].mean(1).unflatten(1, grid),
                **self._of_tokens(after, grid),
                **{pooling: self._pooled(normed, pooling) for pooling in self._poolings},
            )
            tokens = after
        self._seen += len(tokens)
        return tokens

    def _of_tokens(self, tokens: torch.Tensor, grid: tuple[int, int]) -> dict[str, torch.Tensor]:
        patches = tokens[:, -math.prod(grid) :]
        return {
            "token_similarity": measures.mean_pair_cosine(patches),
            "fourier": measures.fourier_curve(patches, grid),
            "token_spectrum": measures.log_spectrum(patches[: max(0, SPECTRUM_IMAGES - self._seen)]),
            "mean_patch": patches.mean(1),
        }

    def _note(self, depth: int, **measured: torch.Tensor) -> None:
        for name, values in measured.items():
            self.found[name][depth].append(values.cpu().numpy().copy())  # a view would keep all tokens
