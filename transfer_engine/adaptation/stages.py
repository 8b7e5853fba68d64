"""The batches of each method of adaptation."""

from dataclasses import replace
from typing import cast

import numpy as np
import torch

from embedstore import Progress
from embedstore.progress import OnProgress
from embedstore.spaces import Preprocessing
from transfer_engine.adaptation.proxymix import ProxyMix, proxy_set
from transfer_engine.adaptation.recipe import UNLABELLED_PER_LABELLED, AdaptRecipe
from transfer_engine.adaptation.ssfa import THRESHOLD, FixMatch, Ssfa
from transfer_engine.examples.classes import class_numbers
from transfer_engine.examples.examples import Examples
from transfer_engine.examples.feeds import feature_feeds, whole_images
from transfer_engine.examples.marking import Answer, answering, images_at_once
from transfer_engine.networks.heads import PooledHead
from transfer_engine.networks.network import Network
from transfer_engine.training.frozen import Need
from transfer_engine.training.loop import Trainer, seeded
from transfer_engine.training.precision import training_dtype
from transfer_engine.training.stages import Schedule, Stage

CROPPED_FROM = 256 / 224
BLOCK_ROWS = 8192


def proxymix_stage(
    model: Network | PooledHead, need: Need, proxies: int, mirror: bool, schedule: Schedule, trainer: Trainer
) -> Stage:
    """A head reads the views of `need`. A network reads the pixels of its examples."""
    examples, views, device = need.examples, len(need.views), trainer.team.device
    if isinstance(model, Network):
        recipe = model.blueprint.preprocessing
        plain, block = whole_images(examples, recipe), images_at_once(recipe.size)
    else:
        plain, block = feature_feeds(examples, need.spaces, need.views)[0], BLOCK_ROWS
    embed = answering(model.embedded, [plain], device, training_dtype(model, device))
    features = _in_blocks(embed, len(examples), block, trainer.on_progress)
    chosen = trainer.team.from_leader(lambda: proxy_set(features, model.classifier.weight.detach(), proxies))
    feed = (
        whole_images(examples, _enlarged(recipe), trainer.on_progress)
        if isinstance(model, Network)
        else plain
    )

    def batch(rows: np.ndarray, epochs: np.ndarray) -> list[np.ndarray]:
        drawn = _drawn(len(rows), chosen.size, rows, epochs)
        first, turn = feed(rows, (rows + epochs) % views), rows + epochs + 1
        second = first if views == 1 else feed(rows, turn % views)
        return [rows, drawn // proxies, feed(chosen.flat[drawn], turn % views), first, second]

    return Stage("Adapting", ProxyMix(model, features, trainer.team, mirror), len(examples), batch, schedule)


def semi_supervised_stage(
    network: Network,
    labelled: Examples,
    unlabelled: Examples,
    recipe: AdaptRecipe,
    mirror: bool,
    schedule: Schedule,
    trainer: Trainer,
) -> tuple[Stage, Network]:
    """With the moving average of the network, which is the one to keep."""
    labels, steps = class_numbers(labelled), schedule.steps(len(unlabelled))
    known, unknown = (
        whole_images(e, network.blueprint.preprocessing, trainer.on_progress) for e in (labelled, unlabelled)
    )

    def batch(rows: np.ndarray, epochs: np.ndarray) -> list[np.ndarray]:
        drawn = _drawn(max(1, len(rows) // UNLABELLED_PER_LABELLED), len(labels), rows, epochs)
        return [unknown(rows, np.zeros_like(rows)), known(drawn, np.zeros_like(drawn)), labels[drawn]]

    threshold = THRESHOLD if recipe.threshold is None else recipe.threshold
    with seeded(trainer.team.device, recipe.seed):
        if recipe.method == "ssfa":
            objective: FixMatch = Ssfa(network, steps, recipe.task or "rotation", threshold, mirror=mirror)
        else:
            objective = FixMatch(network, steps, threshold, mirror)
    return Stage("Adapting", objective, len(unlabelled), batch, schedule), cast(
        Network, objective.average.module
    )


@torch.no_grad()
def _in_blocks(embed: Answer, count: int, block: int, on_progress: OnProgress) -> torch.Tensor:
    blocks = []
    for start in range(0, count, block):
        blocks.append(embed(np.arange(start, end := min(start + block, count))))
        on_progress(Progress("Finding proxies", end, count))
    return torch.cat(blocks)


def _enlarged(recipe: Preprocessing) -> Preprocessing:
    """Room for a random crop. A model that trims the edges of an image has some already."""
    size = round(recipe.size[0] * CROPPED_FROM), round(recipe.size[1] * CROPPED_FROM)
    return replace(recipe, size=size, resize=max(size, recipe.resize))


def _drawn(count: int, among: int, rows: np.ndarray, epochs: np.ndarray) -> np.ndarray:
    """The other half of a batch. It follows from the first, as exact resumption needs."""
    return np.random.default_rng([*rows.tolist(), *epochs.tolist()]).choice(
        among, count, replace=count > among
    )
