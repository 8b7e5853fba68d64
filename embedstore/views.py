"""A view: a crop of an image that can be replayed exactly."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from embedstore.errors import InputError
from embedstore.io.files import content_id


@dataclass(frozen=True)
class View:
    """`box` is (left, top, right, bottom), in fractions of the upright image; `mirror` flips it."""

    box: tuple[float, float, float, float] = (0.0, 0.0, 1.0, 1.0)
    mirror: bool = False

    def __post_init__(self) -> None:
        left, top, right, bottom = self.box
        if not (0 <= left < right <= 1 and 0 <= top < bottom <= 1):
            raise InputError(
                f"The box {self.box} must be (left, top, right, bottom), as fractions from 0 to 1."
            )

    @property
    def shorter_side(self) -> float:
        left, top, right, bottom = self.box
        return min(right - left, bottom - top)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"box": [float(edge) for edge in self.box]}

    @cached_property
    def id(self) -> int:
        return 0 if self == WHOLE_IMAGE else int(content_id(self.to_json()), 16)


WHOLE_IMAGE = View()
