"""A student: any timm network, with a linear or a DeepLabV3 head."""

import difflib
import json
import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from embedstore import InputError, Store
from embedstore.backbones.networks import loading_errors
from embedstore.backbones.patches import feature_map
from embedstore.backbones.tuned.tuners import timm_network
from embedstore.backbones.weights import LocalModel, weights_file
from embedstore.io.files import user_path
from transfer_engine.networks.blueprint import Blueprint, Fit, Task
from transfer_engine.networks.deeplab import DeepLabHead
from transfer_engine.networks.network import Network

SEGMENTATION_STRIDE = 16


class Student(Network):
    blueprint: Blueprint

    def __init__(self, blueprint: Blueprint, weights: Path | None = None) -> None:
        super().__init__(blueprint)
        with loading_errors(f"{blueprint.architecture} at {blueprint.size[1]}x{blueprint.size[0]} pixels"):
            self.body = timm_network(blueprint.architecture, blueprint.options, weights).eval()
            with torch.no_grad():
                self.width = self.embedded(self._blank()).shape[1]
        self.head = nn.Linear(self.width, blueprint.classes)
        if blueprint.task == "segmentation":
            channels, *grid = self.map_shape()
            self.head = DeepLabHead(channels, blueprint.classes, tuple(grid))
        if isinstance(self.head, nn.Linear):  # a random head would first undo what the body knows
            nn.init.zeros_(self.head.weight)
        self.eval()

    def logits(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.head(
            self.feature_map(pixels) if self.blueprint.task == "segmentation" else self.embedded(pixels)
        )

    def embedded(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.body(self._normalised(pixels))

    @property
    def classifier(self) -> nn.Linear:
        return self.head

    def feature_map(self, pixels: torch.Tensor) -> torch.Tensor:
        return feature_map(
            self.body, self.body.forward_features(self._normalised(pixels)), self.blueprint.size
        )

    @torch.no_grad()
    def map_shape(self) -> tuple[int, ...]:
        """(channels, rows, columns). Some networks, and any at too small a size, end in no map."""
        with suppress(InputError, AttributeError):
            if math.prod((shape := self.feature_map(self._blank()).shape[1:])[1:]) > 1:
                return shape
        raise InputError(
            f"{self.blueprint.architecture} gives no map of features; "
            "choose another --student or a larger --image-size."
        )

    def _blank(self) -> torch.Tensor:
        return torch.zeros(1, *self.blueprint.size, 3, dtype=torch.uint8, device=self.scale.device)


@dataclass(frozen=True)
class StartingPoint:
    """An architecture, and perhaps pretrained weights with the `identity` that a space would give them."""

    architecture: str
    options: dict[str, Any] = field(default_factory=dict)
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    weights: Path | None = None
    identity: str | None = None

    @classmethod
    def named(
        cls,
        name: str,
        pretrained: bool,
        store: Store,
        cure: str = "With --no-pretrained the student needs no weights.",
    ) -> Self:
        """`name` is timm's, perhaps with the tag of its weights, or a folder in which timm saved a model."""
        name = name.removeprefix("timm:")
        if timm.is_model(name) and ":" not in name:
            start, model = cls(name.partition(".")[0]), f"timm:{name}"
        elif user_path(name).is_dir():
            start, model = cls._in_folder(user_path(name)), str(user_path(name).absolute())
        else:
            close = difflib.get_close_matches(name, timm.list_models(), 1)
            hint = f"did you mean '{close[0]}'?" if close else "timm.list_models() lists the names."
            raise InputError(f"'{name}' is neither a timm model nor a folder; {hint}")
        if not pretrained:
            return start
        try:
            space = store.spaces_of([model])[0]
            weights, recipe = weights_file(space), space.network.preprocessing
        except InputError as error:
            raise InputError(f"{error} {cure}") from error
        architecture = start.architecture if space.folder else space.network.architecture
        return cls(architecture, start.options, recipe.mean, recipe.std, weights, space.network.weights)

    @classmethod
    def _in_folder(cls, folder: Path) -> Self:
        local = LocalModel.find(folder)
        if local.library != "timm":
            raise InputError(f"{folder} holds no model of timm's, which a student must be.")
        with loading_errors(str(folder)):
            config = json.loads(local.config.read_bytes())
            return cls(config["architecture"], config.get("model_args", {}))

    def sized(self, size: tuple[int, int]) -> Self:
        record = timm.get_pretrained_cfg(self.architecture)
        is_fixed = record is not None and record.fixed_input_size
        return replace(self, options=self.options | {"img_size": list(size)}) if is_fixed else self

    def student(self, task: Task, classes: int, size: tuple[int, int], fit: Fit = "cover") -> Student:
        options = self.sized(size).options
        blueprint = Blueprint(self.architecture, task, classes, size, fit, self.mean, self.std, options)
        if task == "segmentation":
            with suppress(InputError):  # only some networks can trade their last stride for dilation
                return Student(
                    replace(blueprint, options=options | {"output_stride": SEGMENTATION_STRIDE}), self.weights
                )
        return Student(blueprint, self.weights)
