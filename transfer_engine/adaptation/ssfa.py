"""FixMatch (Sohn et al., arXiv 2001.07685), and SSFA (Liang et al., arXiv 2405.20596) on top of it."""

import copy
import math

import torch
import torch.nn.functional as F
from timm.utils import ModelEmaV3
from torch import nn
from torch.func import functional_call

from embedstore import InputError
from embedstore.backbones.tuned.tuners import SideTuned, blocks_of, last_blocks
from transfer_engine.examples.augmentations import strong, turned, weak
from transfer_engine.networks.network import Network
from transfer_engine.training.objectives import Objective, label_loss
from transfer_engine.training.stages import MOMENTUM

THRESHOLD = 0.95
DECAY, AVERAGED_SHARE = 0.999, 0.05  # in a short run, the average remembers this share of the steps
CONTRASTIVE_WIDTH, CONTRASTIVE_TEMPERATURE = 128, 0.5
NORMS = nn.BatchNorm2d, nn.LayerNorm, nn.GroupNorm

Tensors = dict[str, torch.Tensor]


def pseudo_label_loss(guesses: torch.Tensor, logits: torch.Tensor, threshold: float) -> torch.Tensor:
    """Images whose guess is unsure count as zero."""
    confidence, labels = guesses.detach().float().softmax(1).max(1)
    return (F.cross_entropy(logits.float(), labels, reduction="none") * (confidence >= threshold)).mean()


