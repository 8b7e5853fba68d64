"""Linear layers whose weights are laid out for oneDNN once, rather than on every call.

These are the operators that torch.compile emits for a CPU, without its need for a C++ compiler.
"""

import torch
from torch import nn

USUAL_ROWS = 800  # a hint for the layout; any number of rows works

Activation = tuple[str, list[float], str]  # its name, arguments and algorithm


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear, activation: Activation | None) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), USUAL_ROWS)
        self._bias = None if linear.bias is None else linear.bias.detach()
        self._activation = activation or ("none", [], "")

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(rows, self._weight, self._bias, *self._activation)


def pack_linears(module: nn.Module) -> None:
    """Swaps them in place. In a Sequential, the activation that follows one becomes part of it."""
    children = list(module.named_children())
    for (name, child), (next_name, following) in zip(children, [*children[1:], ("", None)], strict=False):
        if type(child) is not nn.Linear:
            pack_linears(child)
            continue
        activation = _fusable(following) if isinstance(module, nn.Sequential) else None
        setattr(module, name, PackedLinear(child, activation))
        if activation is not None:
            setattr(module, next_name, nn.Identity())


def _fusable(module: nn.Module | None) -> Activation | None:
    if type(module) is nn.GELU:
        return "gelu", [], module.approximate
    return ("swish", [], "") if type(module) is nn.SiLU else None
