"""A bundle's answers for a batch of image files. For a student, neither a backbone nor torch is loaded."""

import io
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from embedstore import View
from embedstore.images.decoding import UnreadableImageError, decode_image
from embedstore.images.preprocessing import preprocess, replay
from transfer_engine.bundles.bundle import ONNX, Bundle
from transfer_engine.bundles.runtime import Runtime
from transfer_engine.examples.reading import enough_for
from transfer_engine.networks.blueprint import TunedBlueprint

BATCH_PIXELS = 2**17

File = tuple[Callable[[], bytes], View]  # a way to get an image's bytes, and the view of it


class Answer(NamedTuple):
    """A class and its probability, or a PNG of classes and its pixels' mean probability."""

    label: int | bytes
    confidence: float


class Predictor:
    """Threads may share one: each call decodes and runs its own batch on one core."""

    def __init__(self, bundle: Bundle, device: str | None = None) -> None:
        self._bundle, self._recipe = bundle, bundle.blueprint.preprocessing
        self._runtime: Callable[[np.ndarray], np.ndarray]
        if isinstance(bundle.blueprint, TunedBlueprint):
            from transfer_engine.bundles.on_backbones import TorchRuntime

            self._runtime = TorchRuntime(bundle, device)
        else:
            self._runtime = Runtime(bundle.file(ONNX), threads=1)
        self.batch_size = max(1, BATCH_PIXELS // (self._recipe.size[0] * self._recipe.size[1]))

    def __call__(self, files: Sequence[File]) -> list[Answer | str]:
        """For each file an answer or the reason for none."""
        results: dict[int, Answer | str] = {}
        sizes, pixels = {}, []
        for number, (fetch, view) in enumerate(files):
            # A mask has the size of its image, which only a whole decoding tells.
            enough = None if self._bundle.mask_values else enough_for(self._recipe, view.shorter_side)
            try:
                image = replay(decode_image(fetch(), enough=enough), view)
                sizes[number] = image.size
                pixels.append(preprocess(image, self._recipe))
            except UnreadableImageError as error:
                results[number] = str(error)
        if pixels:
            logits = self._runtime(np.stack(pixels))
            best = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
            for (number, size), scores, sure in zip(sizes.items(), logits, best, strict=True):
                label = int(scores.argmax()) if scores.ndim == 1 else self._png(scores, size)
                results[number] = Answer(label, float(sure.mean()))
        return [results[number] for number in range(len(files))]

    def _png(self, logits: np.ndarray, size: tuple[int, int]) -> bytes:
        """As in scoring, it is the logits that are enlarged, which keeps edges smooth."""
        values = self._bundle.mask_values or []
        mask = np.zeros(size[::-1], np.uint8 if max(values) < 256 else np.uint16)
        best = np.full(size[::-1], -np.inf, np.float32)
        for number in np.unique(logits.argmax(0)).tolist():
            scores = np.asarray(Image.fromarray(logits[number]).resize(size, Image.Resampling.BILINEAR))
            mask[scores > best] = values[number]
            np.maximum(best, scores, out=best)
        Image.fromarray(mask).save(file := io.BytesIO(), "PNG", compress_level=3)
        return file.getvalue()
