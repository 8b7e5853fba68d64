"""The measurements. Each takes a batch and gives a row for each image.

`attention` is (images, heads, patches, patches), and `patches` is (images, patches, width).
"""

import math

import torch
import torch.nn.functional as F


def among_patches(attention: torch.Tensor, prefix: int) -> torch.Tensor:
    """Without the class and register tokens, and with rows that sum to one again."""
    kept = attention[..., prefix:, prefix:] + 1e-8
    return kept.div_(kept.sum(-1, keepdim=True))


def attention_distance(attention: torch.Tensor, grid: tuple[int, int], patch_side: float) -> torch.Tensor:
    """How far a query looks, in pixels."""
    places = torch.cartesian_prod(*(torch.arange(side, device=attention.device) for side in grid)).float()
    distances = (places[:, None] - places).norm(dim=-1)
    return patch_side * (attention.mean(1) * distances).sum(-1).mean(-1)


def mutual_information(attention: torch.Tensor) -> torch.Tensor:
    """Normalised: 0 if all queries look at the same places, and 1 if each looks at one of its own."""
    overall = torch.special.entr(attention.mean(-2)).sum(-1)
    of_a_query = -(attention * attention.clamp_min(1e-30).log()).sum(-1).mean(-1)
    scale = (math.log(attention.shape[-1]) * overall).sqrt()
    return torch.where(scale > 1e-6, (overall - of_a_query) / scale, 0).mean(1)


def mean_pair_cosine(vectors: torch.Tensor) -> torch.Tensor:
    """Over the distinct pairs along the last axis but one. One vector alone gives 1."""
    count, units = vectors.shape[-2], F.normalize(vectors, dim=-1)
    if count == 1:
        return vectors.new_ones(vectors.shape[:-2])
    return (units.sum(-2).square().sum(-1) - units.square().sum((-2, -1))) / (count * (count - 1))


def fourier_curve(patches: torch.Tensor, grid: tuple[int, int]) -> torch.Tensor:
    """Log amplitude along the diagonal of the spectrum, less that at frequency zero."""
    spectrum = torch.fft.fft2(patches.unflatten(1, grid), dim=(1, 2))
    bins = torch.arange(math.ceil(min(grid) / 2), device=patches.device)
    curve = (spectrum[:, bins, bins].abs() + 1e-6).log().mean(-1)
    return curve - curve[:, :1]


def log_spectrum(samples: torch.Tensor) -> torch.Tensor:
    """The log singular values of the covariance of (..., samples, width), less the largest."""
    count, width = samples.shape[-2:]
    values = torch.linalg.svdvals(samples - samples.mean(-2, keepdim=True))[..., : min(width, count - 1)]
    logs = 2 * values.clamp_min(1e-12).log()
    return logs - logs[..., :1]


def band_noise(
    shape: tuple[int, ...], band: tuple[float, float], size: float, generator: torch.Generator
) -> torch.Tensor:
    """Noise of ±`size` on (..., height, width), cut to a square ring of frequencies, given as shares of π."""
    noise = size * (2.0 * torch.randint(2, shape, generator=generator) - 1)
    down, across = (2 * torch.fft.fftfreq(side).abs() for side in shape[-2:])
    frequency = torch.maximum(down[:, None], across)
    return torch.fft.ifft2(torch.fft.fft2(noise) * ((band[0] <= frequency) & (frequency <= band[1]))).real
