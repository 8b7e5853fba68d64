"""The geometry and colours of charts. charts.html.jinja draws them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

TICKS = 5


def colour(number: int) -> str:
    """Steps of the golden angle keep neighbouring numbers far apart in hue, however many there are."""
    return f"hsl({(215 + number * 137.508) % 360:.0f}, 64%, {(52, 42, 62)[number // 5 % 3]}%)"


@dataclass(frozen=True)
class LineChart:
    """Points and ticks lie in the unit square, with y upwards. A tick is its place and its text."""

    lines: dict[str, list[tuple[float, float]]]
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]

    @classmethod
    def of(cls, curves: Mapping[str, Sequence[Sequence[float]]], x_title: str) -> Self:
        points = np.concatenate([np.array(curve, float) for curve in curves.values()])
        xs, ys = _round_values(points[:, 0]), _round_values(points[:, 1])
        corner, sides = np.array([xs[0], ys[0]]), np.array([np.ptp(xs), np.ptp(ys)])
        lines = {
            name: [(x, y) for x, y in ((curve - corner) / sides).tolist()] for name, curve in curves.items()
        }
        across, up = (
            [(n / (len(ticks) - 1), f"{v:,.10g}") for n, v in enumerate(ticks)] for ticks in (xs, ys)
        )
        return cls(lines, x_title, across, up)


def _round_values(values: np.ndarray) -> np.ndarray:
    """A few evenly spaced round numbers that enclose the values."""
    rough = (np.ptp(values) or abs(values[0]) or 1) / TICKS
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    last = math.ceil(values.max() / step)
    return step * np.arange(min(math.floor(values.min() / step), last - 1), last + 1)
