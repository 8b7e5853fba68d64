"""From what the user names to the examples that are trained on, and those that are scored."""

from dataclasses import dataclass, field

import numpy as np

from embedstore import Dataset, InputError, Space, Store
from embedstore.backbones.catalogue import preset_models
from embedstore.io.files import content_id, user_path
from embedstore.sources.rows import Failure
from embedstore.store.datasets import as_name
from embedstore.store.keys import ItemSet
from embedstore.store.selections import publish_selection
from embedstore.store.store import Data
from retrieval import transfer_set
from transfer_engine.distillation.recipe import Recipe
from transfer_engine.distillation.sources import Sources
from transfer_engine.examples.classes import check_classes, class_numbers, classified
from transfer_engine.examples.examples import Examples
from transfer_engine.examples.masks import Masks, read_class_names, segmented, split_folders
from transfer_engine.examples.reading import unreadable
from transfer_engine.examples.splits import held_out, leaked
from transfer_engine.networks.blueprint import Task
from turtle_engine import Run

RETRIEVED_PER_QUERY = 50
# Without test images, a fifth of the labels is scored instead, if that is enough to mean something.
LABELS_HELD_OUT, LEAST_LABELS_HELD_OUT = 0.2, {"classification": 50, "segmentation": 10}
TRANSFER_HELD_OUT, MOST_HELD_OUT = 0.05, 2000


@dataclass
class Inputs:
    """`scored` are never trained on, and are called `scored_on`. `spaces` are the teacher's pooled ones."""

    task: Task
    spaces: list[Space]
    run: Run | None = None
    labelled: Examples | None = None
    transfer: Examples | None = None
    scored: Examples | None = None
    scored_on: str | None = None
    notes: list[str] = field(default_factory=list)
    skipped: list[Failure] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        if self.run is not None:
            return self.run.names
        assert self.labelled is not None and self.labelled.truth is not None
        return self.labelled.truth.names

    def describe(self) -> dict[str, dict[str, object]]:
        """Each part's dataset, and a `content` that changes whenever its images or their labels do."""
        parts = {"labelled": self.labelled, "transfer": self.transfer, "scored": self.scored}
        return {
            role: {
                "name": part.dataset.name,
                "version": part.dataset.version,
                "images": len(part),
                "content": content_id(
                    [part.dataset.fingerprint, part.rows.tolist(), part.truth and part.truth.identity]
                ),
            }
            for role, part in parts.items()
            if part is not None
        }


def gather(sources: Sources, recipe: Recipe, most_retrieved: int, store: Store) -> Inputs:
    """Embeds the whole images that the store lacks."""
    return _Gathering(sources, store).inputs(recipe, most_retrieved)


