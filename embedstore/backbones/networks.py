"""Building the float32 network of a space, just as open_clip or timm defines it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import open_clip
import timm
import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from embedstore.backbones.layers import Layer
from embedstore.backbones.open_clip_files import open_clip_config
from embedstore.backbones.patches import MeanPatch, Patches
from embedstore.backbones.tuned.record import BODY, TunedModel
from embedstore.backbones.tuned.tuners import make_tunable, timm_network, trained_state
from embedstore.backbones.weights import weights_file
from embedstore.errors import EmbedstoreError, InputError
from embedstore.spaces import PATCHES, Space

# open_clip builds both towers or neither, so the one that is not wanted is made tiny.
NO_TEXT_TOWER = {"context_length": 1, "vocab_size": 1, "width": 8, "heads": 1, "layers": 1}
NO_IMAGE_TOWER = {"image_size": 1, "patch_size": 1, "width": 64, "layers": 1}


def load_network(space: Space) -> nn.Module:
    """The image network with its pretrained weights. Without them this raises."""
    if space.network.library == "none":
        return nn.Flatten()
    weights = weights_file(space)
    with loading_errors(space.name):
        return build_network(space, weights)


def build_network(space: Space, weights: Path | None) -> nn.Module:
    """With no `weights` the network is random, and good only for measuring shapes and speed."""
    if space.network.library == "tuned":
        network = _tuned_network(space, weights)
    else:
        build = _open_clip_network if space.network.library == "open_clip" else _timm_network
        network = _with_output(build(space, weights), space)
    return network.eval().requires_grad_(False)


def outline_of(space: Space) -> nn.Module:
    """The network's structure alone, which is quick to build and cannot run."""
    with loading_errors(space.name), torch.device("meta"):
        return build_network(space, None)


@contextmanager
def loading_errors(name: str) -> Iterator[None]:
    try:
        yield
    except EmbedstoreError:
        raise
    except (SafetensorError, RuntimeError, ValueError, KeyError, TypeError, AssertionError) as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise InputError(
            f"Cannot load the model {name} ({cause}); check its config and its weights."
        ) from error


def read_tensors(weights: Path, names: list[str], prefix: str = "") -> dict[str, torch.Tensor]:
    with safe_open(weights, "pt") as file:
        tensors = {name: file.get_tensor(prefix + name) for name in names}
    return {
        name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()
    }


def _open_clip_network(space: Space, weights: Path | None) -> nn.Module:
    config = open_clip_config(space)
    vision = config["vision_cfg"] | {"output_tokens": False, "timm_model_pretrained": False}

    def image_tower() -> nn.Module:
        return open_clip.CLIP(config["embed_dim"], vision, NO_TEXT_TOWER, space.network.quick_gelu).visual

    if weights is None:
        return image_tower()
    with torch.device("meta"):  # skips seconds of random initialisation
        tower = image_tower()
    if any(name not in tower.state_dict() for name, _ in tower.named_buffers()):
        tower = image_tower()  # it has buffers that no checkpoint holds
    with safe_open(weights, "pt") as file:
        names = [name.removeprefix("visual.") for name in file.keys() if name.startswith("visual.")]  # noqa: SIM118
    tower.load_state_dict(read_tensors(weights, names, "visual."), assign=True)
    return tower


def _timm_network(space: Space, weights: Path | None) -> nn.Module:
    backbone = space.network
    options: dict[str, Any] = {"act_layer": "quick_gelu"} if backbone.quick_gelu else {}
    if space.folder is not None:
        return timm.create_model(
            f"local-dir:{space.folder}", num_classes=0, pretrained=bool(weights), **options
        )
    record = timm.get_pretrained_cfg(backbone.architecture)
    if record and record.fixed_input_size and tuple(record.input_size[1:]) != backbone.preprocessing.size:
        options["img_size"] = backbone.preprocessing.size  # timm resamples the position embeddings
    return timm_network(backbone.architecture, options, weights)


def _tuned_network(space: Space, weights: Path | None) -> nn.Module:
    model = TunedModel.read(Path(str(space.folder)))
    base = model.base
    network = make_tunable(build_network(base, weights and weights_file(base)), model)
    if weights is not None:
        network.load_state_dict(read_tensors(weights, trained_state(network, model), BODY), strict=False)
    if base.network.is_whole and model.tuning.method != "side":
        return _with_output(network, space)
    if base.network.pooling == PATCHES and space.network.pooling == PATCHES:
        return network
    if space.network.pooling != "default":
        raise InputError(f"{space.folder} was tuned to give one output, and has no other layers or patches.")
    return nn.Sequential(network, MeanPatch()) if base.network.pooling == PATCHES else network


def _with_output(network: nn.Module, space: Space) -> nn.Module:
    layer, pooling = space.network.layer, space.network.pooling
    if pooling == PATCHES:
        return Patches(network)
    return (
        network if pooling == "default" else Layer(network, None if layer == "last" else int(layer), pooling)
    )
