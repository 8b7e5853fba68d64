"""Text towers with more than CLIP's own layers, such as layer scales. open_clip builds those."""

from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from torch import nn

from embedstore.backbones.networks import NO_IMAGE_TOWER, loading_errors, read_tensors
from embedstore.devices import resolve_device
from embedstore.spaces import Space


class VariantTower:
    def __init__(self, space: Space, weights: Path, config: dict[str, Any], device: str | None) -> None:
        with loading_errors(space.name):
            model = open_clip.CLIP(
                config["embed_dim"], NO_IMAGE_TOWER, config["text_cfg"], space.network.quick_gelu
            )
            del model.visual
            model.load_state_dict(read_tensors(weights, list(model.state_dict())), assign=True)
        self._device = resolve_device(device)
        self._model = model.eval().to(self._device)
        self._positions, self._mask = model.positional_embedding.data, model.attn_mask

    def __call__(self, tokens: np.ndarray) -> np.ndarray:
        model, length = self._model, tokens.shape[1]
        model.positional_embedding = nn.Parameter(self._positions[:length])
        model.attn_mask = self._mask[:length, :length]
        with torch.inference_mode():
            return model.encode_text(torch.from_numpy(tokens).to(self._device)).cpu().numpy()
