"""The reports of this package: strips of captioned pictures, within a fixed budget."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from embedstore.reports.charts import LineChart
from embedstore.reports.pages import render

MAX_STRIPS = 100
MAX_TILES = 1200


class Tile(NamedTuple):
    picture: str | None
    key: str
    caption: str


class Strip(NamedTuple):
    """`lead` is set apart from the others: the query, or the copy to keep."""

    title: str
    lead: Tile | None
    tiles: Sequence[Tile]
    more: int = 0


@dataclass(frozen=True)
class Sheet:
    command: str
    title: str
    subtitle: str
    strips: Sequence[Strip]
    strips_left_out: int = 0
    figures: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    distances: LineChart | None = None

    def html(self) -> str:
        return render(__package__ or "", "sheet.html.jinja", {}, sheet=self)
