"""`adapt` and `pretrain`, through the commands."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from transfer_engine import Bundle, TuneRecipe, tune


@pytest.fixture
def dim(task):
    """The photos and the test images, at dusk."""
    for name in ("photos", "test"):
        for file in Path(name).rglob("*.png"):
            (darker := Path(f"dim-{file}")).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.asarray(Image.open(file)) // 2).save(darker)


@pytest.fixture
def source(task, tiny_vit, tiny_resnet):
    def source(method, model=tiny_vit):
        recipe = TuneRecipe(method=method, epochs=10, batch_size=6)
        return tune("source", labelled="labelled", model=model, recipe=recipe).path

    return source


def changed(before, after):
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (before, after))
    return {name for name in after if name not in before or not torch.equal(before[name], after[name])}


def test_proxymix_on_features_trains_a_bottleneck_from_the_cache(
    cli, dim, source, store, tiny_vit, forward_passes
):
    source("linear"), store.embed("dim-photos", tiny_vit), forward_passes.clear()
    result = cli.json("adapt", "source", "--unlabelled", "dim-photos", "--out", "adapted")
    cli.json("predict", "adapted", "dim-photos", "--out", "labels.csv")
    assert not forward_passes and result["settings"]["on"] == "features"
    assert result["scored_images"] == 36 and result["accuracy"] >= result["source_accuracy"]
    assert changed("source", "adapted") == {"head.bottleneck.weight", "head.bottleneck.bias"}


def test_a_tuned_space_outlives_the_adaptation_of_its_head(cli, dim, source, store):
    source("bias")
    cli.json(
        "adapt",
        "source",
        "--unlabelled",
        "dim-photos",
        "--on",
        "features",
        "--views",
        2,
        "--epochs",
        2,
        "--out",
        "adapted",
    )
    assert len(store.spaces_of(["source", "adapted"])) == 1


@pytest.mark.parametrize("method, trained", [("vpt-deep", "prompts"), ("linear", "attn.qkv.weight")])
def test_proxymix_on_pixels_leaves_the_classifier_and_the_store_alone(
    cli, dim, source, store, method, trained
):
    source(method)
    before = store.usage(), [dataset.name for dataset in store.datasets()]
    result = cli.json(
        "adapt",
        "source",
        "--unlabelled",
        "dim-photos",
        "--on",
        "pixels",
        "--epochs",
        3,
        "--batch-size",
        12,
        "--out",
        "adapted",
    )
    assert result["accuracy"] >= result["source_accuracy"]
    assert before == (store.usage(), [dataset.name for dataset in store.datasets()])
    moved = changed("source", "adapted")
    assert any(name.endswith(trained) for name in moved) and not any("classifier" in name for name in moved)
    assert len(store.spaces_of(["source", "adapted"])) == 2


def test_the_headline_is_always_of_the_new_domain(cli, dim, source):
    source("linear")
    result = cli.json(
        "adapt", "source", "--unlabelled", "dim-photos", "--test-labelled", "test", "--out", "adapted"
    )
    assert result["scored_images"] == 36 and list(result["distributions"]) == ["labelled"]
    assert result["trained_parameters"] == 48 * 48 + 48


def test_the_names_of_the_unlabelled_folders_steer_nothing(cli, dim, source):
    source("linear")
    for old, new in (("blue", "a"), ("green", "b"), ("red", "c")):
        shutil.copytree(f"dim-photos/{old}", f"renamed/{new}")
    named, renamed = (
        cli.json("adapt", "source", "--unlabelled", data, "--out", f"{data}-model")
        for data in ("dim-photos", "renamed")
    )
    assert named["checksums"] == renamed["checksums"] and renamed["accuracy"] is None


@pytest.mark.parametrize("options", ["fixmatch", "ssfa", "ssfa --task contrastive", "ssfa --task entropy"])
def test_semi_supervised_methods_score_three_distributions(cli, dim, source, tiny_resnet, options):
    source("full", tiny_resnet)
    tests = "--test", "dim-test", "--test-labelled", "test", "--test-unseen", "photos"
    result = cli.json(
        "adapt",
        "source",
        "--labelled",
        "labelled",
        "--unlabelled",
        "dim-photos",
        *tests,
        "--method",
        *options.split(),
        "--epochs",
        4,
        "--batch-size",
        12,
        "--out",
        "adapted",
    )
    rows = result["distributions"]
    assert {role: row["images"] for role, row in rows.items()} == {
        "unlabelled": 12,
        "labelled": 12,
        "unseen": 36,
    }
    assert rows["unlabelled"]["accuracy"] == result["accuracy"] and rows["labelled"]["accuracy"] > 0.9
    assert "body.conv1.0.weight" in changed("source", "adapted")
    assert "Accuracy by distribution" in Path("adapted/report.html").read_text()

    # A prediction does not depend on the other images of its batch.
    network, images = Bundle.open("adapted").network(), 255 * torch.rand(4, 32, 32, 3)
    torch.testing.assert_close(network(images)[:1], network(images[:1]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options, cause",
    [
        ("--labelled labelled", "ProxyMix uses no labels"),
        ("--method ssfa", "give them as --labelled"),
        ("--method fixmatch --labelled labelled --task entropy", "--task goes with --method ssfa"),
        ("--method ssfa --labelled labelled --on features", "cannot run --on features"),
        ("--method ssfa --labelled strangers", "the class 'cat', which the model lacks"),
        ("--method ssfa --labelled labelled --test labelled", "is a test image too"),
        ("--proxies 13", "there are only 36"),
        ("--on pixels --views 2", "--views goes with --on features"),
        ("--out source", "would be lost"),
    ],
)
def test_a_fault_is_named(cli, source, paint, options, cause):
    source("linear"), paint("strangers/cat/0.png"), paint("strangers/red/0.png", seed=1)
    assert cause in cli.refused(
        "adapt", "source", "--unlabelled", "photos", "--out", "adapted", *options.split()
    )


@pytest.mark.parametrize("share", [0, 0.2, 1])
def test_a_pretrained_folder_is_a_model(cli, photos, store, share):
    result = cli.json(
        "pretrain",
        "photos",
        "--lambda",
        share,
        "--depth",
        1,
        "--image-size",
        32,
        "--patch-size",
        8,
        "--epochs",
        10,
        "--batch-size",
        12,
        "--out",
        "backbone",
    )
    assert not store.datasets() and result["settings"]["contrastive"] == share
    assert ("What it fills in" in Path("backbone/report.html").read_text()) == (share < 1)
    assert store.embed("photos", "backbone").vectors().shape == (36, 192)
    assert "would be lost" in cli.refused(
        "pretrain", "photos", "--student", "backbone", "--pretrained", "--out", "backbone"
    )


def test_distillation_has_a_self_supervised_baseline(cli, task, quick, store):
    arguments = (
        "distill",
        "--labelled",
        "labelled",
        "--transfer",
        "photos",
        "--test",
        "test",
        "--method",
        "self-supervised",
    )
    result = cli.json(
        *arguments,
        *quick,
        "--image-size",
        64,
        "--epochs",
        10,
        "--finetune-epochs",
        60,
        "--views",
        2,
        "--out",
        "model",
    )
    first, *_, last = (loss for _, loss in Bundle.open("model").stages[0]["curves"]["loss"])
    assert last < first and result["accuracy"] > 0.9
    assert "reshape a plain ViT" in cli.refused(
        "pretrain", "photos", "--student", "test_resnet", "--depth", 2, "--out", "no"
    )
