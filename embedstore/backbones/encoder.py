"""Running an image network: uint8 pixels in, float16 vectors out, on any device."""

import logging
import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn

from embedstore.arrays import finite_rows
from embedstore.backbones.int8 import quantize_linears
from embedstore.backbones.lean_vit import find_stack, make_lean
from embedstore.backbones.packed import pack_linears
from embedstore.errors import EmbedstoreError, InputError
from embedstore.spaces import Preprocessing

# Precisions share a space only while they agree this well with float32.
MEAN_COSINE = 0.999
WORST_COSINE = 0.995
# Rounding to 8 bits magnifies any difference, so there the gap to a cosine of 1 may be this many times wider.
INT8_SLACK = 20
TRIAL_IMAGES = 4

Images = Sequence[np.ndarray] | torch.Tensor  # each (height, width, 3) bytes; a tensor is on the device

_log = logging.getLogger(__name__)
_loading = threading.Lock()  # timm builds models under global settings


def agree(exact: np.ndarray, other: np.ndarray, int8: bool = False) -> bool:
    first, second = (torch.tensor(rows).flatten(1).float() for rows in (exact, other))
    gaps = (1 - torch.cosine_similarity(first, second)) / (INT8_SLACK if int8 else 1)
    return bool(gaps.mean() <= 1 - MEAN_COSINE and gaps.max() <= 1 - WORST_COSINE)


class Encoder:
    """Threads may share one. `max_batch` halves whenever the device runs out of memory."""

    def __init__(
        self,
        network: nn.Module,
        recipe: Preprocessing,
        device: torch.device,
        max_batch: int,
        int8: bool = False,
    ) -> None:
        self.device = device
        self.max_batch = max_batch
        self._stack, self._int8 = find_stack(network), int8
        if int8:
            if self._stack is None:
                raise InputError(
                    "--fast works only for plain vision transformers; leave it out for this model."
                )
            quantize_linears(self._stack, device)
        self._network = network.to(device)
        self._input_dtype = torch.float32
        mean, std = (torch.tensor(values)[:, None, None] for values in (recipe.mean, recipe.std))
        self._scale, self._shift = (1 / (255 * std)).to(device), (-mean / std).to(device)

    def __call__(self, images: Images) -> np.ndarray:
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

    def lower_precision(self, dtype: torch.dtype, trial: Images) -> bool:
        """Casts the weights once, which autocast would do for every batch. False if the vectors suffered."""
        exact, stack = self(trial), self._stack
        (self._network if stack is None else stack).to(dtype)
        if stack is not None and self.device.type == "cpu" and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            pack_linears(stack)
        self._input_dtype = dtype if stack is None else torch.float32
        return agree(exact, self(trial), self._int8)

    @torch.inference_mode()
    def _forward(self, images: Images) -> np.ndarray:
        pixels = (images if isinstance(images, torch.Tensor) else self._upload(images)).permute(0, 3, 1, 2)
        inputs = (pixels * self._scale).add_(self._shift).to(self._input_dtype)
        return self._network(inputs).to(torch.float16).cpu().numpy()

    def _upload(self, images: Sequence[np.ndarray]) -> torch.Tensor:
        """Pixels cross the bus as bytes, from pinned memory: a quarter of the traffic, and no wait for it."""
        pinned = self.device.type == "cuda"
        pixels = torch.empty((len(images), *images[0].shape), dtype=torch.uint8, pin_memory=pinned)
        np.stack(images, out=pixels.numpy())
        return pixels.to(self.device, non_blocking=pinned)


class TunedEncoder:
    """Loads its network on first use, and runs it in `dtype` wherever the vectors survive that.

    A network that fails the trial runs in float32, and so does any image that overflows.
    """

    def __init__(
        self,
        load: Callable[[], nn.Module],
        recipe: Preprocessing,
        device: torch.device,
        dtype: torch.dtype,
        max_batch: int,
        int8: bool = False,
    ) -> None:
        self.dtype = dtype
        self._new_encoder = lambda: Encoder(make_lean(load()), recipe, device, max_batch, int8)
        self._device = device
        self._encoders: dict[torch.dtype, Encoder] = {}

    def __call__(self, images: Images) -> np.ndarray:
        vectors = self._encoder(self.dtype, images)(images)
        for row in np.flatnonzero(~finite_rows(vectors)).tolist() if self.dtype != torch.float32 else ():
            vectors[row] = self._encoder(torch.float32, images)(images[row : row + 1])[0]
        return vectors

    def _encoder(self, dtype: torch.dtype, images: Images) -> Encoder:
        with _loading:
            if self.dtype not in self._encoders and self.dtype != torch.float32:
                self._try_lower_precision(images[:TRIAL_IMAGES])
            dtype = dtype if dtype in self._encoders else torch.float32
            if dtype not in self._encoders:
                self._encoders[dtype] = self._load()
            return self._encoders[dtype]

    def _try_lower_precision(self, trial: Images) -> None:
        encoder = self._load()
        if encoder.lower_precision(self.dtype, trial):
            self._encoders[self.dtype] = encoder
        else:
            _log.warning("A model's vectors are not exact enough in %s, so it runs in float32.", self.dtype)
            self.dtype = torch.float32

    def _load(self) -> Encoder:
        try:
            return self._new_encoder()
        except torch.OutOfMemoryError:
            raise _too_small(self._device) from None


def _too_small(device: torch.device) -> EmbedstoreError:
    return EmbedstoreError(
        f"The model does not fit in the memory of {device}; use a smaller one or --device cpu."
    )