class _Gathering:
    def __init__(self, sources: Sources, store: Store) -> None:
        self._sources, self._store = sources, store
        self._mask_names = None if sources.classes is None else read_class_names(user_path(sources.classes))
        run = None if sources.from_run is None else Run.open(sources.from_run)
        self._inputs = Inputs(sources.task, store.spaces_of(run.spaces) if run else [], run)

    def inputs(self, recipe: Recipe, most_retrieved: int) -> Inputs:
        sources, inputs = self._sources, self._inputs
        if sources.labelled is not None:
            inputs.labelled = self._labelled(sources.labelled)
        if sources.test is not None:
            inputs.scored, inputs.scored_on = self._test(sources.test), "test images"
        elif inputs.labelled is not None:
            self._hold_out_labels(inputs.labelled)
        if inputs.labelled is not None and inputs.scored is not None:
            inputs.labelled = self._without_leaks(inputs.labelled, "labelled set")
        if inputs.run is not None and inputs.scored is not None:
            self._check_run(inputs.run, inputs.scored)
        if inputs.labelled is not None and inputs.task == "classification":
            inputs.notes += check_classes(inputs.labelled)
        if recipe.target is not None:
            inputs.transfer = self._transfer(most_retrieved)
        elif sources.transfer is not None or sources.gallery is not None:
            inputs.notes.append(f"The method '{recipe.method}' uses no transfer set.")
        if inputs.scored is None or inputs.scored.truth is None:
            inputs.notes.append("No labels could be spared to measure accuracy; give --test for that.")
        return inputs

    def _load(self, data: Data) -> Dataset:
        """The first data fixes the spaces, unless the user or a run did."""
        inputs, folders = self._inputs, split_folders(data)
        dense_default = preset_models()[-1:] if inputs.task == "segmentation" else None
        dataset = self._store.load(
            folders[0] if folders else data, inputs.spaces or self._sources.models or dense_default
        )
        self._check_pixels(dataset)
        inputs.spaces = list(dataset.spaces)
        inputs.skipped = list(dict.fromkeys([*inputs.skipped, *dataset.failures]))
        return dataset

    def _check_pixels(self, dataset: Dataset) -> None:
        if dataset.root is None or dataset.is_imported:
            raise InputError(
                f"'{dataset.name}' was imported as vectors; a student learns from images, "
                "so give their source."
            )

    def _labelled(self, data: Data) -> Examples:
        sources, folders = self._sources, split_folders(data)
        dataset = self._load(data)
        if folders:
            examples = segmented(dataset, folders[1], sources.void, self._mask_names)
        else:
            examples = classified(dataset, None if sources.labels is None else user_path(sources.labels))
        if sources.labels is None and (unlabelled := len(dataset) - len(examples)):
            self._inputs.notes.append(
                f"{unlabelled:,} images of '{dataset.name}' have no label, and are not used as labelled ones."
            )
        return examples

    def _test(self, data: Data) -> Examples:
        dataset, labelled = self._load(data), self._inputs.labelled
        if folders := split_folders(data):
            assert labelled is not None and isinstance(labelled.truth, Masks)
            test = segmented(dataset, folders[1], self._sources.void, self._mask_names, like=labelled.truth)
            assert test.truth is not None
            for name in test.truth.names[len(labelled.truth.names) :][:3]:
                self._inputs.notes.append(
                    f"No labelled mask has the test masks' class '{name}', so it scores 0."
                )
            return test
        return classified(dataset, names=self._inputs.names if labelled else None)

    def _hold_out_labels(self, labelled: Examples) -> None:
        inputs = self._inputs
        groups = class_numbers(labelled) if inputs.task == "classification" else None
        chosen = held_out(labelled, min(LABELS_HELD_OUT, MOST_HELD_OUT / len(labelled)), groups)
        if chosen.sum() >= LEAST_LABELS_HELD_OUT[inputs.task]:
            inputs.labelled, inputs.scored, inputs.scored_on = (
                labelled[~chosen],
                labelled[chosen],
                "held-out labels",
            )

    def _check_run(self, run: Run, test: Examples) -> None:
        try:
            dataset = run.open_dataset(self._store)
        except InputError:
            self._inputs.notes.append(
                "The run's dataset is not in this store, so it was not checked for test images."
            )
            return
        seen = np.flatnonzero(ItemSet(test.items()).contains(dataset.vector_keys().items)).tolist()
        if told := run.known_labels().keys() & {dataset.keys[row] for row in seen}:
            raise InputError(
                f"The run was told the label of the test image {min(told)}; give --test other images."
            )
        if seen:
            self._inputs.notes.append(
                f"The run was fitted on {len(seen):,} of the test images, without their labels."
            )

    def _queries(self) -> Dataset:
        """The labelled images that are trained on, or the run's."""
        labelled, run = self._inputs.labelled, self._inputs.run
        if labelled is None:
            assert run is not None
            return run.open_dataset(self._store)
        dataset = labelled.dataset
        if len(labelled) == len(dataset):
            return dataset
        name = as_name(f"{dataset.name[:50]}-queries")
        return publish_selection(dataset, name, dataset.table.take(labelled.rows), dataset.spaces)

    def _still_there(self, dataset: Dataset) -> Examples:
        """A source has just been looked at, but a dataset's files may have been deleted since."""
        self._check_pixels(dataset)
        gone = {} if dataset.counts else unreadable(dataset)
        if len(gone) == len(dataset):
            raise InputError(
                f"No image of '{dataset.name}' can be read, as {gone[0].key}: {gone[0].reason}; relocate it."
            )
        self._inputs.skipped += gone.values()
        return Examples(dataset, np.setdiff1d(np.arange(len(dataset)), list(gone)).astype(int))

    def _transfer(self, most_retrieved: int) -> Examples:
        sources, inputs = self._sources, self._inputs
        if sources.transfer is not None:
            transfer = self._still_there(self._load(sources.transfer))
        elif sources.gallery is not None:
            transfer = self._still_there(self._retrieve(self._queries(), sources.gallery, most_retrieved))
        else:
            transfer = self._still_there(self._queries())
        if inputs.scored is not None:
            return self._without_leaks(transfer, "transfer set")
        chosen = held_out(transfer, min(TRANSFER_HELD_OUT, MOST_HELD_OUT / len(transfer)))
        if inputs.labelled is not None:  # the last stage trains on those
            chosen &= ~ItemSet(inputs.labelled.items()).contains(transfer.items())
        if not chosen.any() or chosen.all():
            return transfer
        inputs.scored, inputs.scored_on = transfer[chosen], "held-out transfer images"
        return transfer[~chosen]

    def _retrieve(self, queries: Dataset, gallery: Data, most: int) -> Dataset:
        """Only the space that ranks the gallery is computed for all of it."""
        sources, inputs, folders = self._sources, self._inputs, split_folders(gallery)
        whole = self._store.load(folders[0] if folders else gallery, inputs.spaces[-1])
        self._check_pixels(whole)
        size = min(RETRIEVED_PER_QUERY * len(queries), most, len(whole))
        retrieved = transfer_set(
            queries,
            whole,
            size if sources.transfer_size is None else sources.transfer_size,
            as_name(f"{whole.name[:25]}-for-{queries.name[:25]}"),
            exclude=inputs.scored.dataset if inputs.scored is not None and sources.test is not None else (),
            store=self._store,
        )
        inputs.skipped += whole.failures
        inputs.notes += [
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

    def _without_leaks(self, examples: Examples, role: str) -> Examples:
        inputs = self._inputs
        assert inputs.scored is not None
        found = leaked(examples, inputs.scored, inputs.spaces[-1], self._store)
        if found.all():
            raise InputError(
                f"Every image of the {role} is a test image too; give --test images that are not trained on."
            )
        if found.any():
            example = examples.dataset.keys[examples.rows[found.argmax()]]
            inputs.notes.append(
                f"The {role} holds {found.sum():,} {inputs.scored_on} or copies of them, such as {example}; "
                "they are left out."
            )
        return examples[~found]
