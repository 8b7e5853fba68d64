"""The state of unfinished training, kept out of sight in the output folder."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from embedstore import InputError
from embedstore.io.files import content_id, published
from embedstore.store.datasets import as_name

FOLDER = ".embedstore-checkpoints"


@dataclass(frozen=True)
class Checkpoint:
    weights: dict[str, torch.Tensor]
    moments: dict[int, dict[str, torch.Tensor]]  # the optimiser's, by the number of the parameter
    record: dict[str, Any]


class Checkpoints:
    """`job` is all that decides the result. Another job neither takes these up nor disturbs them."""

    def __init__(self, out: Path, job: dict[str, Any]) -> None:
        self._folder = out / FOLDER / content_id(job)

    @classmethod
    def of(cls, out: Path, record: dict[str, Any], **more: object) -> "Checkpoints":
        """`record` has a bundle's `data` and `settings`. A dataset may be renamed, and still be the same."""
        return cls(
            out, record | {"data": {role: part["content"] for role, part in record["data"].items()}} | more
        )

    def save(self, stage: str, checkpoint: Checkpoint) -> None:
        tensors = {f"weights/{name}": tensor for name, tensor in checkpoint.weights.items()}
        for number, moments in checkpoint.moments.items():
            tensors |= {f"moments/{number}/{name}": tensor for name, tensor in moments.items()}
        with published(self._path(stage), replace=True) as draft:
            save_file(for_saving(tensors), draft, {"record": json.dumps(checkpoint.record)})

    def load(self, stage: str) -> Checkpoint | None:
        if not (path := self._path(stage)).is_file():
            return None
        try:
            with safe_open(path, "pt") as file:
                checkpoint = Checkpoint({}, {}, json.loads(file.metadata()["record"]))
                for name in file.keys():  # noqa: SIM118
                    kind, _, rest = name.partition("/")
                    if kind == "weights":
                        checkpoint.weights[rest] = file.get_tensor(name).clone()
                    else:
                        number, _, moment = rest.partition("/")
                        checkpoint.moments.setdefault(int(number), {})[moment] = file.get_tensor(name).clone()
        except (SafetensorError, KeyError, ValueError, TypeError) as error:
            raise InputError(
                f"The checkpoint {path} is damaged; delete it to train that stage again."
            ) from error
        return checkpoint

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        if self._folder.parent.is_dir() and not any(self._folder.parent.iterdir()):
            self._folder.parent.rmdir()

    def _path(self, stage: str) -> Path:
        return self._folder / f"{as_name(stage)}.safetensors"


def for_saving(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors takes neither shared memory nor channels-last."""
    return {
        name: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, t in tensors.items()
    }
