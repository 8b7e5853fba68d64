"""Writing a network as ONNX, checking the file against it, and timing it."""

import copy
import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from timm.utils import reparameterize_model

from embedstore import EmbedstoreError
from embedstore.parallel import usable_cores
from transfer_engine.bundles.runtime import INPUT, OUTPUT, Runtime
from transfer_engine.networks.blueprint import Blueprint
from transfer_engine.networks.network import Network

TOLERANCE = 1e-3  # as a share of the largest logit
TIMING_SECONDS = 0.3
TIMED_PIXELS = 2**18


def export_onnx(network: Network, pixels: np.ndarray, file: Path) -> float:
    """Returns the largest difference between the file's logits and the network's, on these images."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    network = copy.deepcopy(network).to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    cure = "choose another --student" if isinstance(network.blueprint, Blueprint) else "leave out --onnx"
    try:
        with _quietly():
            program = torch.onnx.export(
                reparameterize_model(network).eval(),  # FastViT's parallel branches become one
                (torch.zeros(2, *pixels.shape[1:], dtype=torch.uint8),),
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_shapes=({0: "images"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise EmbedstoreError(
            f"{network.blueprint.architecture} cannot be exported to ONNX ({type(error).__name__}); {cure}."
        ) from error
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # the exporter notes the paths of source files
    program.save(file, external_data=False)

    runtime, worst = Runtime(file), 0.0
    for batch in (pixels[:1], pixels[np.arange(max(3, len(pixels))) % len(pixels)]):
        with torch.no_grad():
            expected = network(torch.from_numpy(batch)).numpy()
        difference = float(np.abs(runtime(batch) - expected).max())
        if not difference <= TOLERANCE * max(1.0, np.abs(expected).max()):
            raise EmbedstoreError(
                f"The ONNX file's logits differ from the network's by {difference:.3g}; {cure}."
            )
        worst = max(worst, difference)
    return worst


def measure_speed(file: Path, pixels: np.ndarray) -> dict[str, float]:
    """On this machine's CPU, without decoding."""
    runtime, count = Runtime(file), max(1, TIMED_PIXELS // pixels[0, ..., 0].size)

    def median_seconds(batch: np.ndarray) -> float:
        clock = [time.perf_counter()]
        while len(clock) < 4 or clock[-1] - clock[0] < TIMING_SECONDS:
            runtime(batch)
            clock.append(time.perf_counter())
        return float(np.median(np.diff(clock)))

    return {
        "latency_ms": 1000 * median_seconds(pixels[:1]),
        "images_per_second": count / median_seconds(pixels[np.arange(count) % len(pixels)]),
        "cores": usable_cores(),
    }


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns about its own internals. The check against the network says what matters."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
