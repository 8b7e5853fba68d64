"""The student is shown the very views whose features the teacher left in the store."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from embedstore import InputError, View
from embedstore.backbones.encoder import Encoder, agree
from embedstore.backbones.names import patch_space
from embedstore.backbones.networks import load_network
from embedstore.images.preprocessing import replay
from embedstore.progress import ignore_progress
from layouts import picture
from retrieval import transfer_set
from transfer_engine.examples import feeds
from transfer_engine.examples.examples import Examples


@pytest.fixture
def pictures():
    Path("pictures").mkdir()
    for seed in range(6):
        Path(f"pictures/{seed}.png").write_bytes(picture(seed))
    return "pictures"


@pytest.mark.parametrize(("crops", "held_bytes"), [(0, 2**31), (3, 0)])
def test_the_teacher_on_the_student_s_pixels_gives_the_stored_features(
    store, pictures, tiny_vit, tiny_clip, monkeypatch, crops, held_bytes
):
    monkeypatch.setattr(feeds, "HELD_BYTES", held_bytes)
    dataset = store.embed(pictures, tiny_vit)
    if crops:
        dataset = transfer_set(
            dataset, dataset, 6, "crops", crops=crops, method="random", store=store
        ).dataset
    dataset, views = store.load(dataset, tiny_clip), feeds.training_views(4)
    examples, space = Examples(dataset, np.arange(1, len(dataset))), dataset.space()
    store.embed_views(dataset, views, examples.rows)

    recipe = space.network.preprocessing
    shown = [
        feeds.pixel_feed(examples, views, recipe, ignore_progress),
        *feeds.feature_feeds(examples, [space], views),
    ]
    teacher, chosen = (
        Encoder(load_network(space), recipe, torch.device("cpu"), 8),
        np.arange(len(examples))[::-1],
    )
    epochs = [feeds.in_turn(shown, len(views))(chosen, np.full(len(chosen), epoch)) for epoch in range(4)]
    for pixels, stored in epochs:
        assert agree(teacher(list(pixels)), stored)
    assert not agree(epochs[0][1], epochs[1][1])
    assert len({pixels[0].tobytes() for pixels, _ in epochs}) == 4


def test_a_view_of_a_view():
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(80, 80), dtype=np.uint8))
    for outer_mirror, inner_mirror in np.ndindex(2, 2):
        outer, inner = (
            View((0.5, 0.25, 1, 0.75), bool(outer_mirror)),
            View((0.1, 0.2, 0.5, 1), bool(inner_mirror)),
        )
        assert replay(image, inner.inside(outer)).tobytes() == replay(replay(image, outer), inner).tobytes()


def test_more_views_keep_the_earlier_ones():
    assert feeds.training_views(1000)[:7] == feeds.training_views(7)
    assert len({view.id for view in feeds.training_views(1000)}) == 1000


def test_a_changed_image_is_refused(store, pictures, tiny_vit):
    dataset = store.embed(pictures, tiny_vit)
    Path("pictures/2.png").write_bytes(picture(99))
    with pytest.raises(InputError, match=r"2\.png .* has changed"):
        feeds.pixel_feed(
            Examples(dataset, np.arange(6)), [View()], dataset.space().network.preprocessing, ignore_progress
        )


@pytest.mark.parametrize("model", ["tiny_vit", "tiny_clip"])
def test_patch_features_are_the_library_s_own(store, pictures, request, model):
    dataset = store.embed(pictures, request.getfixturevalue(model))
    dense = patch_space(dataset.space(), (64, 96), store.layout)
    patches = replace(dataset, spaces=(dense,))
    store.embed_views(patches, [View()])

    recipe, network = dense.network.preprocessing, load_network(dataset.space())
    pixels = torch.tensor(np.array(dataset.image(0).resize((32, 32), Image.Resampling.BICUBIC))) / 255
    images = ((pixels - torch.tensor(recipe.mean)) / torch.tensor(recipe.std)).permute(2, 0, 1)[None]
    if model == "tiny_vit":
        maps = network.forward_intermediates(images, 1, norm=True, intermediates_only=True)
    else:
        maps = network.forward_intermediates(images, 1, normalize_intermediates=True)["image_intermediates"]
    assert dense.shape[:2] == (4, 4)
    assert agree(maps[0][0].permute(1, 2, 0).flatten(0, 1).numpy(), patches.vectors()[0].reshape(16, -1))
    assert store.verify().problems == []
