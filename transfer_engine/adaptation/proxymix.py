"""ProxyMix (Ding et al., arXiv 2205.14566): adaptation with neither the source images nor any label."""

import numpy as np
import torch
import torch.nn.functional as F

from embedstore import InputError
from transfer_engine.examples.augmentations import cropped
from transfer_engine.networks.heads import PooledHead
from transfer_engine.networks.network import Network
from transfer_engine.training.objectives import Objective, label_loss
from transfer_engine.training.team import Team

NEIGHBOURS = 5
SMOOTHING = 0.1
MIXING = 0.75  # both parameters of the Beta distribution
INTRA_WEIGHT = 100
# That loss is a mean over classes. With fewer than any published task has, it would swamp the others.
FEWEST_PUBLISHED_CLASSES = 12


def proxy_set(features: torch.Tensor, prototypes: torch.Tensor, each: int) -> np.ndarray:
    """(classes, each): in turn, each class takes the remaining images that are nearest its prototype."""
    if len(features) < each * len(prototypes):
        raise InputError(
            f"ProxyMix takes {each:,} images for each of {len(prototypes):,} classes, "
            f"and there are only {len(features):,}; give more, or fewer --proxies."
        )
    features, chosen = F.normalize(features), []
    taken = torch.zeros(len(features), dtype=torch.bool, device=features.device)
    for prototype in prototypes:
        chosen.append(rows := (features @ prototype).masked_fill(taken, -torch.inf).topk(each).indices)
        taken[rows] = True
    return torch.stack(chosen).cpu().numpy()


def frequency_weighted(probabilities: torch.Tensor) -> torch.Tensor:
    """Sharper, and in favour of the classes that are rare among these rows."""
    return F.normalize(probabilities**2 / probabilities.sum(0).clamp(min=1e-12), p=1)


class ProxyMix(Objective):
    """`features` are the source model's, of every image. They fill the bank, so that a short run can use it.

    The model's classifier is frozen. Pixels must be larger than the model takes, and are cropped here.
    """

    bank: torch.Tensor
    guesses: torch.Tensor

    def __init__(
        self, model: Network | PooledHead, features: torch.Tensor, team: Team, mirror: bool = True
    ) -> None:
        super().__init__()
        self.model, self._team, self._mirror = model, team, mirror
        self._intra_weight = INTRA_WEIGHT * min(1, model.classifier.out_features / FEWEST_PUBLISHED_CLASSES)
        model.classifier.requires_grad_(False)
        self.register_buffer("bank", F.normalize(features))
        self.register_buffer("guesses", frequency_weighted(model.classifier(features).softmax(1)))

    def forward(self, rows: torch.Tensor, labels: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        """`inputs` are the proxies, which have the `labels`, and two views of the images `rows`."""
        proxies, first, second = map(self._view, inputs)
        self._shown, views = (rows, first), torch.cat([first, second])
        with torch.no_grad():
            guesses, other_guesses = self.aggregate(self.model.embedded(views), rows.repeat(2)).chunk(2)
        inter, intra = torch.distributions.Beta(MIXING, MIXING).sample((2,)).tolist()
        inter_targets = F.one_hot(labels.long(), guesses.shape[1]).float().lerp(guesses, inter)
        targets, partners = ((guesses + other_guesses) / 2).repeat(2, 1), torch.randperm(len(views))

        mixed = [proxies, proxies.lerp(first, inter), views[partners].lerp(views, intra)]
        of_proxies, of_inter, of_intra = (
            self.model.logits(torch.cat(mixed)).float().split(list(map(len, mixed)))
        )
        inter_loss = F.cross_entropy(of_inter, inter_targets)
        intra_loss = F.mse_loss(of_intra.softmax(1), targets[partners].lerp(targets, intra))
        return label_loss(of_proxies, labels, SMOOTHING) + self.progress * (
            inter_loss + self._intra_weight * intra_loss
        )

    def aggregate(self, features: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """The mean guess for each image's nearest others."""
        with torch.autocast(features.device.type, enabled=False):
            nearness = (features.float() @ self.bank.T).scatter_(1, rows[:, None], -torch.inf)
        return self.guesses[nearness.topk(min(NEIGHBOURS, len(self.bank) - 1)).indices].mean(1)

    def after_step(self) -> None:
        rows, first = self._shown
        features = self.model.eval().embedded(first)
        self.model.train()
        rows, features, logits = map(
            self._team.gathered, (rows, features.float(), self.model.classifier(features).float())
        )
        self.bank[rows], self.guesses[rows] = F.normalize(features), frequency_weighted(logits.softmax(1))

    def _view(self, inputs: torch.Tensor) -> torch.Tensor:
        if isinstance(self.model, Network):
            return cropped(inputs, self.model.blueprint.size, self._mirror)
        return inputs.float()
