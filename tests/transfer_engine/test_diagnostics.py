import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from embedstore import InputError
from embedstore.backbones.encoder import agree
from embedstore.backbones.networks import load_network
from embedstore.images.preprocessing import preprocess
from transfer_engine.diagnostics import measures
from transfer_engine.diagnostics.diagnose import advise
from transfer_engine.diagnostics.probes import CrossValidated, cues_of, shape_bias
from transfer_engine.diagnostics.tracing import Tracer


def test_attention_by_hand():
    identity = torch.eye(4)[None, None]
    assert measures.attention_distance(identity, (2, 2), 16) == 0
    assert measures.mutual_information(identity).item() == pytest.approx(1)
    for rows in (torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.eye(4)[0]):
        assert measures.mutual_information(rows.expand(1, 1, 4, 4)).item() == pytest.approx(0, abs=1e-6)
    for side, expected in ((2, 0.8536 * 16), (14, 116.49)):
        uniform = measures.among_patches(torch.ones(1, 2, side**2 + 1, side**2 + 1), prefix=1)
        assert measures.attention_distance(uniform, (side, side), 16).item() == pytest.approx(
            expected, abs=0.01
        )


def test_fourier_curves():
    noise, impulse = (
        torch.randn(64, 64, 200, generator=torch.Generator().manual_seed(0)),
        torch.zeros(1, 64, 3),
    )
    impulse[:, 9] = 1
    assert measures.fourier_curve(impulse, (8, 8)).abs().max() < 1e-5
    assert measures.fourier_curve(torch.ones(1, 64, 3), (8, 8))[0, -1] < -10
    curve = measures.fourier_curve(noise, (8, 8))
    assert curve[:, -1].mean().item() == pytest.approx(math.log(2) / 2, abs=0.03)
    torch.testing.assert_close(measures.fourier_curve(noise.roll(16, 1), (8, 8)), curve, atol=1e-3, rtol=0)


def test_similarities_spectra_and_noise():
    generator = torch.Generator().manual_seed(0)
    assert measures.mean_pair_cosine(torch.ones(5, 3)).item() == pytest.approx(1)
    assert measures.mean_pair_cosine(torch.eye(3)) == 0
    logs = measures.log_spectrum(
        torch.randn(20, 3, generator=generator) @ torch.randn(3, 30, generator=generator)
    )
    assert len(logs) == 19 and (logs > -15).sum() == 3
    spectrum = torch.fft.fft2(measures.band_noise((16, 16), (0.25, 0.5), 1, generator)).abs()
    bins = torch.fft.fftfreq(16, 1 / 16).abs()
    ring = torch.maximum(bins[:, None], bins)
    assert spectrum[(ring < 2) | (ring > 4)].max() < 1e-4 < spectrum[(ring >= 2) & (ring <= 4)].mean()


def test_a_probe_cannot_learn_noise():
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(200, 300)), rng.integers(2, size=200)
    assert CrossValidated(features, labels).hits(features).mean() < 0.62


def test_shape_bias_ignores_other_answers_and_agreeing_cues():
    cues = cues_of(
        ["x/Cat3-t-shirt1.png", "t-shirt-cat_2.png", "cat-b52.png", "cat1-cat2.png", "b521-cat.png"],
        ["cat", "t-shirt", "b52", "b521"],
    )
    assert cues.tolist() == [[0, 1], [1, 0], [0, 2], [0, 0], [3, 0]]
    assert shape_bias(np.array([0, 0, 0, 0, 1]), cues) == pytest.approx(2 / 3)
    with pytest.raises(InputError, match="SHAPE-TEXTURE"):
        cues_of(["cat-dog.png"], ["cat", "t-shirt"])


@pytest.mark.parametrize(("right", "recommended"), [(83, "m"), (90, "m@layer=1,pool=mean")])
def test_a_layer_is_advised_only_if_it_is_clearly_better(right, recommended):
    hits = {"m": np.arange(100) < 80, "m@layer=1,pool=mean": np.arange(100) < right}
    assert advise([SimpleNamespace(space=SimpleNamespace(name="m"), hits=hits)])[0] == recommended


@pytest.mark.parametrize("model", ["tiny_vit", "tiny_clip"])
def test_a_layer_s_space_holds_what_was_probed_and_what_the_library_computes(store, photos, request, model):
    folder = request.getfixturevalue(model)
    dataset = store.embed(
        photos / "red", [folder, f"{folder}@layer=1,pool=mean", f"{folder}@pool=cls,layer=2"]
    )
    space, first, second = dataset.spaces
    assert not first.has_text_tower and second.name == f"{folder}@layer=2,pool=cls"
    recipe, tracer = space.network.preprocessing, Tracer(space, torch.device("cpu"))
    tracer.add(pixels := np.stack([preprocess(dataset.image(row), recipe) for row in range(12)]))
    traced = tracer.result().values
    assert agree(traced["mean"][1], dataset.vectors(first)[:]) and agree(
        traced["cls"][2], dataset.vectors(second)[:]
    )

    images = ((torch.tensor(pixels) / 255 - torch.tensor(recipe.mean)) / torch.tensor(recipe.std)).permute(
        0, 3, 1, 2
    )
    found = load_network(space).forward_intermediates(images, [0])
    maps = found[1] if model == "tiny_vit" else found["image_intermediates"]
    np.testing.assert_allclose(traced["mean_patch"][1], maps[0].mean((2, 3)), atol=1e-4)


def test_the_command_ends_in_advice_that_can_be_used(cli, photos, paint, tiny_vit, tiny_clip, browser):
    for name, colour in {"red1-blue1": "red", "green1-blue2": "green", "red2-green1": "green"}.items():
        paint(f"conflicts/{name}.png", colour, 77)
    result = cli.json("diagnose", "photos", "-m", tiny_vit, "-m", tiny_clip, "--cue-conflict", "conflicts")
    assert [(model["accuracy"], model["shape_bias"]) for model in result["models"].values()] == [
        (1, pytest.approx(2 / 3))
    ] * 2
    assert cli.json("embed", "photos", "--model", result["recommended"])["images"] == 36
    page = browser.new_page()
    page.goto(Path("diagnosis/report.html").absolute().as_uri())
    assert (page.locator("svg").count(), page.locator("polyline").count(), page.locator("img").count()) == (
        15,
        30,
        18,
    )

    assert cli.json("diagnose", "photos/red", "-m", tiny_vit)["recommended"] is None
    assert "no layer 3" in cli.refused("embed", "photos", "-m", f"{tiny_vit}@layer=3")
    assert "pool=cls" in cli.refused("embed", "photos", "-m", f"{tiny_vit}@pool=max")
    assert "not a whole model" in cli.refused("diagnose", "photos", "-m", f"{tiny_vit}@layer=1")
