"""Cached views against a live teacher, which embeds a fresh random crop of every image in every epoch.

--data holds labelled/, pool/ and test/. Students are scored before their last stage, on the labels.
"""

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torchvision.transforms import RandomResizedCrop

from embedstore import Store, View
from embedstore.backbones.encoder import TunedEncoder
from embedstore.backbones.networks import load_network
from embedstore.devices import fastest_dtype, resolve_device
from embedstore.views import CROP_ASPECTS
from harness import image_files, timed
from transfer_engine import Recipe
from transfer_engine.distillation.distill import prepare
from transfer_engine.distillation.sources import Sources
from transfer_engine.examples.feeds import VIEW_AREAS
from transfer_engine.examples.reading import read_views
from transfer_engine.training.checkpoints import Checkpoints
from transfer_engine.training.loop import Trainer
from transfer_engine.training.team import Team

GRID = 1000


def random_view():
    top, left, height, width = RandomResizedCrop.get_params(torch.empty(GRID, GRID), VIEW_AREAS, CROP_ASPECTS)
    return View(
        tuple(edge / GRID for edge in (left, top, left + width, top + height)), bool(torch.rand(()) < 0.5)
    )


class LiveTeacher:
    """It runs the models as the extractor does. It remembers its answers, so further seeds cost no more."""

    def __init__(self, job):
        device, self._job, self._seen = job.team.device, job, {}
        self._recipes = [
            job.student.blueprint.preprocessing,
            *(s.network.preprocessing for s in job.head_spaces),
        ]
        self._encoders = [
            TunedEncoder(partial(load_network, s), s.network.preprocessing, device, fastest_dtype(device), 64)
            for s in job.head_spaces
        ]
        self(np.arange(4), np.full(4, -1))  # loads the models

    def __call__(self, examples, epochs):
        transfer, wanted = (
            self._job.inputs.transfer,
            list(zip(examples.tolist(), epochs.tolist(), strict=True)),
        )
        if fresh := [(pair, random_view()) for pair in wanted if pair not in self._seen]:
            ours, *theirs = (
                [
                    read_views(transfer.dataset, int(transfer.rows[example]), [view], recipe)[0]
                    for (example, _), view in fresh
                ]
                for recipe in self._recipes
            )
            features = [encode(pixels) for encode, pixels in zip(self._encoders, theirs, strict=True)]
            self._seen |= zip((pair for pair, _ in fresh), zip(ours, *features, strict=True), strict=True)
        return [np.stack(column) for column in zip(*(self._seen[pair] for pair in wanted), strict=True)]


def distil(job, batch=None):
    """Accuracy, and seconds an epoch."""
    job.embed()
    stage = job.transfer_stage(job.plan.transfer)
    stage = replace(stage, batch=batch or stage.batch, validate=dict)
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(job.team, Checkpoints(Path(folder), {}), job.recipe.seed, job.store.on_progress)
        seconds = timed(lambda: trainer.train(stage))[1]
    return 100 * job.exam(job.inputs.scored).mark().student.accuracy(), seconds / stage.schedule.epochs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--store", required=True, help="keeps the vectors between runs")
    parser.add_argument("--model", action="append", help="the teacher's; by default, both default ones")
    parser.add_argument("--images", type=int, default=1000, help="how many of the pool to use")
    parser.add_argument("--views", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--epochs", type=int, default=22)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    data, store, team = options.data.absolute(), Store(options.store), Team(resolve_device())
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        pool = np.random.default_rng(0).permutation(image_files(data / "pool"))[: options.images]
        (listed := Path(folder, "pool.txt")).write_text("\n".join(map(str, pool)))
        sources = Sources(
            labelled=data / "labelled", transfer=listed, test=data / "test", models=options.model
        )
        first = prepare(sources, Recipe(epochs=options.epochs), Path(folder), store, team)

    def job(views, seed):
        return replace(first, recipe=replace(first.recipe, seed=seed), plan=replace(first.plan, views=views))

    for views in [*options.views, None]:
        live = LiveTeacher(first) if views is None else None
        accuracies, seconds = zip(
            *(distil(job(views or 1, seed), live) for seed in range(options.seeds)), strict=True
        )
        print(
            f"{f'{views} views' if views else 'live'}: {np.mean(accuracies):.1f} {np.round(accuracies, 1)}, "
            f"{seconds[0]:.2f} s an epoch",
            flush=True,
        )


if __name__ == "__main__":
    main()
