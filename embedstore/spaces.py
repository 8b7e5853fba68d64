"""A space: everything that decides a vector, as one frozen value."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

from embedstore.io.files import content_id

# Raise this when images/decoding.py starts to give other pixels for a file that it already reads.
DECODE_POLICY = 1
FAST_SUFFIX = "@fast"
PATCHES = "patches"  # the pooling that keeps the whole feature map

Library = Literal["open_clip", "timm", "tuned", "none"]


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `resize`, cut `size` from the centre, then normalise. Sizes are (height, width).

    `fit` says how the image meets `resize`: it covers it, is squashed to it, or lies inside it on `fill`.
    """

    size: tuple[int, int]
    resize: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    fit: Literal["cover", "squash", "inside"] = "cover"
    interpolation: str = "bicubic"
    fill: tuple[int, ...] = (0, 0, 0)
    decode_policy: int = DECODE_POLICY


@dataclass(frozen=True)
class Backbone:
    """A network and its weights: `hub:REPOSITORY@REVISION/FILE`, or `sha256:DIGEST` for a local folder."""

    library: Library
    architecture: str
    weights: str
    preprocessing: Preprocessing
    quick_gelu: bool = False
    tower: Literal["image", "text"] = "image"
    layer: str = "last"
    pooling: str = "default"
    int8: bool = False

    @property
    def is_whole(self) -> bool:
        """Whether it gives the model's usual output, exactly."""
        return self.pooling == "default" and not self.int8


@dataclass(frozen=True)
class Space:
    """Imported spaces have no backbone, and are told apart by their name.

    A computed space's `name` and `folder` (where local weights were last seen) are no part of its identity.
    """

    name: str = field(compare=False)
    shape: tuple[int, ...]
    backbone: Backbone | None = None
    dtype: str = "float16"
    imported_as: str | None = None
    folder: str | None = field(default=None, compare=False)

    @cached_property
    def id(self) -> str:
        return content_id(asdict(replace(self, name="", folder=None)))

    @property
    def network(self) -> Backbone:
        """The backbone of a space that is known to be computed."""
        if self.backbone is None:
            raise TypeError(f"'{self.name}' is an imported space and has no backbone")
        return self.backbone

    @property
    def has_text_tower(self) -> bool:
        return self.backbone is not None and (self.backbone.library, self.backbone.pooling) == (
            "open_clip",
            "default",
        )

    def is_model_in(self, folder: object) -> bool:
        """Whether the folder, with nothing after it, is a name for this space."""
        return str(folder) == self.folder and self.network.is_whole and "@size=" not in self.name

    def to_json(self) -> dict[str, Any]:
        return {"id": self.id} | asdict(self)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        fields = _with_tuples(record)
        fields.pop("id", None)  # some records state it for their readers; it follows from the rest
        if (backbone := fields.get("backbone")) is not None:
            preprocessing = Preprocessing(**_with_tuples(backbone["preprocessing"]))
            fields["backbone"] = Backbone(**backbone | {"preprocessing": preprocessing})
        return cls(**fields)


# Its keys are the images that the service embedded. Nobody has their files, so their vectors are never freed.
UPLOADS = Space("uploads", (1,), imported_as="the service's uploads")

# An image's mean colour, which takes no model. Embedding it is the way to list and check a source's images.
COLOURS = Space(
    "colours",
    (3,),
    Backbone("none", "", "", Preprocessing((1, 1), (1, 1), (-1, -1, -1), (1, 1, 1), "squash")),
)


def _with_tuples(record: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in record.items()}
