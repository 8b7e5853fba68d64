"""Random changes to whole batches, on their device. Images are (images, height, width, 3), from 0 to 255.

They draw on torch's generators, which the training loop seeds for each step.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torchvision.transforms.v2 import functional as vision

PADDING = 1 / 8
GREY = 127.0
LARGEST_TURN, LARGEST_SLIDE = math.radians(30), 0.3
CROP_ASPECT = 4 / 3

# From (images, 3, height, width) floats, and a strength from 0 to 1 for each, to the same.
Operation = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def cropped(images: torch.Tensor, size: tuple[int, ...], mirror: bool = True) -> torch.Tensor:
    """A window of this size at a random place, in a `mirror` half of the time."""
    count, device = len(images), images.device
    rows, columns = (
        torch.randint(whole - side + 1, (count, 1), device=device) + torch.arange(side, device=device)
        for whole, side in zip(images.shape[1:3], size, strict=True)
    )
    if mirror:
        columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns, columns.flip(1))
    return images[
        torch.arange(count, device=device)[:, None, None], rows[:, :, None], columns[:, None]
    ].float()


def weak(images: torch.Tensor, mirror: bool = True) -> torch.Tensor:
    """FixMatch's weak view: a shift with reflected edges, and a flip."""
    size = images.shape[1:3]
    down, across = (int(side * PADDING) for side in size)
    padded = F.pad(images.movedim(-1, 1).float(), (across, across, down, down), mode="reflect")
    return cropped(padded.movedim(1, -1), size, mirror)


def strong(images: torch.Tensor, mirror: bool = True) -> torch.Tensor:
    """FixMatch's strong view: a weak one, up to two random operations, and a grey square of half its side."""
    views = weak(images, mirror).movedim(-1, 1)
    for _ in range(2):
        chosen = torch.randint(2 * len(OPERATIONS), (len(views),))  # half of the numbers choose none
        for number, operation in enumerate(OPERATIONS):
            _apply(operation, views, chosen == number)
    rows, columns = (
        (torch.arange(side) - side * torch.rand(len(views), 1)).abs().lt(side / 4).to(views.device)
        for side in views.shape[2:]
    )
    return views.masked_fill((rows[:, :, None] & columns[:, None])[:, None], GREY).movedim(1, -1)


def resized_crops(images: torch.Tensor, size: tuple[int, ...], least_area: float) -> torch.Tensor:
    """Boxes of a random area and aspect, mirrored half of the time."""
    area, aspect, mirror, *place = torch.rand(5, len(images), device=images.device)
    side, stretch = (least_area + area * (1 - least_area)).sqrt(), CROP_ASPECT ** (aspect - 0.5)
    width, height = (side * stretch).clamp(max=1), (side / stretch).clamp(max=1)
    x, y = (2 * place[0] - 1) * (1 - width), (2 * place[1] - 1) * (1 - height)
    entries = {(0, 0): width * torch.where(mirror < 0.5, -1, 1), (1, 1): height, (0, 2): x, (1, 2): y}
    return _warped(images.movedim(-1, 1).float(), entries, size, "border").movedim(1, -1)


def recoloured(images: torch.Tensor) -> torch.Tensor:
    """Jittered, and now and then grey or solarised: colour alone must not tell two views' image."""
    views = images.movedim(-1, 1).float().clone()
    jittered = torch.rand(len(views)) < 0.8
    for other in (_black, _mean_grey, _grey):
        _apply(_blend(other, 0.6, 1.4), views, jittered)
    _apply(_blend(_grey, 0, 0), views, torch.rand(len(views)) < 0.2)
    _apply(_solarise, views, torch.rand(len(views)) < 0.1)
    return views.movedim(1, -1)


def turned(images: torch.Tensor, quarters: torch.Tensor) -> torch.Tensor:
    """Each square image by its own number of quarter-turns."""
    turns = torch.stack([images.rot90(count, (1, 2)) for count in range(4)])
    return turns[quarters % 4, torch.arange(len(images), device=images.device)]


def _apply(operation: Operation, images: torch.Tensor, chosen: torch.Tensor) -> None:
    """In place. `chosen` is on the CPU, so that a GPU is not waited for."""
    if len(rows := chosen.nonzero()[:, 0].to(images.device)):
        strengths = torch.rand(len(rows), 1, 1, 1, device=images.device)
        with torch.autocast(images.device.type, enabled=False):
            images[rows] = operation(images[rows], strengths).clamp(0, 255).float()


def _warped(
    images: torch.Tensor, entries: dict[tuple[int, int], torch.Tensor], size: tuple[int, ...], edges: str
) -> torch.Tensor:
    """`entries` are those in which each image's affine matrix differs from the identity."""
    matrices = torch.eye(2, 3, device=images.device).repeat(len(images), 1, 1)
    for (row, column), values in entries.items():
        matrices[:, row, column] = values.flatten()
    with torch.autocast(images.device.type, enabled=False):
        grid = F.affine_grid(matrices, [len(images), 3, *size], align_corners=False)
        return F.grid_sample(images, grid, padding_mode=edges, align_corners=False)


def _blend(
    other: Callable[[torch.Tensor], torch.Tensor], least: float = 0.05, most: float = 0.95
) -> Operation:
    return lambda images, strengths: other(images).lerp(images, least + strengths * (most - least))


def _black(images: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(images)


def _grey(images: torch.Tensor) -> torch.Tensor:
    return vision.rgb_to_grayscale(images)


def _mean_grey(images: torch.Tensor) -> torch.Tensor:
    return _grey(images).mean((2, 3), keepdim=True)


def _blurred(images: torch.Tensor) -> torch.Tensor:
    return F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)


def _solarise(images: torch.Tensor, strengths: torch.Tensor) -> torch.Tensor:
    return torch.where(images < 256 * strengths, images, 255 - images)


def _posterise(images: torch.Tensor, strengths: torch.Tensor) -> torch.Tensor:
    step = 2 ** (5 * strengths).floor()  # leaves 4 to 8 bits
    return (images / step).floor() * step


def _rotate(images: torch.Tensor, strengths: torch.Tensor) -> torch.Tensor:
    angle = (2 * strengths - 1) * LARGEST_TURN
    entries = {(0, 0): angle.cos(), (0, 1): -angle.sin(), (1, 0): angle.sin(), (1, 1): angle.cos()}
    return _warped(images, entries, images.shape[2:], "zeros")


def _slide(row: int, column: int) -> Operation:
    """A shear, or in the last column a translation. There, an image is 2 wide."""
    largest = LARGEST_SLIDE * (2 if column == 2 else 1)
    return lambda images, strengths: _warped(
        images, {(row, column): (2 * strengths - 1) * largest}, images.shape[2:], "zeros"
    )


OPERATIONS: list[Operation] = [
    lambda images, _: images,
    lambda images, _: vision.autocontrast(images.byte()),
    lambda images, _: vision.equalize(images.byte()),
    *map(_blend, (_black, _grey, _mean_grey, _blurred)),  # brightness, colour, contrast, sharpness
    _posterise,
    _solarise,
    _rotate,
    *(_slide(*entry) for entry in ((0, 1), (1, 0), (0, 2), (1, 2))),
]
