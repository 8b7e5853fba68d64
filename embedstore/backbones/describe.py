"""Working out the space of a model outside the catalogue, from its library's own records."""

import json
import math
from dataclasses import asdict, replace
from typing import Any

import open_clip
import timm
import torch
from open_clip.transform import PreprocessCfg
from timm.layers import to_2tuple

from embedstore.backbones.networks import build_network, loading_errors
from embedstore.backbones.weights import HubFile, LocalModel, current_revision
from embedstore.errors import InputError
from embedstore.spaces import Backbone, Preprocessing, Space

_OPEN_CLIP_FITS: dict[str, Any] = {"shortest": "cover", "squash": "squash", "longest": "inside"}
_TIMM_FITS: dict[str, Any] = {"center": "cover", "squash": "squash", "border": "inside"}


def describe_registered(name: str) -> Space:
    library, _, model = name.partition(":")
    backbone = _open_clip_backbone(model) if library == "open_clip" else _timm_backbone(model)
    return with_shape(Space(name, (), backbone))


def describe_local(local: LocalModel, identity: str) -> Space:
    folder = str(local.config.parent)
    with loading_errors(folder):
        config = json.loads(local.config.read_bytes())
        if local.library == "open_clip":
            model = config["model_cfg"]
            preprocessing = _open_clip_preprocessing(model, config.get("preprocess_cfg", {}))
            backbone = Backbone("open_clip", "local", identity, preprocessing, model.get("quick_gelu", False))
        else:
            # The built model's record has the input size that `model_args` may have changed.
            record: Any = timm.create_model(f"local-dir:{folder}").pretrained_cfg
            backbone = Backbone(
                "timm", "local", identity, _timm_preprocessing(record), _timm_quick_gelu(record)
            )
    return with_shape(Space(folder, (), backbone, folder=folder))


def _open_clip_backbone(model: str) -> Backbone:
    architecture, _, tag = model.rpartition("/")
    record = open_clip.get_pretrained_cfg(architecture, tag)
    if not record or not record.get("hf_hub"):
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(architecture or tag))
        cure = f"its tags are {tags}" if tags else "open_clip.list_pretrained() lists them"
        raise InputError(f"open_clip has no weights '{model}' on the hub; write open_clip:ARCH/TAG ({cure}).")
    config = open_clip.get_model_config(architecture)
    repository, _, file = record["hf_hub"].rpartition("/")
    weights = _hub_file(repository, file or "open_clip_model.safetensors")
    # The activation belongs to the weights. open_clip only warns when the architecture disagrees.
    quick_gelu = record.get("quick_gelu", False)
    preprocessing = _open_clip_preprocessing(config, record)
    return Backbone("open_clip", architecture.removesuffix("-quickgelu"), weights, preprocessing, quick_gelu)


def _timm_backbone(model: str) -> Backbone:
    try:
        record = timm.get_pretrained_cfg(model, allow_unregistered=False)
    except RuntimeError:
        record = None
    if record is None or not record.hf_hub_id:
        raise InputError(
            f"timm has no weights '{model}' on the hub; timm.list_pretrained() lists those it has."
        )
    weights = _hub_file(record.hf_hub_id, record.hf_hub_filename or "model.safetensors")
    architecture = model.partition(".")[0] + (f".{record.tag}" if record.tag else "")
    settings = asdict(record)
    return Backbone("timm", architecture, weights, _timm_preprocessing(settings), _timm_quick_gelu(settings))


def _hub_file(repository: str, file: str) -> str:
    # The registries may name the pickle that the repository keeps beside the same weights in safetensors.
    file = file.replace("pytorch_model.bin", "model.safetensors")
    if not file.endswith(".safetensors"):
        raise InputError(f"{repository} has its weights only as a pickle; convert them into a local folder.")
    return str(HubFile(repository, current_revision(repository, file), file))


def _open_clip_preprocessing(model_config: dict[str, Any], overrides: dict[str, Any]) -> Preprocessing:
    settings = asdict(PreprocessCfg()) | {
        name: value for name, value in overrides.items() if value is not None
    }
    size = to_2tuple(model_config["vision_cfg"].get("image_size", 224))
    return Preprocessing(
        size=size,
        resize=size,
        mean=tuple(settings["mean"]),
        std=tuple(settings["std"]),
        fit=_OPEN_CLIP_FITS[settings["resize_mode"]],
        interpolation=settings["interpolation"],
        fill=(settings["fill_color"],) * 3,
    )


def _timm_preprocessing(record: dict[str, Any]) -> Preprocessing:
    settings = timm.data.resolve_data_config(pretrained_cfg=record)
    channels, height, width = settings["input_size"]
    if channels != 3:
        raise InputError(f"The model takes {channels} channels; choose one that takes RGB images.")
    fit, share = _TIMM_FITS[settings["crop_mode"]], settings["crop_pct"]
    return Preprocessing(
        size=(height, width),
        resize=(math.floor(height / share), math.floor(width / share)),
        mean=tuple(settings["mean"]),
        std=tuple(settings["std"]),
        fit=fit,
        interpolation=settings["interpolation"],
        fill=tuple(round(255 * value) if fit == "inside" else 0 for value in settings["mean"]),
    )


def _timm_quick_gelu(record: dict[str, Any]) -> bool:
    """timm lists OpenAI's weights under plain GELU architectures too, and says so only in a note."""
    return any("natively QuickGELU" in note for note in record.get("notes") or ())


def with_shape(space: Space) -> Space:
    with loading_errors(space.name), torch.inference_mode():
        output = build_network(space, None)(torch.zeros(1, 3, *space.network.preprocessing.size))
    return replace(space, shape=tuple(output.shape[1:]))
