"""Running a bundle on new images. For a student, neither a backbone nor torch is loaded."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from embedstore import Dataset, InputError, Progress, Store, View
from embedstore.images.decoding import UnreadableImageError, decode_image
from embedstore.images.preprocessing import preprocess, replay
from embedstore.io import places
from embedstore.io.files import user_path
from embedstore.io.outputs import check_output_folder, output_folder
from embedstore.parallel import map_ahead, usable_cores
from embedstore.progress import OnProgress
from embedstore.sources.rows import Failure
from embedstore.sources.streaming import map_source
from embedstore.store.datasets import as_name
from embedstore.store.naming import dataset_named, looks_like_a_source
from embedstore.store.store import Data
from embedstore.views import WHOLE_IMAGE
from transfer_engine.bundles.bundle import ONNX, Bundle
from transfer_engine.bundles.runtime import Runtime
from transfer_engine.examples.masks import split_folders
from transfer_engine.examples.reading import enough_for
from transfer_engine.networks.blueprint import TunedBlueprint
from turtle_engine.runs.label_tables import Prediction, check_table_out, label_table, write_table

BATCH_PIXELS = 2**17
OUTPUT_KIND = "masks"

STAGE = "Predicting"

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


def predict(
    bundle: str | Path | Bundle, data: Data, out: str | Path | None = None, *, store: Store | None = None
) -> Prediction:
    """Labels a source or a dataset. Only a classifier on a backbone uses the store, for its features.

    A classifier's table goes to `out` (.parquet or .csv), if that is given. A segmentation model needs `out`,
    a folder for a PNG of each image; its table has `key`, `mask` (the file there) and `confidence`.
    """
    bundle, store = Bundle.open(bundle), store or Store()
    if not bundle.mask_values:
        check_table_out(out)
    elif out is None or user_path(out).suffix.lower() in (".parquet", ".csv"):
        raise InputError("This model draws a mask for each image; give --out a folder for them.")
    else:
        check_output_folder(user_path(out), OUTPUT_KIND)

    if isinstance(bundle.blueprint, TunedBlueprint) and not bundle.mask_values:
        from transfer_engine.bundles.on_backbones import label_features

        prediction = label_features(bundle, data, store)
        write_table(prediction.labels, out)
        return prediction

    skipped: list[Failure] = []
    folders = split_folders(data) if bundle.mask_values else None
    answers = _answers(Predictor(bundle, store.device), folders[0] if folders else data, store, skipped)
    if bundle.mask_values and out is not None:
        with output_folder(user_path(out), OUTPUT_KIND) as folder:
            return Prediction(_write_masks(answers, folder), skipped)
    keys, labels, confidence = zip(*((key, *answer) for key, answer in answers), strict=True)
    table = label_table(
        bundle.classes, bundle.name_sources, pa.chunked_array([keys]), np.array(labels), np.array(confidence)
    )
    write_table(table, out)
    return Prediction(table, skipped)


def _answers(
    predictor: Predictor, data: Data, store: Store, skipped: list[Failure]
) -> Iterator[tuple[str, Answer]]:
    dataset = data if isinstance(data, Dataset) else dataset_named(store.layout, data)
    if isinstance(data, str) and looks_like_a_source(data):
        dataset = None  # the files as they are now
    address, any_usable = places.absolute(str(data)) if dataset is None else dataset.name, False
    with ThreadPoolExecutor(usable_cores(), "predict") as pool:

        def run(files: Iterable[File]) -> Iterator[Answer | str]:
            for batch in map_ahead(
                pool, predictor, _batched(files, predictor.batch_size), 2 * usable_cores()
            ):
                yield from batch

        for result in (
            map_source(
                address,
                lambda files: run((partial(bytes, f), WHOLE_IMAGE) for f in files),
                STAGE,
                store.on_progress,
            )
            if dataset is None
            else _map_dataset(dataset, run, store.on_progress)
        ):
            if isinstance(result, Failure):
                skipped.append(result)
            elif isinstance(result[1], str):
                skipped.append(Failure(result[0], result[1]))
            else:
                any_usable = True
                yield result[0], result[1]
    if not any_usable:
        cause = f"{skipped[0].key}: {skipped[0].reason}" if skipped else "it holds none"
        raise InputError(f"No image in {address} is usable; {cause}.")


def _map_dataset(
    dataset: Dataset, run: Callable[[Iterable[File]], Iterator[Answer | str]], on_progress: OnProgress
) -> Iterator[tuple[str, Answer | str] | Failure]:
    yield from dataset.failures
    files = ((partial(dataset.image_bytes, row), dataset.view(row)) for row in range(len(dataset)))
    for done, result in enumerate(zip(dataset.keys, run(files), strict=True), 1):
        on_progress(Progress(STAGE, done, len(dataset)))
        yield result


def _write_masks(answers: Iterable[tuple[str, Answer]], folder: Path) -> pa.Table:
    rows: dict[str, dict[str, object]] = {}
    for key, answer in answers:
        *parents, stem = (as_name(part) for part in PurePosixPath(key).with_suffix("").parts)
        name = "/".join([*parents, f"{stem}.png"])
        if name.casefold() in rows:
            name = f"{name.removesuffix('.png')}~{len(rows)}.png"
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        assert isinstance(answer.label, bytes)
        (folder / name).write_bytes(answer.label)
        rows[name.casefold()] = {"key": key, "mask": name, "confidence": answer.confidence}
    return pa.Table.from_pylist(list(rows.values()))


def _batched(items: Iterable[File], size: int) -> Iterator[list[File]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])
