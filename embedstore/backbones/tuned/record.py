"""The record of a tuned backbone: which model it started from, and what was changed. It needs no torch."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from embedstore.errors import InputError
from embedstore.io.records import changed, read_folder_record
from embedstore.spaces import Space

FORMAT_VERSION = 1
RECORD = "backbone.json"
WEIGHTS = "model.safetensors"
BODY = "body."  # the weights file holds a head too


@dataclass(frozen=True)
class Tuning:
    """Each method reads only its own fields. A `depth` of None is every block."""

    method: Literal["frozen", "prompts", "partial", "bias", "adapter", "side", "full"]
    prompts: int = 0
    depth: int | None = None
    placement: Literal["prepend", "add", "pixels"] = "prepend"
    pooled: Literal["patches", "prompts", "all"] = "patches"
    blocks: int = 0
    reduction: int = 0
    side: str | None = None
    side_options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TunedModel:
    base: Space
    tuning: Tuning

    @classmethod
    def read(cls, folder: Path) -> "TunedModel":
        def parse(record: dict[str, Any]) -> "TunedModel":
            return cls(Space.from_json(record["base"]), Tuning(**record["tuning"]))

        model = read_folder_record(folder / RECORD, "tuned backbone", "tune", FORMAT_VERSION, parse)
        if model.base.folder is not None and not Path(model.base.folder).is_dir():
            raise InputError(
                f"{folder} was tuned on {model.base.folder}, which is gone; "
                f"write where that is now as the `folder` in {folder / RECORD}."
            )
        return model

    def write(self, folder: Path) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "base": self.base.to_json(),
            "tuning": asdict(self.tuning),
        }
        (folder / RECORD).write_text(json.dumps(record, indent=2), encoding="utf-8")

    def digest(self, folder: Path) -> str:
        """Of the backbone alone, so that another head finds the same vectors in the cache."""
        digest = hashlib.sha256(json.dumps([self.base.id, asdict(self.tuning)], sort_keys=True).encode())
        try:
            with safe_open(folder / WEIGHTS, "numpy") as file:
                for name in sorted(name for name in file.keys() if name.startswith(BODY)):  # noqa: SIM118
                    digest.update(name.encode() + file.get_tensor(name).tobytes())
        except (SafetensorError, TypeError) as error:
            raise changed(folder / WEIGHTS, "tune") from error
        return digest.hexdigest()
