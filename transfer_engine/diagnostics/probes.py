"""Linear probes that are scored only on images they were not fitted to, and the shape bias of one."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np

from embedstore import InputError
from turtle_engine.probe import Probe, fit_probe

FOLDS = 4


def standardised_probe(features: np.ndarray, labels: np.ndarray) -> Probe:
    features = features.astype(np.float32)
    return fit_probe(features, labels, 1 / features.std(0).clip(min=1e-6))


class CrossValidated:
    def __init__(self, features: np.ndarray, labels: np.ndarray) -> None:
        self._labels = labels
        self._folds = np.argsort(np.argsort(labels, kind="stable")) % FOLDS  # each class is dealt round
        self._probes = [
            standardised_probe(features[self._folds != n], labels[self._folds != n]) for n in range(FOLDS)
        ]

    def hits(self, features: np.ndarray) -> np.ndarray:
        """Which are labelled rightly, of the first so many images, as they are or altered."""
        folds, hits = self._folds[: len(features)], np.zeros(len(features), bool)
        for number, probe in enumerate(self._probes):
            hits[folds == number] = (
                probe(features[folds == number]) == self._labels[: len(features)][folds == number]
            )
        return hits


def cues_of(keys: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """(images, 2): the class of the shape and of the texture, from file names such as cat3-elephant1.png."""
    numbers = {name.casefold(): number for number, name in enumerate(names)}

    def class_of(text: str) -> int | None:
        return numbers.get(text, numbers.get(re.sub(r"[_ ]?\d+$", "", text)))

    def cues(key: str) -> tuple[int, int]:
        stem = PurePosixPath(key).stem.casefold()
        for dash in re.finditer("-", stem):
            shape, texture = class_of(stem[: dash.start()]), class_of(stem[dash.end() :])
            if shape is not None and texture is not None:
                return shape, texture
        raise InputError(
            f"{key} is not named SHAPE-TEXTURE after two of the classes, as in {names[0]}1-{names[1]}2.png."
        )

    return np.array(list(map(cues, keys)))


def shape_bias(answers: np.ndarray, cues: np.ndarray) -> float | None:
    """The share that follows the shape, of the answers that follow either cue. None if none does."""
    by_shape, by_texture = (answers[:, None] == cues)[cues[:, 0] != cues[:, 1]].sum(0)
    return float(by_shape / (by_shape + by_texture)) if by_shape + by_texture else None
