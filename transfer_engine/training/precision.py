"""Mixed precision, wherever it is the quicker."""

import torch
from torch import nn

from embedstore.devices import fastest_dtype


def training_dtype(network: nn.Module, device: torch.device) -> torch.dtype:
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16  # it has float32's range, so the loss needs no scaling
    is_depthwise = any(isinstance(m, nn.Conv2d) and m.groups == m.in_channels > 1 for m in network.modules())
    # On a CPU, depthwise convolutions train at half the speed in bfloat16.
    return torch.float32 if is_depthwise and device.type == "cpu" else fastest_dtype(device)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, None if dtype == torch.float32 else dtype, dtype != torch.float32)
