import json

import numpy as np
import open_clip
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from embedstore import InputError
from embedstore.array_libraries import ArrayLibrary
from embedstore.backbones.text import encoder
from embedstore.backbones.text.tokenizer import Tokenizer
from embedstore.backbones.vocabulary import built_in_vocabulary

TEXTS = ["a bee", "", "It's a café &amp; bar, 42 m²!", "far " * 100, "a <end_of_text> b"]


@pytest.fixture(scope="module")
def tokenizers():
    return Tokenizer(77), open_clip.SimpleTokenizer()


@given(st.lists(st.text() | st.text("abe 's<>&;#1É"), max_size=20))
@example([*TEXTS, *built_in_vocabulary(), "aaaaaaa", "cafÃ© 🐝 蜂", "<START_OF_TEXT>'LL"])
def test_tokens_are_those_of_open_clip(tokenizers, texts):
    ours, theirs = tokenizers
    assert ours(texts).tolist() == theirs(texts).tolist()


def save_clip(folder, dtype=torch.float32, quick_gelu=True, **text):
    torch.manual_seed(0)
    config = {
        "embed_dim": 24,
        "quick_gelu": quick_gelu,
        "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 64, "layers": 1},
        "text_cfg": {"width": 16, "heads": 2, "layers": 2} | text,
    }
    model = open_clip.CLIP(**config).eval().requires_grad_(False)
    for parameter in model.parameters():  # biases start at zero, which would hide a missing one
        parameter += 0.1 * torch.randn_like(parameter)
    folder.mkdir()
    save_file(model.to(dtype).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return model.float()


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"quick_gelu": False, "dtype": torch.float16}, {"dtype": torch.bfloat16}, {"ls_init_value": 0.3}],
    ids=["plain", "GELU in float16", "bfloat16", "a variant"],
)
def test_vectors_are_those_of_open_clip(store, tmp_path, tokenizers, monkeypatch, library, settings):
    if library == "numpy":
        monkeypatch.setattr(encoder, "array_library", lambda device, operations: ArrayLibrary())
    if "ls_init_value" not in settings:
        monkeypatch.setattr("embedstore.backbones.text.variants.VariantTower", None)
    monkeypatch.setattr(encoder, "CACHED_TOKENS", 50)
    expected = save_clip(tmp_path / "clip", **settings).encode_text(tokenizers[1](TEXTS))
    np.testing.assert_allclose(store.embed_texts(TEXTS, tmp_path / "clip"), expected, atol=3e-3)


def test_weights_that_lack_a_layer_are_refused(store, tmp_path):
    save_clip(tmp_path / "clip")
    tensors = load_file(weights := tmp_path / "clip" / "open_clip_model.safetensors")
    save_file({name: tensor.clone() for name, tensor in tensors.items() if name != "ln_final.bias"}, weights)
    with pytest.raises(InputError, match="Cannot load the model"):
        store.embed_texts(["a bee"], tmp_path / "clip")
