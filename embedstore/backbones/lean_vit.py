"""An inference-only transformer block that computes what the libraries' blocks do, in fewer passes.

Once matrix products run in half precision, the passes over memory between them are much of the time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from open_clip import transformer as clip
from timm import layers
from timm.models import vision_transformer as timm_vit
from torch import nn

from embedstore.backbones.tuned.prompts import PromptLayer
from embedstore.backbones.vits import Vit

_QUICK_GELU_SLOPE = 1.702
HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))
_CACHED_SCORES = 2**19
_CACHED_TOKENS = 2400  # on a CPU, a larger batch falls out of the cache
_LARGEST_TOTAL = 1e33


class LeanBlock(nn.Module):
    """Pre-norm attention and MLP. It overwrites its input."""

    def __init__(
        self,
        heads: int,
        attention: tuple[nn.Module, nn.Linear, nn.Linear, nn.Module],
        mlp: tuple[nn.Module, nn.Module, nn.Module],
    ) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.qkv, self.projection, attention_scale = attention
        self.mlp_norm, self.mlp, mlp_scale = mlp
        self.attention_gain = getattr(attention_scale, "gamma", None)
        self.mlp_gain = getattr(mlp_scale, "gamma", None)
        self.class_token_only = False

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:  # (images, tokens, width)
        queries, keys, values = self._by_head(tokens)
        if self.class_token_only:
            queries, tokens = queries[:, :, :1], tokens[:, :1].contiguous()
        attended = attend(queries, keys, values).transpose(1, 2).flatten(2)
        _add_to(tokens, self.projection(attended), self.attention_gain)
        _add_to(tokens, self.mlp(self.mlp_norm(tokens)), self.mlp_gain)
        return tokens

    def step_by_step(self, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The attention weights, the heads' outputs, and the tokens after attention and after the MLP."""
        queries, keys, values = self._by_head(tokens)
        weights = (queries @ keys.mT * queries.shape[-1] ** -0.5).softmax(-1)
        heads = weights @ values
        _add_to(
            attended := tokens.clone(), self.projection(heads.transpose(1, 2).flatten(2)), self.attention_gain
        )
        _add_to(after := attended.clone(), self.mlp(self.mlp_norm(attended)), self.mlp_gain)
        return weights, heads, attended, after

    def _by_head(self, tokens: torch.Tensor) -> torch.Tensor:
        """Queries, keys and values, each (images, heads, tokens, head width)."""
        return self.qkv(self.attention_norm(tokens)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)


class LeanStack(nn.Sequential):
    """The blocks, in a precision of their own.

    They are nearly all of the work. The stem stays in float32, as flat images lose most when it is rounded.
    """

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        inner = tokens.to(next(self.parameters()).dtype).contiguous()
        chunks = inner.chunk(-(-inner.shape[:2].numel() // _CACHED_TOKENS) if inner.is_cpu else 1)
        return torch.cat([nn.Sequential.forward(self, chunk) for chunk in chunks]).to(tokens.dtype)


def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Without AMX, torch's fused bfloat16 kernel takes three times as long as two plain products."""
    if queries.dtype != torch.bfloat16 or not queries.is_cpu or HAS_AMX:
        return F.scaled_dot_product_attention(queries, keys, values)
    images, heads, length, width = queries.shape
    attended = queries.new_empty(images, length, heads, width).transpose(1, 2)  # as the projection reads it
    step = max(1, _CACHED_SCORES // (heads * length * keys.shape[2]))
    for chunk in zip(*(part.split(step) for part in (queries, keys, values, attended)), strict=True):
        _attend_plainly(*chunk)
    return attended


def _attend_plainly(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, out: torch.Tensor
) -> None:
    # Softmax ignores a shift of the keys. Centred ones give scores that lose less in rounding, and of which
    # the best is never below zero, so their exponentials cannot all vanish.
    centred = torch.sub(keys, keys[:, :, ::8].mean(2, keepdim=True), out=keys.new_empty(keys.shape))
    scaled = torch.mul(queries, queries.shape[-1] ** -0.5, out=queries.new_empty(queries.shape))
    weights = (scaled @ centred.mT).exp_()
    totals = weights.sum(-1, keepdim=True)
    if totals.max() < _LARGEST_TOTAL:
        torch.div(weights @ values, totals, out=out)
    else:
        out.copy_((scaled @ centred.mT).softmax(-1) @ values)


def make_lean(network: nn.Module) -> nn.Module:
    """Swaps the blocks of a plain open_clip or timm ViT in place. Any other network stays as it is."""
    vit = Vit.inside(network)
    if vit is None or type(vit.module) not in (clip.VisionTransformer, timm_vit.VisionTransformer):
        return network
    is_plain, convert = (_is_plain_clip, _from_clip) if vit.is_clip else (_is_plain_timm, _from_timm)
    if all(isinstance(layer, PromptLayer) or is_plain(layer) for layer in vit.layers):
        layers = [layer if isinstance(layer, PromptLayer) else convert(layer) for layer in vit.layers]
        last = [layer for layer in layers if isinstance(layer, LeanBlock)][-1]
        last.class_token_only = vit.pools_class_token  # nothing then reads the other tokens after it
        vit.set_layers(LeanStack(*layers))
    return network


def find_stack(network: nn.Module) -> LeanStack | None:
    return next((part for part in network.modules() if isinstance(part, LeanStack)), None)


def _is_plain_clip(block: Any) -> bool:
    return type(block) is clip.ResidualAttentionBlock


def _is_plain_timm(block: Any) -> bool:
    if type(block) is not timm_vit.Block or type(block.attn) is not layers.Attention:
        return False
    extras = (block.attn.q_norm, block.attn.norm, block.attn.gate or nn.Identity())
    return all(isinstance(extra, nn.Identity) for extra in extras)


def _from_clip(block: Any) -> LeanBlock:
    qkv = nn.Linear(1, 1, device="meta")
    qkv.weight, qkv.bias = block.attn.in_proj_weight, block.attn.in_proj_bias
    up, activation, down, *adapter = block.mlp
    if isinstance(activation, clip.QuickGELU):
        # x sigmoid(sx) = silu(sx) / s, which is one pass in place rather than three.
        up.weight = nn.Parameter(up.weight * _QUICK_GELU_SLOPE, requires_grad=False)
        up.bias = nn.Parameter(up.bias * _QUICK_GELU_SLOPE, requires_grad=False)
        down.weight = nn.Parameter(down.weight / _QUICK_GELU_SLOPE, requires_grad=False)
        activation = nn.SiLU(inplace=True)
    attention = (block.ln_1, qkv, block.attn.out_proj, block.ls_1)
    return LeanBlock(
        block.attn.num_heads,
        attention,
        (block.ln_2, nn.Sequential(up, activation, down, *adapter), block.ls_2),
    )


def _from_timm(block: Any) -> LeanBlock:
    attention = (block.norm1, block.attn.qkv, block.attn.proj, block.ls1)
    mlp = block.mlp
    if type(mlp) is layers.Mlp and isinstance(mlp.norm, nn.Identity):
        mlp = nn.Sequential(mlp.fc1, mlp.act, mlp.fc2)
    return LeanBlock(block.attn.num_heads, attention, (block.norm2, mlp, block.ls2))


def _add_to(tokens: torch.Tensor, update: torch.Tensor, gain: torch.Tensor | None) -> None:
    if gain is None:
        tokens.add_(update)
    else:
        tokens.addcmul_(update, gain)
