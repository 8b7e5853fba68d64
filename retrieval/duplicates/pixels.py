"""Whether two images show the same pixels. Vectors cannot tell that from a mere likeness.

Each image is shrunk to a small grey square. One is stretched and shifted onto the other, as a crop would be,
and then their fine detail is correlated.
"""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

SIDE = 48
LAYOUT_SIDE = 12
BATCH = 256
STEPS = ((12, 4), (24, 3), (48, 2))  # the sides at which to align, coarse to fine, and the steps at each
MOST_STRETCH = 0.35
HOPELESS = 0.5  # images that correlate less, once roughly aligned, are not looked at again


def sketch(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("L").resize((SIDE, SIDE), Image.Resampling.BICUBIC))


def layouts(sketches: np.ndarray) -> np.ndarray:
    """Vectors whose cosine is the correlation of the sketches' coarse shapes."""
    coarse = F.avg_pool2d(torch.tensor(sketches).float()[:, None], SIDE // LAYOUT_SIDE).flatten(1)
    return (coarse - coarse.mean(1, keepdim=True)).numpy()


def likeness(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each pair of sketches: about 1 for copies, and 0 for images that share no detail or have none."""
    scores = np.zeros(len(first), np.float32)
    for batch in (slice(start, start + BATCH) for start in range(0, len(first), BATCH)):
        scores[batch] = _likeness(
            *(torch.tensor(sketches[batch, None]).float() for sketches in (first, second))
        )
    return scores


def _likeness(moving: torch.Tensor, fixed: torch.Tensor) -> torch.Tensor:
    scores, alive = torch.zeros(len(moving)), torch.arange(len(moving))
    warp = torch.zeros(len(moving), 4)  # stretch and shift across, then down
    for side, steps in STEPS:
        source, target = (
            _standard(_blurred(F.avg_pool2d(x[alive], SIDE // side), 3)) for x in (moving, fixed)
        )
        for _ in range(steps):
            warp = (warp + _correction(*_warped(source, warp), target)).clamp(-MOST_STRETCH, MOST_STRETCH)
        hopeful = _correlation(*_warped(source, warp), target) > HOPELESS
        alive, warp = alive[hopeful], warp[hopeful]
        if not len(alive):
            return scores
    source, target = (_blurred(x[alive], 3) - _blurred(x[alive], 9) for x in (moving, fixed))
    scores[alive] = _correlation(*_warped(source, warp), target)
    return scores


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
