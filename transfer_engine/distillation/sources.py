"""The data that a distillation is given, and which of them go together."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from embedstore import InputError
from embedstore.store.store import Data, Model
from transfer_engine.distillation.recipe import Recipe
from transfer_engine.examples.gathering import Labelling
from turtle_engine import Run


@dataclass(frozen=True, kw_only=True)
class Sources(Labelling):
    """The arguments of `distill` that name data."""

    transfer: Data | None = None
    gallery: Data | None = None
    transfer_size: int | None = None
    from_run: str | Path | Run | None = None
    models: Model | Sequence[Model] | None = None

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
        self.check_labels()
