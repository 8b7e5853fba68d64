"""Each quicker way to a vector, against the plain one."""

import gc
import io
import json
import weakref
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_sample_images

from embedstore import Store
from embedstore.backbones import int8, lean_vit
from embedstore.backbones.encoder import Encoder
from embedstore.extraction import lanes, tasks
from embedstore.images import device_decoding
from embedstore.images.decoding import decode_image
from layouts import picture, write_files

PHOTOGRAPHS = [Image.fromarray(pixels) for pixels in load_sample_images().images]


def cosines(first, second):
    return torch.cosine_similarity(*(torch.tensor(np.float32(rows)) for rows in (first, second)))


def jpeg(image, **options):
    image.save(data := io.BytesIO(), "JPEG", quality=92, **options)
    return data.getvalue()


@pytest.mark.parametrize("has_kernel", sorted({False, int8.HAS_KERNEL}))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_linear_is_close_for_tokens_of_any_size_whatever_the_batch(has_kernel, dtype, monkeypatch):
    monkeypatch.setattr(int8, "HAS_KERNEL", has_kernel)
    torch.manual_seed(0)
    linear, rows = torch.nn.Linear(96, 40).requires_grad_(False), torch.randn(2, 5, 96)
    rows *= torch.tensor([0, 1e-3, 1, 30, 1e3])[:, None]
    layer = int8.Int8Linear(linear, torch.device("cpu"))
    expected, found = linear(rows), layer.to(dtype)(rows.to(dtype))
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.03
    torch.testing.assert_close(layer(rows[:1, 2:3].to(dtype)), found[:1, 2:3])


def test_int8_products_do_not_saturate_where_every_factor_is_the_largest():
    linear = torch.nn.Linear(128, 2, bias=False).requires_grad_(False)
    linear.weight[0], linear.weight[1] = 1, -1
    rows = torch.tensor([[1.0], [-1.0]]).repeat(1, 128)
    torch.testing.assert_close(int8.Int8Linear(linear, torch.device("cpu"))(rows), linear(rows))


def test_fast_vectors_have_spaces_of_their_own_and_share_the_text_tower(cli, store, forward_passes, caplog):
    write_files("in", {f"{number}.jpg": jpeg(image) for number, image in enumerate(PHOTOGRAPHS)})
    assert [cli.json("embed", "in", *flag)["computed"] for flag in ([], ["--fast"], ["--fast"])] == [4, 4, 0]
    dataset = store.dataset("in")
    for model in ("clip-vit-b32", "dinov2-s"):
        agreement = cosines(dataset.vectors(model), dataset.vectors(f"{model}@fast"))
        assert 0.85 < agreement.min() <= agreement.max() < 0.9995
    assert "float32" not in caplog.text
    assert [space.name for space in store.load("dataset:in").spaces] == ["clip-vit-b32", "dinov2-s"]
    for model in ("clip-vit-b32", "clip-vit-b32@fast"):
        store.embed_texts(["a flower"], model)
    assert len(store.usage()) == 5


def test_fast_refuses_a_convolutional_network(cli, photos):
    Path("net").mkdir()
    save_file(timm.create_model("test_resnet", num_classes=0).state_dict(), "net/model.safetensors")
    Path("net/config.json").write_text(
        json.dumps({"architecture": "test_resnet", "pretrained_cfg": {"num_classes": 0}})
    )
    assert "vision transformers" in cli.refused("embed", photos, "-m", "net", "--fast")


def test_a_large_jpeg_is_decoded_small_and_keeps_its_vector(tmp_path, monkeypatch):
    tiles = np.hstack([np.vstack([PHOTOGRAPHS[(x + y) % 2] for y in range(5)]) for x in range(4)])
    sideways = Image.Exif()
    sideways[0x112] = 6
    files = {
        "sharp.jpg": jpeg(Image.fromarray(tiles)),
        "turned.jpg": jpeg(PHOTOGRAPHS[0].resize((4001, 2999)), exif=sideways),
    }
    assert decode_image(files["turned.jpg"], enough=512).size == (750, 1001)
    scaled = Store("scaled").embed(write_files("in", files))
    monkeypatch.setattr(tasks, "OVERSAMPLING", 100)
    whole = Store("whole").embed("in")
    for space in whole.spaces:
        agreement = cosines(scaled.vectors(space), whole.vectors(space))
        assert agreement.mean() >= 0.999 and agreement.min() >= 0.995


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_decoding_on_the_device_agrees_with_pillow_and_leaves_it_the_odd_files(device, tiny_vit, monkeypatch):
    files = {f"{n:03}.jpg": picture(n, size=(40 + n % 3, 50)) for n in range(600)}
    files |= {
        "300-cut.jpg": picture(0)[:700],
        "400.png": picture(1, "PNG"),
        "500-grey.jpg": jpeg(PHOTOGRAPHS[0].convert("L")),
    }
    monkeypatch.setattr(device_decoding, "DEVICE_TYPES", ())
    plain = Store("plain", device=device).embed(write_files("in", files), tiny_vit)

    monkeypatch.setattr(device_decoding, "DEVICE_TYPES", (device,))
    kept, from_bytes = [], lanes.Lanes._from_bytes
    monkeypatch.setattr(
        lanes.Lanes, "_from_bytes", lambda self, batch: kept.append(self) or from_bytes(self, batch)
    )
    quick = Store("quick", device=device, batch_size=16).embed("in", tiny_vit)
    assert len(kept) > 10 and kept[0]._decoding and kept[0]._decoding_was_tried
    assert (quick.keys, quick.failures) == (plain.keys, plain.failures) and len(plain.failures) == 1
    assert cosines(quick.vectors(), plain.vectors()).min() > 0.995


def test_a_device_decoder_that_disagrees_is_not_used(tiny_vit, monkeypatch, caplog):
    plain = Store("plain").embed(write_files("in", {f"{n}.jpg": picture(n) for n in range(400)}), tiny_vit)
    decode = device_decoding.decode
    monkeypatch.setattr(device_decoding, "DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(device_decoding, "decode", lambda *given: [255 - images for images in decode(*given)])
    assert (
        cosines(Store("quick", device="cpu").embed("in", tiny_vit).vectors(), plain.vectors()).min() > 0.999
    )
    assert "the CPU decodes them" in caplog.text


@pytest.mark.parametrize("sharpness", [0, 1, 300])
def test_plain_attention_is_torch_s_even_where_exponentials_overflow(sharpness, monkeypatch):
    monkeypatch.setattr(lean_vit, "HAS_AMX", False)
    torch.manual_seed(0)
    keys, values = torch.randn(2, 3, 2, 20, 64).bfloat16()
    queries = sharpness * keys / 8
    expected = torch.nn.functional.scaled_dot_product_attention(queries.float(), keys.float(), values.float())
    torch.testing.assert_close(lean_vit.attend(queries, keys, values).float(), expected, atol=0.03, rtol=0.01)


def test_a_model_s_memory_is_freed_when_embedding_ends(store, photos, tiny_vit, monkeypatch):
    encoders, encode = weakref.WeakSet(), Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda self, images: encoders.add(self) or encode(self, images))
    gc.disable()
    try:
        assert store.embed(photos, tiny_vit).counts.computed and not encoders
    finally:
        gc.enable()
