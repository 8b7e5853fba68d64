"""The examples of a distillation: beside the labelled ones, a run and a transfer set."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from embedstore import Dataset, InputError, Store
from embedstore.backbones.catalogue import preset_models
from embedstore.store.datasets import as_name
from embedstore.store.keys import ItemSet
from embedstore.store.selections import publish_selection
from embedstore.store.store import Data
from retrieval import transfer_set
from transfer_engine.distillation.recipe import Recipe
from transfer_engine.distillation.sources import Sources
from transfer_engine.examples.examples import Examples
from transfer_engine.examples.gathering import MOST_HELD_OUT, NO_ACCURACY, Gathering, check_pixels
from transfer_engine.examples.masks import split_folders
from transfer_engine.examples.reading import unreadable
from transfer_engine.examples.splits import held_out
from transfer_engine.networks.blueprint import Task
from turtle_engine import Run

RETRIEVED_PER_QUERY = 50
TRANSFER_HELD_OUT = 0.05


@dataclass
class Inputs(Gathering):
    """`spaces` are the teacher's pooled ones."""

    task: Task = "classification"
    run: Run | None = None
    transfer: Examples | None = None

    @classmethod
    def gather(cls, sources: Sources, recipe: Recipe, most_retrieved: int, store: Store) -> Self:
        run = None if sources.from_run is None else Run.open(sources.from_run)
        models = sources.models or (preset_models()[-1:] if sources.task == "segmentation" else None)
        inputs = cls(
            store, models, spaces=store.spaces_of(run.spaces) if run else [], task=sources.task, run=run
        )
        inputs.split(sources)
        if run is not None and inputs.scored is not None:
            inputs._check_run(run, inputs.scored)
        if recipe.target is not None:
            inputs.transfer = inputs._transfer(sources, most_retrieved)
        elif sources.transfer is not None or sources.gallery is not None:
            inputs.notes.append(f"The method '{recipe.method}' uses no transfer set.")
        if inputs.scored is None or inputs.scored.truth is None:
            inputs.notes.append(NO_ACCURACY)
        return inputs

    @property
    def names(self) -> list[str]:
        if self.run is not None:
            return self.run.names
        assert self.labelled is not None and self.labelled.truth is not None
        return self.labelled.truth.names

    def _check_run(self, run: Run, test: Examples) -> None:
        known = run.known_labels()
        try:
            dataset = run.open_dataset(self.store)
        except InputError:
            if known:
                raise InputError(
                    "The run was told some labels, and its dataset is not in this store, so test images "
                    "among them cannot be found; give the run's --store, or leave out --test."
                ) from None
            self.notes.append(
                "The run's dataset is not in this store, so it was not checked for test images."
            )
            return
        seen = ItemSet(test.items()).contains(dataset.vector_keys().items)
        told = np.flatnonzero([key in known for key in dataset.keys])
        readable = told[~np.isin(told, list(unreadable(dataset, told.tolist())))]
        copies = readable[self.copies(Examples(dataset, readable), test)]
        if len(leaks := np.union1d(told[seen[told]], copies)):
            raise InputError(
                f"The run was told the label of the test image {dataset.keys[leaks[0]]}; "
                "give --test other images."
            )
        if seen.any():
            self.notes.append(
                f"The run was fitted on {seen.sum():,} of the test images, without their labels."
            )

    def _queries(self) -> Dataset:
        """The labelled images that are trained on, or the run's."""
        labelled, run = self.labelled, self.run
        if labelled is None:
            assert run is not None
            return run.open_dataset(self.store)
        dataset = labelled.dataset
        if len(labelled) == len(dataset):
            return dataset
        name = as_name(f"{dataset.name[:50]}-queries")
        return publish_selection(dataset, name, dataset.table.take(labelled.rows), dataset.spaces)

    def _transfer(self, sources: Sources, most_retrieved: int) -> Examples:
        if sources.transfer is not None:
            transfer = self.still_there(self.load(sources.transfer))
        elif sources.gallery is not None:
            transfer = self.still_there(self._retrieve(sources, sources.gallery, most_retrieved))
        else:
            transfer = self.still_there(self._queries())
        if self.scored is not None:
            return self.without_leaks(transfer, "transfer set")
        chosen = held_out(transfer, min(TRANSFER_HELD_OUT, MOST_HELD_OUT / len(transfer)))
        if self.labelled is not None:  # the last stage trains on those
            chosen &= ~ItemSet(self.labelled.items()).contains(transfer.items())
        if not chosen.any() or chosen.all():
            return transfer
        self.scored, self.scored_on = transfer[chosen], "held-out transfer images"
        return transfer[~chosen]

    def _retrieve(self, sources: Sources, gallery: Data, most: int) -> Dataset:
        """Only the space that ranks the gallery is computed for all of it."""
        queries, folders = self._queries(), split_folders(gallery)
        whole = self.store.load(folders[0] if folders else gallery, self.spaces[-1])
        check_pixels(whole)
        size = min(RETRIEVED_PER_QUERY * len(queries), most, len(whole))
        retrieved = transfer_set(
            queries,
            whole,
            size if sources.transfer_size is None else sources.transfer_size,
            as_name(f"{whole.name[:25]}-for-{queries.name[:25]}"),
            exclude=self.scored.dataset if self.scored is not None and sources.test is not None else (),
            store=self.store,
        )
        self.skipped += whole.failures
        self.notes += [
            f"Retrieved {retrieved.retrieved:,} of the gallery's {len(whole):,} images as "
            f"'{retrieved.dataset.name}'"
            + (
                f", passing over {retrieved.excluded:,} that are like test images."
                if retrieved.excluded
                else "."
            ),
            *retrieved.notes,
        ]
        return retrieved.dataset
