"""CLIP's own text transformer, in NumPy or in torch on any device."""

import json
import math
import threading
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from threadpoolctl import threadpool_limits

from embedstore.array_libraries import Array, ArrayLibrary

# All that a plain tower's config may say, with open_clip's defaults.
PLAIN_SETTINGS = {"context_length": 77, "vocab_size": 49_408, "width": 512, "heads": 8, "layers": 12}

_PARTS = ("token_embedding.", "positional_embedding", "transformer.", "ln_final.", "text_projection")
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_FEW_TOKENS = 128
_NORM_EPSILON = 1e-5
_HALF_QUICK_GELU_SLOPE = 1.702 / 2

_limiting = threading.Lock()  # the limit is the whole process's, and two at once could leave it in place


def operations_per_token(settings: dict[str, Any]) -> int:
    return 24 * settings["layers"] * settings["width"] ** 2


class PlainTower:
    def __init__(
        self, weights: Path, settings: dict[str, Any], quick_gelu: bool, library: ArrayLibrary
    ) -> None:
        self._library, self._quick_gelu = library, quick_gelu
        self._heads, self._layers = settings["heads"], settings["layers"]
        tensors, shapes = _mapped_tensors(weights), _shapes(settings)
        if any(tensors[name].shape[: len(shape)] != shape for name, shape in shapes.items()):
            raise ValueError("The weights do not have the shapes of the config.")
        self._embeddings = tensors.pop("token_embedding.weight")  # most of its rows are never read
        self._weights = {name: library.floats(tensor) for name, tensor in tensors.items()}

    def __call__(self, tokens: np.ndarray) -> np.ndarray:
        # On a busy machine, NumPy's threads wait for each other 25 times as long as small products take.
        if self._library.module is not np or tokens.size >= _FEW_TOKENS:
            return self._encode(tokens)
        with _limiting, threadpool_limits(1, "blas"):
            return self._encode(tokens)

    def _encode(self, tokens: np.ndarray) -> np.ndarray:
        library, (count, length) = self._library, tokens.shape
        states = library.floats(self._embeddings[tokens]) + self._weights["positional_embedding"][:length]
        states = states.reshape(count * length, -1)
        mask = library.floats(np.triu(np.full((length, length), -np.inf, np.float32), 1))
        for block in (f"transformer.resblocks.{number}." for number in range(self._layers)):
            attended = self._attend(
                self._linear(self._norm(states, block + "ln_1."), block + "attn.in_proj_"), mask
            )
            states += self._linear(attended, block + "attn.out_proj.")
            hidden = self._gelu(self._linear(self._norm(states, block + "ln_2."), block + "mlp.c_fc."))
            states += self._linear(hidden, block + "mlp.c_proj.")
        ends = states[library.array(np.arange(count) * length + tokens.argmax(1))]
        return library.to_numpy(self._norm(ends, "ln_final.") @ self._weights["text_projection"])

    def _linear(self, rows: Array, name: str) -> Array:
        product = rows @ self._weights[name + "weight"].T
        product += self._weights[name + "bias"]
        return product

    def _norm(self, rows: Array, name: str) -> Array:
        rows = rows - rows.mean(-1)[:, None]
        rows *= ((rows * rows).mean(-1)[:, None] + _NORM_EPSILON) ** -0.5
        rows *= self._weights[name + "weight"]
        rows += self._weights[name + "bias"]
        return rows

    def _attend(self, projected: Array, mask: Array) -> Array:
        module, head_width = self._library.module, projected.shape[1] // (3 * self._heads)
        by_head = projected.reshape(-1, len(mask), 3, self._heads, head_width).swapaxes(1, 3)
        queries, keys, values = (
            by_head[:, :, part] for part in range(3)
        )  # (texts, heads, tokens, head width)
        scores = queries @ keys.mT * head_width**-0.5 + mask
        weights = module.exp(scores - module.amax(scores, -1)[..., None])
        weights /= weights.sum(-1)[..., None]
        return (weights @ values).swapaxes(1, 2).reshape(len(projected), -1)

    def _gelu(self, rows: Array) -> Array:
        if self._quick_gelu:  # a sigmoid by way of tanh, which cannot overflow
            gate = self._library.module.tanh(rows * _HALF_QUICK_GELU_SLOPE)
        else:
            gate = self._library.erf(rows * math.sqrt(0.5))
        gate += 1
        gate *= rows
        gate *= 0.5
        return gate


def _shapes(settings: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """The leading dimensions of every tensor."""
    width = settings["width"]
    outputs = {
        "ln_1.": 1,
        "attn.in_proj_": 3,
        "attn.out_proj.": 1,
        "ln_2.": 1,
        "mlp.c_fc.": 4,
        "mlp.c_proj.": 1,
    }
    layers = {"ln_final.": width} | {
        f"transformer.resblocks.{number}.{name}": times * width
        for number in range(settings["layers"])
        for name, times in outputs.items()
    }
    return {
        "token_embedding.weight": (settings["vocab_size"], width),
        "positional_embedding": (settings["context_length"], width),
        "text_projection": (width,),
    } | {name + part: (size,) for name, size in layers.items() for part in ("weight", "bias")}


def _mapped_tensors(weights: Path) -> dict[str, np.ndarray]:
    """safetensors would copy each tensor, which takes several times as long as a short text's whole pass."""
    with safe_open(weights, "numpy"):  # it checks the header against the file
        file = np.asarray(np.memmap(weights, mode="r"))
    start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    tensors = {}
    for name, entry in json.loads(file[8:start].tobytes()).items():
        if name.startswith(_PARTS):
            values = file[start:][slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]])
            if entry["dtype"] == "BF16":  # the upper half of a float32
                values = (values.astype(np.uint32) << 16).view(np.float32)
            tensors[name] = np.require(values, requirements=["ALIGNED"]).reshape(entry["shape"])
    return tensors
