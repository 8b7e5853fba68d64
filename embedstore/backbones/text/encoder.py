"""From texts to the vectors of a CLIP model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from safetensors import SafetensorError

from embedstore.array_libraries import ArrayLibrary, array_library
from embedstore.backbones.open_clip_files import open_clip_config
from embedstore.backbones.text.tokenizer import Tokenizer
from embedstore.backbones.text.tower import PLAIN_SETTINGS, PlainTower, operations_per_token
from embedstore.backbones.weights import weights_file
from embedstore.errors import InputError
from embedstore.spaces import Space

BATCH_SIZE = 256
CACHED_TOKENS = 1024  # on a CPU, a larger batch falls out of the cache

# Towers with any of these need a tokenizer or a class that only other packages have.
_OTHER_TOWERS = (
    "hf_model_name",
    "hf_tokenizer_name",
    "tokenizer_kwargs",
    "no_causal_mask",
    "embed_cls",
    "text_arch",
)


class TextEncoder:
    """For one thread at a time."""

    def __init__(self, space: Space, device: str | None) -> None:
        self._space, self._device = space, device
        self._config, self._weights = _checked_config(space), weights_file(space)
        self._settings = PLAIN_SETTINGS | self._config["text_cfg"]
        self._tokenize = Tokenizer(self._settings["context_length"])
        self._tower: Callable[[np.ndarray], np.ndarray] | None = None

    def __call__(self, texts: Sequence[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the positions of some of `texts` and their float16 vectors, until all are done."""
        tokens = self._tokenize(texts)
        lengths = tokens.argmax(1) + 1  # the end-of-text token has the highest id
        library = array_library(self._device, int(lengths.sum()) * operations_per_token(self._settings))
        waiting = np.argsort(-lengths, stable=True)
        self._tower = self._tower or self._load(library)
        while len(waiting):
            # Attention is causal, so padding changes nothing, yet is nine tenths of a short prompt's work.
            length = int(lengths[waiting[0]])
            size = max(1, CACHED_TOKENS // length) if library.is_cpu else BATCH_SIZE
            batch, waiting = np.split(waiting, [size])
            with np.errstate(all="ignore"):  # the caller reports vectors that are not finite
                vectors = self._tower(tokens[batch, :length]).astype(np.float16)
            yield batch, vectors

    def _load(self, library: ArrayLibrary) -> Callable[[np.ndarray], np.ndarray]:
        quick_gelu = self._space.network.quick_gelu
        if self._settings.keys() == PLAIN_SETTINGS.keys():
            # Weights that do not fit are left to open_clip, which says what is wrong with them.
            with suppress(SafetensorError, KeyError, ValueError):
                return PlainTower(self._weights, self._settings, quick_gelu, library)
        from embedstore.backbones.text.variants import VariantTower

        return VariantTower(self._space, self._weights, self._config, self._device)


def _checked_config(space: Space) -> dict[str, Any]:
    config = open_clip_config(space)
    text = config["text_cfg"]
    other = config.get("custom_text") or "multimodal_cfg" in config or any(map(text.get, _OTHER_TOWERS))
    if other or text.get("pool_type", "argmax") != "argmax":
        raise InputError(f"Embedstore cannot run the text tower of '{space.name}'; use a CLIP model.")
    return config
