"""Choosing a device, and the fastest precision that it runs natively.

Importing torch takes longer than a small job does, so this module waits with it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from embedstore.errors import InputError

if TYPE_CHECKING:
    import torch


def resolve_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or the best one present."""
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None or name == "auto":
        return torch.device("cpu" if accelerator is None else accelerator.type)
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"'{name}' is not a device; use cpu, cuda, cuda:N or mps.") from None
    if device.type == "cpu":
        return device
    present = accelerator is not None and accelerator.type == device.type
    if not present or (device.index or 0) >= torch.accelerator.device_count():
        raise InputError(f"This machine has no device '{name}'; leave it out to use the best one present.")
    return device


def resolve_devices(name: str | None = None) -> list[torch.device]:
    """Every GPU, unless one is named by its number."""
    import torch

    device = resolve_device(name)
    if device.type == "cuda" and device.index is None:
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [device]


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Half precision where the hardware multiplies in it. Emulated, it is slower than float32."""
    import torch

    if device.type != "cpu":
        return torch.float16
    capabilities = torch.cpu.get_capabilities()
    native = capabilities.get("amx_bf16") or capabilities.get("avx512_bf16")
    return torch.bfloat16 if native else torch.float32


def clustering_dtype(device: torch.device) -> torch.dtype:
    """A GPU's float16 is too narrow for a whitening map, and there float32 is fast enough."""
    import torch

    return fastest_dtype(device) if device.type == "cpu" else torch.float32
