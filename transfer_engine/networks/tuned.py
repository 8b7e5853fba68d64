"""A pretrained backbone with a head, of which only some parameters are trained, and only those are saved."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from embedstore.backbones.networks import load_network, loading_errors
from embedstore.backbones.tuned.record import BODY
from embedstore.backbones.tuned.tuners import SideTuned, make_tunable, trained_state
from transfer_engine.networks.blueprint import TunedBlueprint
from transfer_engine.networks.heads import DenseHead, Head, PooledHead
from transfer_engine.networks.network import Network


def new_head(blueprint: TunedBlueprint) -> Head:
    spaces = [blueprint.model.base]
    if blueprint.task == "segmentation":
        return DenseHead(spaces, blueprint.classes)
    head = PooledHead(spaces, blueprint.classes, blueprint.hidden_layers)
    if blueprint.bottleneck:
        head.add_bottleneck()
    return head


class TunedNetwork(Network):
    """Its `state_dict` leaves out whatever is frozen."""

    blueprint: TunedBlueprint

    def __init__(self, blueprint: TunedBlueprint, head: Head, side_weights: Path | None = None) -> None:
        super().__init__(blueprint)
        model = blueprint.model
        with loading_errors(model.tuning.side or model.base.name):
            self.body, self.head = make_tunable(load_network(model.base), model, side_weights), head
        self._frozen = self.body.state_dict().keys() - trained_state(self.body, model)
        self.eval()

    def logits(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.head.logits(self.body(self._normalised(pixels)))

    def embedded(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.head.embedded(self.body(self._normalised(pixels)))

    @property
    def classifier(self) -> nn.Linear:
        return self.head.classifier

    def train(self, mode: bool = True) -> Self:
        """A backbone that is not trained whole keeps its batch statistics."""
        super().train(mode)
        frozen = self.body.frozen if isinstance(self.body, SideTuned) else self.body
        for part in frozen.modules() if self.blueprint.model.tuning.method != "full" else ():
            if getattr(part, "track_running_stats", False):
                part.eval()
        return self

    def state_dict(self, *args: Any, prefix: str = "", **options: Any) -> Any:
        state = super().state_dict(*args, prefix=prefix, **options)
        for name in self._frozen:
            del state[prefix + BODY + name]
        return state

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *args: Any) -> None:
        assert isinstance(state, dict)
        own = self.body.state_dict()
        state.update({prefix + BODY + name: own[name] for name in self._frozen})
        super()._load_from_state_dict(state, prefix, *args)
