"""What the user may choose of any training, and the arithmetic that fills in the rest."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from embedstore import InputError, Space
from embedstore.io.files import user_path

IMAGE_SIZES = (32, 2048)
VIEWS = (1, 1000)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Whatever is None is chosen to suit the data and the device. `batch_size` is that of all processes."""

    RANGES: ClassVar[dict[str, tuple[float, float]]] = {
        "epochs": (1, 10**6),
        "batch_size": (2, 2**16),
        "rate": (1e-8, 10),
        "seed": (0, 2**32 - 1),
    }

    epochs: int | None = None
    batch_size: int | None = None
    rate: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, (least, most) in self.RANGES.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise InputError(f"{_flag(name)} must be from {least:,} to {most:,}, not {value}.")

    def check_choice(self, name: str, choices: Collection[str]) -> None:
        if (value := getattr(self, name)) is not None and value not in choices:
            raise InputError(f"There is no {name} '{value}'; choose from {', '.join(choices)}.")

    def check_read(self, read_by: Mapping[str, Collection[str]], method: str) -> None:
        """Refuses an option that this method would ignore."""
        for name, methods in read_by.items():
            if method not in methods and getattr(self, name) is not None:
                raise InputError(f"{_flag(name)} goes with --method {' or '.join(methods)}, not {method}.")

    def batch_for(self, each: int, processes: int) -> int:
        """`each` is the default for one process."""
        batch = self.batch_size or each * processes
        if batch < 2 * processes or batch % processes:
            raise InputError(
                f"--batch-size is shared among {processes} processes; give a multiple of that, "
                f"from {2 * processes}."
            )
        return batch


def refuse_to_replace(out: Path, models: Iterable[object]) -> None:
    """`models` are those that training starts from, as names, folders or spaces."""
    for model in models:
        name = str((model.folder if isinstance(model, Space) else model) or "")
        folders = (user_path(path) for path in (name, re.sub(r"(@(fast|[a-z]+=[^@/]*))+$", "", name)) if path)
        if any(folder.is_dir() and folder.resolve() == out.resolve() for folder in folders):
            raise InputError(
                f"{out} is a model that this starts from, and would be lost; choose another --out."
            )


def share_of(total: float, images: int, least: int, most: int) -> int:
    """An image's share of the total, within bounds."""
    return min(max(round(total / images), least), most)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
