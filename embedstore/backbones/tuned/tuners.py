"""Making a frozen network tunable, by prompts or by any of their alternatives in Jia et al."""

from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import nn

from embedstore.backbones.patches import feature_map
from embedstore.backbones.tuned.prompts import add_prompts
from embedstore.backbones.tuned.record import TunedModel
from embedstore.backbones.vits import Vit
from embedstore.errors import InputError
from embedstore.spaces import Space


class Adapter(nn.Module):
    """It starts as the identity. Were both layers zero, neither would ever get a gradient."""

    def __init__(self, width: int, reduction: int) -> None:
        super().__init__()
        narrow = max(1, width // reduction)
        down, up = nn.Linear(width, narrow), nn.Linear(narrow, width)
        for parameter in (down.bias, up.weight, up.bias):
            nn.init.zeros_(parameter)
        self.detour = nn.Sequential(down, nn.GELU(), up)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens + self.detour(tokens)


class SideTuned(nn.Module):
    """A learnt blend of the frozen network's features with those of a small one beside it."""

    def __init__(self, frozen: nn.Module, side: Any, space: Space) -> None:
        super().__init__()
        self.frozen, self.side, self._shape = frozen, side.eval(), space.shape
        with torch.no_grad():
            width = self._beside(torch.zeros(1, 3, *space.network.preprocessing.size)).shape[-1]
        self.projection = nn.Linear(width, space.shape[-1], bias=False)
        nn.init.zeros_(self.projection.weight)  # so a head that suits the frozen features is a good start
        self.balance = nn.Parameter(torch.zeros(1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        share = self.balance.sigmoid()
        return share * self.frozen(images) + (1 - share) * self.projection(self._beside(images))

    def _beside(self, images: torch.Tensor) -> torch.Tensor:
        if len(self._shape) == 1:
            return self.side(images)
        grid = feature_map(self.side, self.side.forward_features(images), images.shape[2:])
        return F.interpolate(grid, self._shape[:2], mode="bilinear").permute(0, 2, 3, 1)


def make_tunable(network: nn.Module, model: TunedModel, side_weights: Path | None = None) -> nn.Module:
    """`network` is the base's, frozen, and is taken apart. Just what is to be trained requires a gradient."""
    tuning = model.tuning
    match tuning.method:
        case "prompts":
            add_prompts(_vit(network, model.base), tuning)
        case "adapter":
            vit = _vit(network, model.base)
            for block in vit.layers:
                parts = block.mlp if isinstance(block.mlp, nn.Sequential) else [block.mlp]
                block.mlp = nn.Sequential(*parts, Adapter(vit.width, tuning.reduction))
        case "side":
            side = timm_network(str(tuning.side), tuning.side_options, side_weights)
            return SideTuned(network, side, model.base)
        case "partial":
            for parameter in last_blocks(network, tuning.blocks):
                parameter.requires_grad_()
        case "bias":
            for name, parameter in network.named_parameters():
                parameter.requires_grad_(name.endswith("bias"))
        case "full":
            network.requires_grad_()
    return network


def trained_state(network: nn.Module, model: TunedModel) -> list[str]:
    """The names of what training changes: some parameters, and the statistics of a part that trains whole."""
    whole = {"full": ("",), "side": ("side.",)}.get(model.tuning.method, ())
    state = network.state_dict(keep_vars=True)
    return [name for name, tensor in state.items() if tensor.requires_grad or name.startswith(whole)]


def blocks_of(network: nn.Module) -> list[nn.Module]:
    """The innermost numbered parts that are more than one layer, such as `layer4.1` or `blocks.11`."""
    if vit := Vit.inside(network):
        return [layer for layer in vit.layers if hasattr(layer, "mlp")]
    numbered = {
        name: part
        for name, part in network.named_modules()
        if name.rpartition(".")[2].isdecimal() and any(True for _ in part.children())
    }
    return [part for name, part in numbered.items() if not any(n.startswith(f"{name}.") for n in numbered)]


def last_blocks(network: nn.Module, count: int) -> list[nn.Parameter]:
    """Their parameters, and those of whatever follows them, such as the final norm."""
    blocks = [block for block in blocks_of(network) if any(True for _ in block.parameters())]
    if count > len(blocks):
        raise InputError(f"This model has {len(blocks)} blocks, so its last {count} cannot be trained.")
    parameters, first = list(network.parameters()), next(blocks[-count].parameters())
    following = parameters[[parameter is first for parameter in parameters].index(True) :]
    # CLIP's projection is listed before its blocks, though it comes after them.
    vit = Vit.inside(network)
    return [*following, vit.module.proj] if vit and vit.is_clip and vit.module.proj is not None else following


def timm_network(architecture: str, options: dict[str, Any], weights: Path | None) -> Any:
    """Without its classifier. With no `weights` it is random."""
    overlay = {"file": str(weights), "custom_load": False} if weights else None
    return timm.create_model(
        architecture, num_classes=0, pretrained=bool(weights), pretrained_cfg_overlay=overlay, **options
    )


def takes_prompts(network: nn.Module) -> bool:
    """Whether it is a plain vision transformer."""
    vit = Vit.inside(network)
    return (
        vit is not None
        and all(hasattr(block, "mlp") for block in vit.layers)
        and (vit.is_clip or type(vit.module.patch_embed) is timm.layers.PatchEmbed)
    )


def _vit(network: nn.Module, space: Space) -> Vit:
    if (vit := Vit.inside(network)) is None or not takes_prompts(network):
        raise InputError(
            f"Prompts and adapters need a plain vision transformer, which {space.name} is not; "
            "choose --method partial, bias, side or full."
        )
    return vit
