"""From what the user names to the examples that are trained on, and those that are scored."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from embedstore import Dataset, InputError, Space, Store
from embedstore.io.files import content_id, user_path
from embedstore.io.user_tables import check_table_file
from embedstore.sources.rows import Failure
from embedstore.spaces import COLOURS
from embedstore.store.naming import dataset_named, looks_like_a_source
from embedstore.store.store import Data, Model
from transfer_engine.examples.classes import check_classes, class_numbers, classified
from transfer_engine.examples.examples import Examples
from transfer_engine.examples.masks import Masks, read_class_names, segmented, split_folders
from transfer_engine.examples.mirroring import class_changed_by_mirroring
from transfer_engine.examples.reading import unreadable
from transfer_engine.examples.splits import held_out, leaked
from transfer_engine.networks.blueprint import Task

DEFAULT_VOID = 255
# Without test images, a fifth of the labels is scored instead, if that is enough to mean something.
LABELS_HELD_OUT, LEAST_LABELS_HELD_OUT = 0.2, {"classification": 50, "segmentation": 10}
MOST_HELD_OUT = 2000
NO_ACCURACY = "No accuracy is measured, as no labelled image is held out; give --test for that."


@dataclass(frozen=True, kw_only=True)
class Labelling:
    """The arguments that name labelled data."""

    labelled: Data | None = None
    test: Data | None = None
    labels: str | Path | None = None
    classes: str | Path | None = None
    void: int | None = DEFAULT_VOID

    @property
    def task(self) -> Task:
        return "segmentation" if split_folders(self.labelled) else "classification"

    def check_labels(self) -> None:
        """The faults that can be seen before any image is embedded."""
        if self.task == "segmentation" and self.labels is not None:
            raise InputError(f"{self.labelled} holds masks, so it takes no --labels.")
        if self.task == "classification" and (self.classes is not None or self.void != DEFAULT_VOID):
            raise InputError(
                "--classes and --void describe masks; give --labelled a folder with images/ and masks/ in it."
            )
        if self.test is not None and bool(split_folders(self.test)) != (self.task == "segmentation"):
            raise InputError(
                "Only one of --labelled and --test is a folder with images/ and masks/; label both alike."
            )
        for table in filter(None, (self.labels, self.classes)):
            check_table_file(user_path(table))


@dataclass
class Gathering:
    """Embeds the whole images that the store lacks, in `models`, which the first data may leave to the store.

    With a `scratch` store nothing is embedded: sources are listed there, and `store` stays as it is.
    `scored` are never trained on, and are called `scored_on`. `mirror` is whether training may mirror images.
    """

    store: Store
    models: Model | Sequence[Model] | None = None
    scratch: Store | None = None
    spaces: list[Space] = field(default_factory=list)
    labelled: Examples | None = None
    scored: Examples | None = None
    scored_on: str | None = None
    mirror: bool = True
    notes: list[str] = field(default_factory=list)
    skipped: list[Failure] = field(default_factory=list)

    @property
    def mask_values(self) -> list[int] | None:
        truth = self.labelled and self.labelled.truth
        return truth.values if isinstance(truth, Masks) else None

    @property
    def settings(self) -> dict[str, bool]:
        """For a bundle's record, from which `adapt` learns of it."""
        return {} if self.mirror else {"mirror": False}

    def load(self, data: Data) -> Dataset:
        data = folders[0] if (folders := split_folders(data)) else data
        if self.scratch is None:
            dataset = self.store.load(data, self.spaces or self.models)
            self.spaces = list(dataset.spaces)
        else:
            named = data if isinstance(data, Dataset) else dataset_named(self.store.layout, data)
            is_source = named is None or (isinstance(data, str) and looks_like_a_source(data))
            dataset = self.scratch.embed(str(data), COLOURS) if named is None or is_source else named
        check_pixels(dataset)
        self.skipped = list(dict.fromkeys([*self.skipped, *dataset.failures]))
        return dataset

    def split(self, labelling: Labelling) -> None:
        """Finds `labelled` and `scored`, as far as there are any."""
        names = None if labelling.classes is None else read_class_names(user_path(labelling.classes))
        if labelling.labelled is not None:
            self.labelled = self._labelled(labelling.labelled, labelling, names)
        if labelling.test is not None:
            self.scored, self.scored_on = self._test(labelling.test, labelling.void, names), "test images"
        elif self.labelled is not None:
            self._hold_out_labels(self.labelled, labelling.task)
        if self.labelled is not None and self.scored is not None:
            self.labelled = self.without_leaks(self.labelled, "labelled set")
        if self.labelled is not None and labelling.task == "classification":
            self.notes += check_classes(self.labelled)
            self.decide_on_mirroring(self.labelled)

    def still_there(self, dataset: Dataset) -> Examples:
        """A source has just been looked at, but a dataset's files may have been deleted since."""
        check_pixels(dataset)
        gone = {} if dataset.counts else unreadable(dataset, range(len(dataset)))
        if len(gone) == len(dataset):
            raise InputError(
                f"No image of '{dataset.name}' can be read, as {gone[0].key}: {gone[0].reason}; relocate it."
            )
        self.skipped += gone.values()
        return Examples(dataset, np.setdiff1d(np.arange(len(dataset)), list(gone)).astype(int))

    def decide_on_mirroring(self, labelled: Examples) -> None:
        if self.mirror and (pair := class_changed_by_mirroring(labelled)):
            self.mirror = False
            self.notes.append("Mirrored, a '{}' looks like a '{}', so no image is mirrored.".format(*pair))

    def copies(self, examples: Examples, originals: Examples) -> np.ndarray:
        return leaked(examples, originals, self.spaces[-1] if self.spaces else None, self.store)

    def without_leaks(self, examples: Examples, role: str, scored: Examples | None = None) -> Examples:
        scored = scored or self.scored
        assert scored is not None
        found = self.copies(examples, scored)
        if found.all():
            raise InputError(
                f"Every image of the {role} is a test image too; give --test images that are not trained on."
            )
        if found.any():
            example = examples.dataset.keys[examples.rows[found.argmax()]]
            self.notes.append(
                f"The {role} holds {found.sum():,} {self.scored_on or 'test images'} or copies of them, "
                f"such as {example}; "
                "they are left out."
            )
        return examples[~found]

    def _labelled(self, data: Data, labelling: Labelling, mask_names: dict[int, str] | None) -> Examples:
        dataset, table = self.load(data), labelling.labels
        if folders := split_folders(data):
            examples = segmented(dataset, folders[1], labelling.void, mask_names)
        else:
            examples = classified(dataset, None if table is None else user_path(table))
        if table is None and (unlabelled := len(dataset) - len(examples)):
            self.notes.append(
                f"{unlabelled:,} images of '{dataset.name}' have no label, and are not used as labelled ones."
            )
        return examples

    def _test(self, data: Data, void: int | None, mask_names: dict[int, str] | None) -> Examples:
        dataset, learnt = self.load(data), self.labelled.truth if self.labelled else None
        if not (folders := split_folders(data)):
            return classified(dataset, names=learnt.names if learnt else None)
        assert isinstance(learnt, Masks)
        test = segmented(dataset, folders[1], void, mask_names, like=learnt)
        assert test.truth is not None
        for name in test.truth.names[len(learnt.names) :][:3]:
            self.notes.append(f"No labelled mask has the test masks' class '{name}', so it scores 0.")
        return test

    def _hold_out_labels(self, labelled: Examples, task: Task) -> None:
        if (chosen := a_fifth_of(labelled)).sum() >= LEAST_LABELS_HELD_OUT[task]:
            self.labelled, self.scored, self.scored_on = (
                labelled[~chosen],
                labelled[chosen],
                "held-out labels",
            )


@contextmanager
def gathering_pixels(store: Store) -> Iterator[Gathering]:
    """For training that needs no features."""
    with tempfile.TemporaryDirectory() as folder:
        yield Gathering(store, scratch=Store(folder, device="cpu", on_progress=store.on_progress))


def a_fifth_of(labelled: Examples) -> np.ndarray:
    """Which to hold out. Each class keeps most of its own."""
    groups = None if isinstance(labelled.truth, Masks) else class_numbers(labelled)
    return held_out(labelled, min(LABELS_HELD_OUT, MOST_HELD_OUT / len(labelled)), groups)


def check_pixels(dataset: Dataset) -> None:
    if dataset.root is None or dataset.is_imported:
        raise InputError(
            f"'{dataset.name}' was imported as vectors; a model learns from images, so give their source."
        )


def described(**parts: Examples | None) -> dict[str, dict[str, object]]:
    """Each part's dataset, and a `content` that changes whenever its images or their labels do."""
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