def partner_loss(vectors: torch.Tensor) -> torch.Tensor:
    """Each row of either half must pick the same row of the other half, among all the rest."""
    with torch.autocast(vectors.device.type, enabled=False):
        vectors = F.normalize(vectors.float())
        scores = vectors @ vectors.T / CONTRASTIVE_TEMPERATURE
    rows = torch.arange(len(scores), device=scores.device)
    return F.cross_entropy(scores.masked_fill(rows == rows[:, None], -torch.inf), rows.roll(len(rows) // 2))


def entropy(logits: torch.Tensor) -> torch.Tensor:
    logs = logits.float().log_softmax(1)
    return -(logs.exp() * logs).sum(1).mean()


class FixMatch(Objective):
    """`average.module` is the network to predict with."""

    def __init__(
        self, network: Network, steps: int, threshold: float = THRESHOLD, mirror: bool = True
    ) -> None:
        super().__init__()
        self.network, self._threshold, self._mirror = network, threshold, mirror
        self.average = ModelEmaV3(
            network, min(DECAY, max(0, 1 - 1 / (AVERAGED_SHARE * steps)))
        ).requires_grad_(False)

    def forward(self, unlabelled: torch.Tensor, labelled: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        views = weak(labelled, self._mirror), weak(unlabelled, self._mirror), strong(unlabelled, self._mirror)
        of_labelled, of_weak, of_strong = self.network.logits(torch.cat(views)).split(list(map(len, views)))
        unlabelled_loss = pseudo_label_loss(
            self.guesses(views[1], views[2], of_weak), of_strong, self._threshold
        )
        return label_loss(of_labelled, labels) + unlabelled_loss + self.auxiliary_loss(*views)

    def guesses(
        self, weak_views: torch.Tensor, strong_views: torch.Tensor, logits: torch.Tensor
    ) -> torch.Tensor:
        return logits

    def auxiliary_loss(self, *views: torch.Tensor) -> torch.Tensor | float:
        return 0.0

    def after_step(self) -> None:
        self.average.update(self.network)


class Ssfa(FixMatch):
    """Pseudo-labels come from a copy whose encoder has taken one step on the auxiliary `task`.

    The encoder is all but the last quarter of the blocks. That step is `inner_step` times the current rate:
    the first of an optimiser with Nesterov momentum.
    """

    def __init__(
        self,
        network: Network,
        steps: int,
        task: str,
        threshold: float = THRESHOLD,
        inner_step: float = 1 + MOMENTUM,
        auxiliary_weight: float = 1.0,
        mirror: bool = True,
    ) -> None:
        super().__init__(network, steps, threshold, mirror)
        self._task, self._inner_step, self._auxiliary_weight = task, inner_step, auxiliary_weight
        encoder = _encoder(network)
        self.auxiliary = None if task == "entropy" else _Auxiliary(network, encoder, task)
        if task == "entropy":
            in_norms = {p for part in network.modules() if isinstance(part, NORMS) for p in part.parameters()}
            self._adapted = [name for name, parameter in encoder.items() if parameter in in_norms]
        else:
            self._adapted = [name for name, parameter in encoder.items() if parameter.requires_grad]
        if not self._adapted:
            raise InputError(
                f"The early blocks of this model have nothing for --task {task} to adapt; "
                "choose another task, or --method fixmatch."
            )
        if task == "rotation" and len(set(network.blueprint.size)) > 1:
            raise InputError("--task rotation needs a model of square images; choose another task.")

    def guesses(
        self, weak_views: torch.Tensor, strong_views: torch.Tensor, logits: torch.Tensor
    ) -> torch.Tensor:
        encoder = self.adapted_encoder(weak_views, strong_views)
        with torch.no_grad():
            return _run_copy(self.network, encoder, weak_views)

    def adapted_encoder(self, weak_views: torch.Tensor, strong_views: torch.Tensor) -> Tensors:
        """The real model is left just as it was."""
        encoder = {name: self.network.get_parameter(name).detach().requires_grad_() for name in self._adapted}
        loss = self.adaptation_loss(encoder, weak_views, strong_views)
        gradients = torch.autograd.grad(loss, list(encoder.values()), materialize_grads=True)
        step = self._inner_step * self.rate
        return {name: (encoder[name] - step * g).detach() for name, g in zip(encoder, gradients, strict=True)}

    def adaptation_loss(
        self, encoder: Tensors, weak_views: torch.Tensor, strong_views: torch.Tensor
    ) -> torch.Tensor:
        if self.auxiliary is None:
            return entropy(_run_copy(self.network, encoder, weak_views))
        images = weak_views if self._task == "rotation" else torch.cat([weak_views, strong_views])
        return _run_copy(self.auxiliary, {f"twin.{name}": tensor for name, tensor in encoder.items()}, images)

    def auxiliary_loss(self, *views: torch.Tensor) -> torch.Tensor | float:
        if self.auxiliary is None:
            return 0.0
        return self._auxiliary_weight * self.auxiliary(
            torch.cat(views if self._task == "rotation" else views[1:])
        )


class _Auxiliary(nn.Module):
    """The task's loss, through a twin of the network that shares the parameters of its encoder."""

    def __init__(self, network: Network, encoder: dict[str, nn.Parameter], task: str) -> None:
        super().__init__()
        shared = [*encoder.values(), *(p for p in network.parameters() if not p.requires_grad)]
        self.twin, self._is_rotation = copy.deepcopy(network, {id(p): p for p in shared}), task == "rotation"
        self.output = nn.Linear(network.classifier.in_features, 4 if self._is_rotation else CONTRASTIVE_WIDTH)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if not self._is_rotation:
            return partner_loss(self.output(self.twin.embedded(images)))
        quarters = torch.randint(4, (len(images),), device=images.device)
        return label_loss(self.output(self.twin.embedded(turned(images, quarters))), quarters)


def _encoder(network: Network) -> dict[str, nn.Parameter]:
    """If none of the early blocks is trained, it is the whole body."""
    body = dict(network.body.named_parameters("body"))
    trunk = network.body.side if isinstance(network.body, SideTuned) else network.body
    count = math.ceil(len(blocks_of(trunk)) / 4)
    first = set(trunk.parameters()) - set(last_blocks(trunk, count) if count else ())
    early = {name: parameter for name, parameter in body.items() if parameter in first}
    return early if any(parameter.requires_grad for parameter in early.values()) else body


def _run_copy(module: nn.Module, parameters: Tensors, images: torch.Tensor) -> torch.Tensor:
    """With these parameters in the place of its own, and with running statistics that are thrown away."""
    statistics = {name: buffer.clone() for name, buffer in module.named_buffers()}
    return functional_call(module, parameters | statistics, (images,))
