"""Mixed precision, wherever it is the quicker."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from embedstore.backbones.lean_vit import HAS_AMX
from embedstore.devices import fastest_dtype


def training_dtype(network: nn.Module, device: torch.device) -> torch.dtype:
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16  # it has float32's range, so the loss needs no scaling
    is_depthwise = any(isinstance(m, nn.Conv2d) and m.groups == m.in_channels > 1 for m in network.modules())
    # On a CPU, depthwise convolutions train at half the speed in bfloat16.
    return torch.float32 if is_depthwise and device.type == "cpu" else fastest_dtype(device)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, None if dtype == torch.float32 else dtype, dtype != torch.float32)


@contextmanager
def quickest_attention(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Without AMX, plain bfloat16 products train a transformer much faster than the fused kernel."""
    if (device.type, dtype, HAS_AMX) != ("cpu", torch.bfloat16, False):
        yield
        return
    flags = torch.backends.cuda  # despite its name, this setting is the CPU's too
    before = flags.fp16_bf16_reduction_math_sdp_allowed()
    flags.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        flags.allow_fp16_bf16_reduction_math_sdp(before)
