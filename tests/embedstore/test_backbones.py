"""The default models and ResNet-18 are downloaded and run; the rest of the catalogue is checked in shape."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import open_clip
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_sample_images

from embedstore import EmbedstoreError, InputError, Store
from embedstore.backbones.catalogue import catalogue
from embedstore.backbones.encoder import Encoder, TunedEncoder
from embedstore.backbones.lean_vit import LeanBlock, make_lean
from embedstore.backbones.networks import build_network
from embedstore.extraction import lanes
from embedstore.spaces import Preprocessing

CLIP = "hf-hub:timm/vit_base_patch32_clip_224.openai"
CPU = torch.device("cpu")
TINY = Preprocessing((4, 4), (4, 4), (0.5,) * 3, (0.5,) * 3)
PIXELS = list(np.random.default_rng(0).integers(0, 256, (21, 4, 4, 3), np.uint8))


@pytest.fixture
def photographs(tmp_path):
    china, flower = map(Image.fromarray, load_sample_images().images)
    (tmp_path / "real").mkdir()
    for number, image in enumerate(
        [china, flower.crop((200, 0, 451, 427)), china.resize((67, 31)), Image.new("RGB", (9, 9), "white")]
    ):
        image.save(tmp_path / "real" / f"{number}.png")
    return tmp_path / "real"


def usual_way(name):
    """The network and transform that each library's own instructions give."""
    if name == "clip-vit-b32":
        model, transform = open_clip.create_model_from_pretrained(CLIP)
        return model.visual, transform
    if name == "dinov2-s":
        model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224)
        return model, timm.data.create_transform(224, crop_pct=0.875, interpolation="bicubic")
    model = timm.create_model(name.removeprefix("timm:"), pretrained=True, num_classes=0)
    return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def cosines(first, second):
    return torch.cosine_similarity(*(torch.tensor(np.asarray(rows, np.float32)) for rows in (first, second)))


@pytest.mark.parametrize("name", ["clip-vit-b32", "dinov2-s", "timm:resnet18.a1_in1k"])
def test_real_weights_give_the_libraries_vectors_in_each_precision(
    name, tmp_path, photographs, monkeypatch, caplog
):
    model, transform = usual_way(name)
    with torch.inference_mode():
        expected = model.eval()(
            torch.stack([transform(Image.open(p)) for p in sorted(photographs.iterdir())])
        )

    def embedded(dtype):
        monkeypatch.setattr(lanes, "fastest_dtype", lambda device: dtype)
        return Store(tmp_path / str(dtype), device="cpu", batch_size=2).embed(photographs, name).vectors()

    exact = np.float32(embedded(torch.float32))
    assert cosines(exact, expected).min() > 0.9998
    np.testing.assert_allclose(np.linalg.norm(exact, axis=1), expected.norm(dim=1), rtol=0.005)
    half = cosines(embedded(torch.bfloat16), expected)
    assert half.mean() >= 0.999 and half.min() >= 0.995
    assert "resnet" in name or "float32" not in caplog.text


def test_an_open_clip_name_gets_the_activation_of_its_weights(store):
    by_name, catalogued = store.spaces_of(["open_clip:ViT-B-32/openai"]) + store.spaces_of(["clip-vit-b32"])
    assert by_name.network.quick_gelu
    assert (by_name.shape, by_name.network.preprocessing) == (
        catalogued.shape,
        catalogued.network.preprocessing,
    )


def test_text_vectors_are_open_clip_s_and_are_cached(store, tiny_clip, monkeypatch):
    texts = ["a cat", "a much longer sentence about a dog on a beach", "a cat", "猫" * 200]
    model = open_clip.create_model(f"local-dir:{tiny_clip}", require_pretrained=True).eval()
    with torch.inference_mode():
        expected = model.encode_text(open_clip.tokenize(texts))
    assert cosines(store.embed_texts(texts[:3], tiny_clip), expected[:3]).min() > 0.9999
    assert cosines(store.embed_texts(texts, tiny_clip), expected).min() > 0.9999
    monkeypatch.setitem(sys.modules, "embedstore.backbones.text", None)
    assert cosines(store.embed_texts(texts, tiny_clip), expected).min() > 0.9999


@pytest.mark.parametrize("entry", catalogue().values(), ids=lambda entry: entry.name)
def test_catalogue_agrees_with_the_libraries(entry):
    space = entry.space(entry.revision or "main")
    with torch.device("meta"):  # shapes without gigabytes
        output = make_lean(build_network(space, None))(torch.empty(2, 3, entry.size, entry.size))
    assert output.shape == (2, entry.width)
    if entry.library == "open_clip":
        record = open_clip.get_pretrained_cfg(
            entry.architecture, {"clip": "openai", "siglip": "webli"}[entry.family]
        )
        assert record["hf_hub"] == f"{entry.repository}/"
        assert record.get("quick_gelu", False) == entry.quick_gelu
        assert (record["resize_mode"] == "squash") == (entry.fit == "squash")
        assert open_clip.get_model_config(entry.architecture)["vision_cfg"]["image_size"] == entry.size
    else:
        record = timm.get_pretrained_cfg(entry.architecture).to_dict()
        assert record["hf_hub_id"] == entry.repository
    assert (list(record["mean"]), list(record["std"])) == (entry.mean, entry.std)


