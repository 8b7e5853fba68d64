"""The data that a distillation is given, and which of them go together."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from embedstore import InputError
from embedstore.io.files import user_path
from embedstore.io.user_tables import check_table_file
from embedstore.store.store import Data, Model
from transfer_engine.distillation.recipe import Recipe
from transfer_engine.examples.masks import split_folders
from transfer_engine.networks.blueprint import Task
from turtle_engine import Run

DEFAULT_VOID = 255


@dataclass(frozen=True, kw_only=True)
class Sources:
    """The arguments of `distill` that name data."""

    labelled: Data | None = None
    transfer: Data | None = None
    gallery: Data | None = None
    transfer_size: int | None = None
    from_run: str | Path | Run | None = None
    test: Data | None = None
    labels: str | Path | None = None
    classes: str | Path | None = None
    void: int | None = DEFAULT_VOID
    models: Model | Sequence[Model] | None = None

    @property
    def task(self) -> Task:
        return "segmentation" if split_folders(self.labelled) else "classification"

    def check(self, recipe: Recipe) -> None:
        """The faults that can be seen before any image is embedded."""
        if (self.labelled is None) == (self.from_run is None):
            raise InputError(
                "Give the teacher either labels or a discovery run: one of --labelled and --from-run."
            )
        if self.transfer is not None and self.gallery is not None:
            raise InputError("--transfer and --gallery both give the transfer set; give only one.")
        if self.transfer_size is not None and self.gallery is None:
            raise InputError("--transfer-size goes with --gallery.")
        if self.from_run is not None:
            given = {
                "--labels": self.labels,
                "--model": self.models,
                "--finetune-epochs": recipe.finetune_epochs,
                f"--method {recipe.method}": recipe.target != "predictions",
            }
            for flag in (flag for flag, value in given.items() if value):
                raise InputError(f"--from-run and {flag} do not go together; the run is the whole teacher.")
        elif recipe.target is not None and self.transfer is None and self.gallery is None:
            raise InputError(
                "Give unlabelled images to learn from as --transfer, or a --gallery to retrieve them from."
            )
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
