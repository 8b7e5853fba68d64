"""The size at which a network is shown some images."""

import math

import numpy as np

from transfer_engine.examples.examples import Examples
from transfer_engine.examples.reading import read_image
from transfer_engine.networks.blueprint import Task

SIZED_IMAGES = 15
SIZE_STEP = 32  # the stride of most networks


def input_size(examples: Examples, task: Task, chosen: int | None, most: int) -> tuple[int, int]:
    """(height, width). `chosen` and `most` are of the longer side. Only a classifier's is made square."""
    sizes = [read_image(examples.dataset, row).size for row in examples.sample(SIZED_IMAGES).rows.tolist()]
    usual = np.median(sizes, axis=0)[::-1].tolist()
    sides = usual if task == "segmentation" else [math.sqrt(usual[0] * usual[1])] * 2
    longest = chosen or min(max(_in_steps(max(sides)), 2 * SIZE_STEP), most)
    height, width = (
        longest if side == max(sides) else min(longest, _in_steps(longest * side / max(sides)))
        for side in sides
    )
    return height, width


def _in_steps(side: float) -> int:
    return SIZE_STEP * max(1, round(side / SIZE_STEP))
