"""All the measurements of one model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from embedstore import Progress, Space, Store
from embedstore.arrays import unit_length
from embedstore.backbones.encoder import TunedEncoder
from embedstore.backbones.networks import load_network
from embedstore.devices import fastest_dtype, resolve_device
from transfer_engine.diagnostics import measures
from transfer_engine.diagnostics.probes import CrossValidated, shape_bias, standardised_probe
from transfer_engine.diagnostics.tracing import BATCH, Trace, Tracer
from transfer_engine.examples.classes import class_numbers
from transfer_engine.examples.examples import Examples
from transfer_engine.examples.reading import read_whole

NOISE_BANDS, NOISE_IMAGES = 6, 128
NOISE_SIZE = 0.15 * 255
BY_DEPTH = ("distance", "information", "head_similarity", "depth_similarity", "token_similarity")

Curve = list[tuple[float, float]]


@dataclass(frozen=True)
class Findings:
    """`curves` are by the names in docs/diagnostics.md. `hits` says which images each probe got right.

    It is keyed by what `--model` would call that probe's features. `maps` are by depth.
    """

    space: Space
    curves: dict[str, Curve]
    hits: dict[str, np.ndarray]
    shape_bias: float | None
    maps: dict[int, np.ndarray]


@dataclass(frozen=True)
class Conflicts:
    examples: Examples
    cues: np.ndarray


def examine(
    space: Space, examples: Examples, conflicts: Conflicts | None, seed: int, store: Store
) -> Findings:
    device, recipe = resolve_device(store.device), space.network.preprocessing
    pixels = read_whole(examples, recipe)
    tracer = Tracer(space, device)
    for start in range(0, len(pixels), BATCH):
        tracer.add(pixels[start : start + BATCH])
        store.on_progress(Progress(f"Tracing {space.name}", min(start + BATCH, len(pixels)), len(pixels)))
    trace = tracer.result()
    del tracer  # one copy of a large model at a time

    encode = TunedEncoder(partial(load_network, space), recipe, device, fastest_dtype(device), 4 * BATCH)
    clean, curves, hits = encode(list(pixels)), _curves(trace), {}
    noisy = _under_noise(pixels[:NOISE_IMAGES], encode, seed, space, store)
    curves["noise_cosine"] = [
        (f, float(np.vecdot(unit_length(rows), unit_length(clean[: len(rows)])).mean())) for f, rows in noisy
    ]
    bias = None
    if examples.truth is not None:
        labels = class_numbers(examples)
        probe = CrossValidated(clean, labels)
        hits[space.name] = right = probe.hits(clean)
        curves["noise_drop"] = [
            (f, float(right[: len(rows)].mean() - probe.hits(rows).mean())) for f, rows in noisy
        ]
        for pooling in ("cls", "mean"):
            for depth, rows in trace.values.get(pooling, {}).items():
                hits[f"{space.name}@layer={depth},pool={pooling}"] = right = CrossValidated(
                    rows, labels
                ).hits(rows)
                curves.setdefault(f"probe_{pooling}", []).append((depth, float(right.mean())))
                store.on_progress(
                    Progress(f"Probing {space.name}, {pooling}", depth, len(trace.values[pooling]))
                )
        if conflicts is not None:
            answers = standardised_probe(clean, labels)(encode(list(read_whole(conflicts.examples, recipe))))
            bias = shape_bias(answers, conflicts.cues)
    return Findings(space, curves, hits, bias, trace.values["maps"])


def _curves(trace: Trace) -> dict[str, Curve]:
    across_images = {
        d: measures.log_spectrum(torch.from_numpy(rows)).numpy()
        for d, rows in trace.values["mean_patch"].items()
    }
    spectra = {"token_spectrum": trace.means("token_spectrum"), "image_spectrum": across_images}
    fourier, last = trace.means("fourier"), max(across_images)
    curves = {name: _curve(trace.means(name).items()) for name in BY_DEPTH}
    curves["fourier"] = _curve((depth, curve[-1]) for depth, curve in fourier.items())
    curves["fourier_last"] = _curve(enumerate(fourier[last]))
    for name, by_depth in spectra.items():
        curves[name] = _curve((depth, logs.mean()) for depth, logs in by_depth.items())
        curves[f"{name}_last"] = _curve(enumerate(by_depth[last], 1))
    return curves


def _curve(points: Iterable[tuple[int, np.ndarray]]) -> Curve:
    return [(x, float(y)) for x, y in points]


def _under_noise(
    pixels: np.ndarray, encode: TunedEncoder, seed: int, space: Space, store: Store
) -> Sequence[tuple[float, np.ndarray]]:
    """Each band's middle frequency, with the images' vectors under noise of that band."""
    generator, images, noisy = (
        torch.Generator().manual_seed(seed),
        torch.from_numpy(pixels).movedim(-1, 1),
        [],
    )
    for number in range(NOISE_BANDS):
        band = number / NOISE_BANDS, (number + 1) / NOISE_BANDS
        altered = (image + measures.band_noise(image.shape, band, NOISE_SIZE, generator) for image in images)
        noisy.append(
            (sum(band) / 2, encode([a.round().clamp(0, 255).byte().movedim(0, -1).numpy() for a in altered]))
        )
        store.on_progress(Progress(f"Adding noise for {space.name}", number + 1, NOISE_BANDS))
    return noisy