@pytest.mark.parametrize(
    ("architecture", "options", "swapped"),
    [
        ("vit_giant_patch14_dinov2", {}, True),
        ("vit_small_patch14_reg4_dinov2", {}, True),
        ("vit_base_patch16_siglip_224", {}, True),
        ("vit_tiny_patch16_224", {"global_pool": "avg"}, True),
        ("vit_tiny_patch16_224", {"qk_norm": True}, False),
    ],
)
def test_lean_blocks_compute_what_timm_s_do(architecture, options, swapped):
    torch.manual_seed(0)
    shape = {
        "img_size": 56,
        "embed_dim": 48,
        "depth": 2,
        "num_heads": 3,
        "init_values": 0.5,
        "num_classes": 0,
    }
    network, images = timm.create_model(architecture, **shape | options).eval(), torch.randn(3, 3, 56, 56)
    with torch.inference_mode():
        expected = network(images)
        torch.testing.assert_close(make_lean(network)(images), expected)
    assert any(isinstance(module, LeanBlock) for module in network.modules()) == swapped


class Cramped(torch.nn.Flatten):
    def __init__(self, room):
        super().__init__()
        self.room = room

    def forward(self, images):
        if len(images) > self.room:
            raise torch.OutOfMemoryError
        return super().forward(images)


def test_the_batch_backs_off_when_memory_runs_out():
    encoder = Encoder(Cramped(5), TINY, CPU, max_batch=16)
    np.testing.assert_array_equal(encoder(PIXELS), Encoder(Cramped(99), TINY, CPU, max_batch=99)(PIXELS))
    assert encoder.max_batch == 4
    with pytest.raises(EmbedstoreError, match="does not fit"):
        Encoder(Cramped(0), TINY, CPU, max_batch=16)(PIXELS)


def test_a_network_that_suffers_in_half_precision_stays_in_float32():
    class Delicate(torch.nn.Flatten):
        def forward(self, images):
            return super().forward(images) + 100 - 100

    for network, dtype in ((torch.nn.Flatten, torch.bfloat16), (Delicate, torch.float32)):
        encoder = TunedEncoder(network, TINY, CPU, torch.bfloat16, max_batch=8)
        assert cosines(encoder(PIXELS), Encoder(network(), TINY, CPU, 8)(PIXELS)).min() > 0.9999
        assert encoder.dtype == dtype


def test_an_image_that_overflows_in_half_precision_is_redone_in_float32():
    class Loud(torch.nn.Flatten):
        def forward(self, images):
            rows = super().forward(images)
            return rows * (rows.mean(1, keepdim=True).exp() ** 12 / 1e5)

    images = [*PIXELS, np.full((4, 4, 3), 255, np.uint8)]
    encoder = TunedEncoder(Loud, TINY, CPU, torch.float16, max_batch=8)
    assert encoder(images)[-1] == pytest.approx(np.exp(12) / 1e5, rel=0.01)
    assert encoder.dtype == torch.float16


@pytest.mark.parametrize("model", ["tiny_vit", "tiny_clip"])
@pytest.mark.parametrize("fault", ["absent", "cut short", "a tensor short"])
def test_missing_weights_are_an_error_never_a_random_model(store, photos, request, model, fault):
    folder = Path(shutil.copytree(request.getfixturevalue(model), "model"))
    weights = next(folder.glob("*.safetensors"))
    if fault == "absent":
        weights.unlink()
    elif fault == "cut short":
        weights.write_bytes(weights.read_bytes()[:5000])
    else:
        kept = {
            k: v.clone()
            for k, v in load_file(weights).items()
            if not k.endswith(("ln_post.bias", "cls_token"))
        }
        save_file(kept, weights)
    with pytest.raises(InputError, match="weights"):
        store.embed(photos, folder)
    assert store.usage() == []


def test_offline_without_weights_says_what_to_do(photos, tmp_path):
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "cli", "embed", photos]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 2
    assert "copy the hub's cache" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.gpu
def test_gpu_vectors_match_the_cpu_s(tmp_path, photos, tiny_vit, tiny_clip):
    models = [tiny_vit, tiny_clip]
    on_cpu, on_gpu = (
        Store(tmp_path / d, device=d, batch_size=4).embed(photos, models) for d in ("cpu", "cuda")
    )
    for model in models:
        assert cosines(on_cpu.vectors(model), on_gpu.vectors(model)).min() >= 0.999


@pytest.mark.gpu
def test_the_batch_backs_off_on_a_real_gpu():
    class Greedy(torch.nn.Flatten):
        def forward(self, images):
            fifth = torch.cuda.get_device_properties(images.device).total_memory // 5
            torch.empty((len(images), fifth), dtype=torch.uint8, device=images.device)
            return super().forward(images)

    encoder = Encoder(Greedy(), TINY, torch.device("cuda"), max_batch=16)
    assert len(encoder(PIXELS)) == len(PIXELS) and encoder.max_batch <= 4


@pytest.mark.gpu
def test_gpu_text_vectors_match_the_cpu_s(tmp_path, tiny_clip):
    on_cpu, on_gpu = (
        Store(tmp_path / d, device=d).embed_texts(["a cat", "two dogs"], tiny_clip) for d in ("cpu", "cuda")
    )
    assert cosines(on_cpu, on_gpu).min() >= 0.999
