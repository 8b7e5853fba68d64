"""Labelling a source or a dataset with a bundle."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
import pyarrow as pa

from embedstore import Dataset, InputError, Progress, Store
from embedstore.io import places
from embedstore.io.files import user_path
from embedstore.io.outputs import check_output_folder, output_folder
from embedstore.parallel import batched, map_ahead, usable_cores
from embedstore.progress import OnProgress
from embedstore.sources.rows import Failure
from embedstore.sources.streaming import map_source
from embedstore.store.datasets import as_name
from embedstore.store.naming import dataset_named, looks_like_a_source
from embedstore.store.store import Data
from embedstore.views import WHOLE_IMAGE
from transfer_engine.bundles.bundle import Bundle
from transfer_engine.bundles.predictor import Answer, File, Predictor
from transfer_engine.examples.masks import split_folders
from transfer_engine.networks.blueprint import TunedBlueprint
from turtle_engine.runs.label_tables import Prediction, check_table_out, label_table, write_table

OUTPUT_KIND = "masks"
STAGE = "Predicting"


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
            for batch in map_ahead(pool, predictor, batched(files, predictor.batch_size), 2 * usable_cores()):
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
