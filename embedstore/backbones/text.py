"""CLIP's text tower."""

from collections.abc import Iterator, Sequence

import numpy as np
import open_clip
import torch
from torch import nn

from embedstore.backbones.networks import NO_IMAGE_TOWER, loading_errors, open_clip_config, read_tensors
from embedstore.backbones.weights import weights_file
from embedstore.devices import resolve_device
from embedstore.errors import InputError
from embedstore.spaces import Space

BATCH_SIZE = 256
CACHED_WORDS = 100_000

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
        self._device = resolve_device(device)
        self._model = model = _load(space).to(self._device)
        self._positions, self._mask = model.positional_embedding.data, model.attn_mask
        self._tokenize = open_clip.SimpleTokenizer(context_length=model.context_length)

    def __call__(self, texts: Sequence[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the positions of some of `texts` and their float16 vectors, until all are done."""
        model, tokens = self._model, self._tokenize(list(texts))
        if len(self._tokenize.cache) > CACHED_WORDS:  # it would keep every word that it ever saw
            self._tokenize = open_clip.SimpleTokenizer(context_length=model.context_length)
        lengths = tokens.argmax(1) + 1  # the end-of-text token has the highest id
        for batch in lengths.argsort(stable=True).split(BATCH_SIZE):
            # Attention is causal, so padding changes nothing, yet is nine tenths of a short prompt's work.
            length = int(lengths[batch].max())
            model.positional_embedding = nn.Parameter(self._positions[:length])
            model.attn_mask = self._mask[:length, :length]
            with torch.inference_mode():
                vectors = model.encode_text(tokens[batch, :length].to(self._device))
            yield batch.numpy(), vectors.half().cpu().numpy()


def _load(space: Space) -> open_clip.CLIP:
    config = open_clip_config(space)
    text = config["text_cfg"]
    other = config.get("custom_text") or "multimodal_cfg" in config or any(map(text.get, _OTHER_TOWERS))
    if other or text.get("pool_type", "argmax") != "argmax":
        raise InputError(f"Embedstore cannot run the text tower of '{space.name}'; use a CLIP model.")
    weights = weights_file(space)
    with loading_errors(space.name):
        model = open_clip.CLIP(config["embed_dim"], NO_IMAGE_TOWER, text, space.network.quick_gelu)
        del model.visual
        model.load_state_dict(read_tensors(weights, list(model.state_dict())), assign=True)
    return model.eval()
