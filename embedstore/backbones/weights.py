"""Finding the file that holds a space's weights. Only safetensors files are ever read."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import huggingface_hub

from embedstore.errors import InputError
from embedstore.io.files import sha256_of
from embedstore.spaces import Space

_LOCAL_LAYOUTS: dict[Literal["open_clip", "timm"], tuple[str, str]] = {
    "open_clip": ("open_clip_config.json", "open_clip_model.safetensors"),
    "timm": ("config.json", "model.safetensors"),
}


class MissingWeightsError(InputError):
    """The weights are neither on this machine nor to be had from the hub."""


@dataclass(frozen=True)
class HubFile:
    repository: str
    revision: str
    name: str

    def __str__(self) -> str:
        return f"hub:{self.repository}@{self.revision}/{self.name}"

    @classmethod
    def parse(cls, text: str) -> Self:
        repository, _, rest = text.removeprefix("hub:").partition("@")
        revision, _, name = rest.partition("/")
        return cls(repository, revision, name)

    def fetch(self) -> Path:
        """A cached file of a pinned revision is found without the network."""
        try:
            return Path(huggingface_hub.hf_hub_download(self.repository, self.name, revision=self.revision))
        except Exception as error:  # the hub's client passes on those of several HTTP libraries
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            raise MissingWeightsError(
                f"Cannot get {self.name} of {self.repository} from Hugging Face ({cause}); "
                "check the connection, or copy the hub's cache, ~/.cache/huggingface, from another machine."
            ) from error


def current_revision(repository: str, file_name: str) -> str:
    """The commit that `main` points at. The hub's cache keeps each file under snapshots/COMMIT/."""
    path = HubFile(repository, "main", file_name).fetch()
    return path.parents[file_name.count("/")].name


@dataclass(frozen=True)
class LocalModel:
    """A folder as open_clip or timm saves one."""

    library: Literal["open_clip", "timm"]
    config: Path
    weights: Path

    @classmethod
    def find(cls, folder: Path) -> Self:
        for library, (config, weights) in _LOCAL_LAYOUTS.items():
            if (folder / config).is_file() and (folder / weights).is_file():
                return cls(library, folder / config, folder / weights)
        wanted = ", or ".join(" with ".join(names) for names in _LOCAL_LAYOUTS.values())
        raise MissingWeightsError(f"{folder} holds no model with its weights; it needs {wanted}.")

    def identity(self) -> str:
        both = sha256_of(self.config) + sha256_of(self.weights)
        return f"sha256:{hashlib.sha256(both.encode()).hexdigest()}"


def weights_file(space: Space) -> Path:
    if space.folder is None:
        return HubFile.parse(space.network.weights).fetch()
    model = LocalModel.find(Path(space.folder))
    if model.identity() != space.network.weights:
        raise MissingWeightsError(
            f"The model in {space.folder} has changed; put back the one that was used before."
        )
    return model.weights
