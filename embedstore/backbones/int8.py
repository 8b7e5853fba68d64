"""Linear layers in 8-bit integers, with a scale for each output channel and for each token.

The scales come from the weights and the token alone, so a vector depends on no batch and no calibration.
"""

import torch
import torch.nn.functional as F
from torch import nn

from embedstore.backbones.packed import USUAL_ROWS

_LARGEST = 126  # leaves room for a scale that bfloat16 has rounded up
_ZERO_POINT = 128

_capabilities = torch.cpu.get_capabilities()
HAS_KERNEL = bool(_capabilities.get("avx2"))
HAS_VNNI = bool(_capabilities.get("avx512_vnni") or _capabilities.get("avx_vnni"))
# Without VNNI, oneDNN adds each pair of products in 16 bits. Larger weights would saturate them.
_LARGEST_WITHOUT_VNNI = 63


class Int8Linear(nn.Module):
    """Where there is no integer kernel, the same whole numbers are multiplied as floats."""

    def __init__(self, linear: nn.Linear, device: torch.device) -> None:
        super().__init__()
        has_kernel = device.type == "cpu" and HAS_KERNEL
        largest = _LARGEST_WITHOUT_VNNI if has_kernel and not HAS_VNNI else _LARGEST
        levels, scales = _quantized(linear.weight.detach(), largest)
        self.bias = nn.Parameter(torch.zeros(len(levels)) if linear.bias is None else linear.bias, False)
        self._packed = None
        if has_kernel:
            weight = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), [USUAL_ROWS, levels.shape[1]])
            self._packed = weight, scales[:, 0], torch.zeros(len(levels), dtype=torch.int64)
        else:
            self.weight = nn.Parameter(levels * scales, False)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        levels, scales = _quantized(rows)
        if self._packed is None:
            return F.linear(levels.mul_(scales), self.weight, self.bias)
        # oneDNN's kernel for signed inputs is thousands of times slower than this one.
        unsigned = levels.to(torch.int8).view(torch.uint8).bitwise_xor_(_ZERO_POINT)
        products = torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, _ZERO_POINT, *self._packed, None, 1.0, 0, rows.dtype, "none", [], ""
        )
        return torch.addcmul(self.bias, products, scales, out=products)


def quantize_linears(module: nn.Module, device: torch.device) -> None:
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, Int8Linear(child, device))


def _quantized(rows: torch.Tensor, largest: int = _LARGEST) -> tuple[torch.Tensor, torch.Tensor]:
    """Whole numbers up to `largest`, and the factor for each row that brings them back."""
    magnitudes = rows.abs()
    # Positive floats rank as their bits do, and integers compare several times faster.
    bits = magnitudes.view(torch.int16 if rows.itemsize == 2 else torch.int32)
    peaks = bits.amax(-1, keepdim=True).view(rows.dtype)
    scales = (peaks / largest).clamp_min_(torch.finfo(rows.dtype).tiny)
    return torch.mul(rows, scales.reciprocal(), out=magnitudes).round_(), scales
