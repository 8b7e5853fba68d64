"""Running a bundle whose head stands on a backbone, which takes torch and the backbone's own weights."""

import numpy as np
import torch

from embedstore import Store
from embedstore.arrays import blocks_of
from embedstore.devices import resolve_device
from embedstore.store.store import Data
from transfer_engine.bundles.bundle import Bundle
from transfer_engine.training.precision import autocast, training_dtype
from turtle_engine.runs.label_tables import Prediction, label_table


class TorchRuntime:
    """From pixels to logits, for what the store is not to keep. Threads may share one."""

    def __init__(self, bundle: Bundle, device: str | None) -> None:
        self._device = resolve_device(device)
        self._network = bundle.network().requires_grad_(False).to(self._device)
        self._dtype = training_dtype(self._network, self._device)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        with autocast(self._device, self._dtype):
            return self._network(torch.from_numpy(pixels).to(self._device)).float().cpu().numpy()


@torch.no_grad()
def label_features(bundle: Bundle, data: Data, store: Store) -> Prediction:
    """The images are embedded in the bundle's own space, once."""
    head, dataset = bundle.head(), store.load(data, str(bundle.path.absolute()))
    vectors, labels, confidence = dataset.vectors(), np.empty(len(dataset), int), np.empty(len(dataset))
    for rows in blocks_of(vectors):
        best = head.logits(torch.tensor(vectors[rows])).softmax(1).max(1)
        labels[rows], confidence[rows] = best.indices.numpy(), best.values.numpy()
    table = label_table(bundle.classes, bundle.name_sources, dataset.column("key"), labels, confidence)
    return Prediction(table, dataset.failures)
