"""A view: a crop of an image that can be replayed exactly."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from embedstore.errors import InputError
from embedstore.io.files import content_id

CROP_ASPECTS = (3 / 4, 4 / 3)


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

    def inside(self, outer: "View") -> "View":
        """This view of what `outer` shows, as a view of the whole image."""
        if WHOLE_IMAGE in (self, outer):
            return outer if self == WHOLE_IMAGE else self
        left, top, right, bottom = self.box
        if outer.mirror:
            left, right = 1 - right, 1 - left
        x, y, far_x, far_y = outer.box
        left, right = (round(x + edge * (far_x - x), 6) for edge in (left, right))
        top, bottom = (round(y + edge * (far_y - y), 6) for edge in (top, bottom))
        return View((left, top, right, bottom), self.mirror != outer.mirror)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"box": [float(edge) for edge in self.box]}

    @cached_property
    def id(self) -> int:
        return 0 if self == WHOLE_IMAGE else int(content_id(self.to_json()), 16)


WHOLE_IMAGE = View()


def spread_crops(count: int, areas: tuple[float, float]) -> list[View]:
    """Always the same ones, so that their vectors are computed once, whatever the seed and the count."""
    views = []
    for number in range(count):
        area, aspect, left, top = ((number + 1) * math.sqrt(prime) % 1 for prime in (2, 3, 5, 7))
        area = areas[0] + area * (areas[1] - areas[0])
        aspect = CROP_ASPECTS[0] + aspect * (CROP_ASPECTS[1] - CROP_ASPECTS[0])
        width, height = min(1, math.sqrt(area * aspect)), min(1, math.sqrt(area / aspect))
        left, top = left * (1 - width), top * (1 - height)
        views.append(View((round(left, 3), round(top, 3), round(left + width, 3), round(top + height, 3))))
    return views
