"""Whether two images show the same pixels. Vectors cannot tell that from a mere likeness.

Each image is shrunk to a small square. One is stretched and shifted onto the other, as a crop would be.
Then their detail must correlate, and their colours agree everywhere: two pens on white share their edges.
"""

import numpy as np
import torch
import torch.nn.functional as F

from retrieval.duplicates.shrinking import LUMA, SIDE

BATCH = 256
STEPS = ((12, 4), (24, 3), (48, 2))  # the sides at which to align, coarse to fine, and the steps at each
MOST_STRETCH = 0.35
LEAST_DETAIL, MOST_MISMATCH = 0.9, 10.0
COLOUR_WEIGHT, MOST_SATURATION = 0.5, 1.4
SLIP = 0.5  # of a pixel
HOPELESS = 0.7  # images that correlate less, once roughly aligned, are not looked at again


def are_copies(first: np.ndarray, second: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """`pixels` is the size of each pair's smaller image. One smaller than its sketch may be further off."""
    allowed = torch.tensor(MOST_MISMATCH * np.maximum(1, SIDE / np.sqrt(pixels.clip(min=1))))
    same = np.zeros(len(first), bool)
    for batch in (slice(start, start + BATCH) for start in range(0, len(first), BATCH)):
        detail, mismatch = _compare(_channels(first[batch]), _channels(second[batch]))
        same[batch] = (detail >= LEAST_DETAIL) & (mismatch <= allowed[batch])
    return same


def _compare(moving: torch.Tensor, fixed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The correlation of their detail, and how many levels of 255 apart they are in their worst patch."""
    detail, mismatch = torch.zeros(len(moving)), torch.full((len(moving),), torch.inf)
    alive, warp = _align(_grey(moving), _grey(fixed))
    if len(alive):
        (source, mask), target = _warped(_blurred(moving[alive], 3), warp), _blurred(fixed[alive], 3)
        first, second = (grey - _blurred(grey, 9) for grey in map(_grey, (source, target)))
        detail[alive] = _correlation(first, mask, second)
        slope = torch.hypot(
            *torch.gradient(_grey(target), dim=(2, 3))
        )  # an edge may be a little out of place
        light, colour = _grey(source - target) * mask, _colour_gap(source, mask, target)
        mismatch[alive] = (_blurred(light.abs() - SLIP * slope * mask, 3) + COLOUR_WEIGHT * colour).amax(
            (1, 2, 3)
        )
    return detail, mismatch


def _colour_gap(first: torch.Tensor, mask: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Coarsely, as JPEG smears colour, and allowing for the saturation that a dropped ICC profile changes."""
    ours, theirs = (_blurred((images - _grey(images)) * mask, 9) for images in (first, second))
    strengths = [colours.flatten(1).norm(dim=1) + 1e-3 for colours in (ours, theirs)]
    gain = (strengths[1] / strengths[0]).clamp(1 / MOST_SATURATION, MOST_SATURATION)
    return (ours * gain[:, None, None, None] - theirs).abs().amax(1, keepdim=True)


def _align(moving: torch.Tensor, fixed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The pairs that come to look alike, each with its stretch and shift across, and then down."""
    alive, warp = torch.arange(len(moving)), torch.zeros(len(moving), 4)
    for side, steps in STEPS:
        if not len(alive):
            break
        source, target = (
            _standard(_blurred(F.avg_pool2d(x[alive], SIDE // side), 3)) for x in (moving, fixed)
        )
        for _ in range(steps):
            warp = (warp + _correction(*_warped(source, warp), target)).clamp(-MOST_STRETCH, MOST_STRETCH)
        hopeful = _correlation(*_warped(source, warp), target) > HOPELESS
        alive, warp = alive[hopeful], warp[hopeful]
    return alive, warp


def _channels(sketches: np.ndarray) -> torch.Tensor:
    return torch.tensor(sketches).permute(0, 3, 1, 2).contiguous().float()


def _grey(images: torch.Tensor) -> torch.Tensor:
    """Luma, which a JPEG keeps best."""
    return LUMA[0] * images[:, :1] + LUMA[1] * images[:, 1:2] + LUMA[2] * images[:, 2:]


def _warped(images: torch.Tensor, warp: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The images, and which of their pixels came from well inside the originals."""
    ramp = _ramp(images.shape[-1])
    across, down = (ramp * (1 + warp[:, at, None]) + warp[:, at + 1, None] for at in (0, 2))
    grid = torch.stack(torch.broadcast_tensors(across[:, None, :], down[:, :, None]), -1)
    inside = [(places.abs() < ramp[-1]) & (ramp.abs() < ramp[-1]) for places in (across, down)]
    mask = inside[0][:, None, None, :] & inside[1][:, None, :, None]
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False), mask.float()


def _correction(warped: torch.Tensor, mask: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """A Gauss-Newton step (Lucas and Kanade 1981), which also allows for brightness and contrast."""
    ramp = _ramp(warped.shape[-1])
    down, across = torch.gradient((warped + target) / 2, spacing=2 / len(ramp), dim=(2, 3))
    effects = [across * ramp, across, down * ramp[:, None], down, warped, torch.ones_like(warped)]
    jacobian = (torch.cat(effects, 1) * mask).flatten(2)
    normal = jacobian @ jacobian.mT + 1e-2 * torch.eye(len(effects))
    return torch.linalg.solve_ex(normal, jacobian @ (target - warped).flatten(1)[..., None])[0][
        :, :4, 0
    ].nan_to_num()


def _correlation(first: torch.Tensor, mask: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    area = mask.sum((2, 3), keepdim=True).clamp_min(1)
    centred = [((x - (x * mask).sum((2, 3), keepdim=True) / area) * mask).flatten(1) for x in (first, second)]
    return F.cosine_similarity(centred[0], centred[1], eps=0.1)


def _blurred(images: torch.Tensor, width: int) -> torch.Tensor:
    """A box filter, as two small products."""
    places = torch.arange(images.shape[-1])
    box = F.normalize(((places - places[:, None]).abs() <= width // 2).float(), p=1)
    return box @ images @ box.T


def _standard(images: torch.Tensor) -> torch.Tensor:
    return (images - images.mean((2, 3), keepdim=True)) / images.std((2, 3), keepdim=True).clamp_min(0.01)


def _ramp(side: int) -> torch.Tensor:
    """The pixels' centres, between -1 and 1."""
    return (2 * torch.arange(side) + 1) / side - 1
