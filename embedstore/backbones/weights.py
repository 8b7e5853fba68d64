"""Finding the file that holds a space's weights. Only safetensors files are ever read."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import huggingface_hub

from embedstore.backbones.tuned import record
from embedstore.errors import InputError
from embedstore.io.files import sha256_of
from embedstore.spaces import Library, Space

_LOCAL_LAYOUTS: dict[Library, tuple[str, str]] = {
    "tuned": (record.RECORD, record.WEIGHTS),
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
        file = self.repository, self.name
        try:
            # One request tells that the hub is out of reach, where a download would retry for over a minute.
            if not isinstance(huggingface_hub.try_to_load_from_cache(*file, revision=self.revision), str):
                huggingface_hub.get_hf_file_metadata(
                    huggingface_hub.hf_hub_url(*file, revision=self.revision)
                )
            return Path(huggingface_hub.hf_hub_download(*file, revision=self.revision))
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
    """A folder as open_clip, timm or `tune` saves one."""

    library: Library
    config: Path
    weights: Path

    @classmethod
    def find(cls, folder: Path) -> Self:
        for library, (config, weights) in _LOCAL_LAYOUTS.items():
            if (folder / config).is_file() and (folder / weights).is_file():
                return cls(library, folder / config, folder / weights)
        wanted = ", or ".join(" with ".join(names) for names in list(_LOCAL_LAYOUTS.values())[1:])
        raise MissingWeightsError(f"{folder} holds no model with its weights; it needs {wanted}.")

    def identity(self) -> str:
        if self.library == "tuned":
            return f"sha256:{record.TunedModel.read(self.config.parent).digest(self.config.parent)}"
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
