"""Running an image network: uint8 pixels in, float16 vectors out, on any device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn

from embedstore.backbones.lean_vit import make_lean
from embedstore.errors import EmbedstoreError
from embedstore.spaces import Preprocessing

# Precisions share a space only while they agree this well with float32.
MEAN_COSINE = 0.999
WORST_COSINE = 0.995
TRIAL_IMAGES = 4


class Encoder:
    """Threads may share one. `max_batch` halves whenever the device runs out of memory."""

    def __init__(
        self, network: nn.Module, recipe: Preprocessing, device: torch.device, max_batch: int
    ) -> None:
        self.device = device
        self.dtype = torch.float32
        self.max_batch = max_batch
        self._network = network.to(device)
        mean, std = (
            torch.tensor(values, device=device)[:, None, None] for values in (recipe.mean, recipe.std)
        )
        self._scale, self._shift = 1 / (255 * std), -mean / std

    def __call__(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Each image is (height, width, 3)."""
        vectors, start = [], 0
        while start < len(images):
            batch = images[start : start + self.max_batch]
            try:
                vectors.append(self._forward(batch))
                start += len(batch)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise _too_small(self.device) from None
                self.max_batch = min(self.max_batch, len(batch) // 2)
        return np.concatenate(vectors)

    def lower_precision(self, dtype: torch.dtype, trial: Sequence[np.ndarray]) -> bool:
        """Casts the weights once, which autocast would do for every batch. False if the vectors suffered."""
        exact = torch.from_numpy(self(trial)).flatten(1).float()
        self._network.to(dtype)
        self.dtype = dtype
        cosines = torch.cosine_similarity(exact, torch.from_numpy(self(trial)).flatten(1).float())
        return bool(cosines.mean() >= MEAN_COSINE and cosines.min() >= WORST_COSINE)

    @torch.inference_mode()
    def _forward(self, images: Sequence[np.ndarray]) -> np.ndarray:
        # Pixels cross the bus as bytes, from pinned memory: a quarter of the traffic, and no wait for it.
        pinned = self.device.type == "cuda"
        pixels = torch.empty((len(images), *images[0].shape), dtype=torch.uint8, pin_memory=pinned)
        np.stack(images, out=pixels.numpy())
        pixels = pixels.to(self.device, non_blocking=pinned).permute(0, 3, 1, 2)
        inputs = (pixels * self._scale).add_(self._shift).to(self.dtype)
        return self._network(inputs).to(torch.float16).cpu().numpy()


def tuned_encoder(
    load: Callable[[], nn.Module],
    recipe: Preprocessing,
    images: Sequence[np.ndarray],
    *,
    device: torch.device,
    dtype: torch.dtype,
    max_batch: int,
) -> Encoder:
    """An encoder in `dtype`, or in float32 if this network's vectors of `images` do not survive that."""

    def exact() -> Encoder:
        try:
            return Encoder(make_lean(load()), recipe, device, max_batch)
        except torch.OutOfMemoryError:
            raise _too_small(device) from None

    encoder = exact()
    if dtype == torch.float32 or encoder.lower_precision(dtype, images[:TRIAL_IMAGES]):
        return encoder
    del encoder
    return exact()


def _too_small(device: torch.device) -> EmbedstoreError:
    return EmbedstoreError(
        f"The model does not fit in the memory of {device}; use a smaller one or --device cpu."
    )
