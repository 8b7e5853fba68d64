"""`tune`, through the command, and what its folder can then be used for."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from embedstore.arrays import unit_length
from embedstore.views import WHOLE_IMAGE
from transfer_engine import Bundle, TuneRecipe, tune
from transfer_engine.bundles.predictor import Predictor
from transfer_engine.examples.reading import read_views

DATA = ["tune", "--labelled", "labelled", "--test", "test", "--batch-size", 6]


def pixels_of(dataset, recipe):
    return torch.from_numpy(
        np.concatenate([read_views(dataset, row, [WHOLE_IMAGE], recipe) for row in range(len(dataset))])
    )


@pytest.mark.parametrize(
    "model, options",
    [
        ("tiny_vit", "vpt-deep"),
        ("tiny_clip", "vpt-deep --prompts 3 --prompt-depth 1 --placement pixels"),
        ("tiny_clip", "vpt-deep --placement add --pool mean"),
        ("tiny_vit", "vpt-shallow --pool prompts"),
        ("tiny_clip", "adapter --reduction 8"),
        ("tiny_vit", "adapter"),
        ("tiny_clip", "bias"),
        ("tiny_clip", "partial"),
        ("tiny_vit", "full"),
        ("tiny_resnet", "bias --no-augment"),
        ("tiny_resnet", "side --side {tiny_vit} --image-size 48"),
        ("tiny_resnet", "partial --blocks 2"),
        ("tiny_resnet", "full --image-size 48"),
        ("tiny_resnet", "side --side {tiny_resnet}"),
    ],
)
def test_a_tuned_folder_is_a_model_that_embeds_as_it_was_trained(
    cli, task, store, request, tiny_resnet, model, options
):
    base = request.getfixturevalue(model)
    options = options.format(tiny_resnet=tiny_resnet, tiny_vit=request.getfixturevalue("tiny_vit")).split()
    result = cli.json(
        *DATA, "--model", base, "--method", *options, "--epochs", 30, "--rate", 0.003, "--out", "tuned"
    )
    assert result["accuracy"] == 1 and not Path("tuned/model.onnx").exists()

    network, dataset = Bundle.open("tuned").network(), store.embed("test", ["tuned", base])
    saved = load_file("tuned/model.safetensors")
    trained = {name for name, parameter in network.named_parameters() if parameter.requires_grad}
    assert saved.keys() & dict(network.named_parameters()).keys() == trained
    assert result["trained_parameters"] == sum(saved[name].numel() for name in trained)
    counted = [name for name, steps in saved.items() if name.endswith("batches_tracked") and steps > 0]
    assert bool(counted) == (options[-1] == tiny_resnet)  # only a side network learns new statistics
    with torch.no_grad():
        features = network.body(
            network._normalised(pixels_of(dataset, network.blueprint.preprocessing))
        ).numpy()
    tuned, frozen = (unit_length(dataset.vectors(space)[:]) for space in dataset.spaces)
    assert np.vecdot(tuned, unit_length(features)).min() > 0.995
    assert tuned.shape != frozen.shape or np.abs(tuned - frozen).max() > 0.01


@pytest.mark.parametrize("method", ["linear", "mlp"])
def test_a_head_trains_and_predicts_from_the_cache(cli, task, store, tiny_vit, forward_passes, method):
    for folder in ("labelled", "test"):
        store.embed(folder, tiny_vit)
    forward_passes.clear()
    assert cli.json(*DATA, "--model", tiny_vit, "--method", method, "--out", "head")["accuracy"] == 1
    cli.json("predict", "head", "test", "--out", "labels.parquet")
    assert not forward_passes
    assert all(row["key"].startswith(row["name"]) for row in pq.read_table("labels.parquet").to_pylist())
    assert store.spaces_of(["head"]) == store.spaces_of([tiny_vit])
    assert len(Bundle.open("head").head().hidden) == {"linear": 0, "mlp": 2}[method]


def test_a_tuned_model_teaches_is_diagnosed_and_can_be_exported(cli, task, store, tiny_vit, quick):
    result = cli.json(*DATA, "--model", tiny_vit, "--epochs", 10, "--onnx", "--out", "tuned")
    assert result["settings"]["method"] == "vpt-deep" and result["onnx_difference"] < 1e-3
    shutil.move("tuned", "moved")

    student = cli.json(
        "distill",
        "--labelled",
        "labelled",
        "--transfer",
        "photos",
        "--test",
        "test",
        *quick[2:],
        "--model",
        "moved",
        "--epochs",
        2,
        "--out",
        "student",
    )
    assert student["teacher_accuracy"] == 1 and student["spaces"][0]["backbone"]["library"] == "tuned"
    curves = cli.json("diagnose", "photos", "--model", "moved")["models"]["moved"]["curves"]
    assert [layer for layer, _ in curves["probe_mean"]] == [1, 2]
    assert store.embed("test", "moved@layer=1,pool=mean").vectors().shape == (12, 48)
    [answer] = Predictor(Bundle.open("moved"))([(Path("test/red/0.png").read_bytes, WHOLE_IMAGE)])
    assert student["classes"][answer.label] == "red"
    distill = "distill", "--labelled", "labelled", "--transfer", "photos", "--out", "moved"
    assert "would be lost" in cli.refused(*distill, "--model", "moved@pool=mean")
    assert "tuned already" in cli.refused(*DATA, "--model", "moved", "--out", "again")


def test_retraining_a_folder_gives_another_space(task, store, tiny_vit):
    spaces = []
    for seed in (0, 1, 0):
        tune("tuned", labelled="labelled", model=tiny_vit, recipe=TuneRecipe(epochs=2, seed=seed))
        spaces += store.spaces_of(["tuned"])
    assert spaces[0] == spaces[2] != spaces[1]


def test_auto_chooses_without_the_test_images(cli, paint, tiny_vit):
    for colour, other in (("red", "blue"), ("blue", "red")):
        for number in range(25):
            paint(f"labelled/{colour}/{number}.png", colour, number)
        paint(f"test/{other}/0.png", colour, 99)  # whatever learns the labels fails the test
    result = cli.json(*DATA, "--model", tiny_vit, "--method", "auto", "--epochs", 3, "--out", "chosen")
    assert list(result["trials"]) == ["linear", "vpt-deep", "bias", "mlp", "adapter", "partial", "full"]
    assert (result["settings"]["method"], result["trials"]["linear"], result["accuracy"]) == ("linear", 1, 0)
    assert "methods that were tried" in Path("chosen/report.html").read_text()


@pytest.mark.parametrize(
    "model, method", [("tiny_vit", "vpt-deep"), ("tiny_clip", "linear"), ("tiny_resnet", "side")]
)
def test_masks_train_a_segmentation_head(cli, scenes, store, request, tiny_resnet, model, method):
    scenes("labelled", 6, 0), scenes("test", 3, 2)
    options = {"linear": [], "side": ["--side", tiny_resnet, "--epochs", 2]}.get(method, ["--epochs", 4])
    result = cli.json(
        *DATA,
        "--model",
        request.getfixturevalue(model),
        "--method",
        method,
        *options,
        "--views",
        2,
        "--out",
        "tuned",
    )
    assert result["mask_values"] == [0, 3, 7] and result["mean_iou"] > 0.6
    assert cli.json("predict", "tuned", "test", "--out", "masks")["images"] == 3
    assert store.embed("test/images", "tuned").vectors().ndim == 2


@pytest.mark.parametrize(
    "options, cause",
    [
        ("--method lora", "no method 'lora'"),
        ("--method bias --prompts 5", "--prompts goes with --method vpt-shallow or vpt-deep"),
        ("--method adapter --pool prompts", "--pool prompts goes with"),
        ("--placement add --prompts 5", "leave out --prompts"),
        ("--method auto --rate 0.1", "leave out --rate"),
        ("--prompt-depth 3", "has 2 blocks"),
        ("--method partial --blocks 3", "has 2 blocks"),
        ("--image-size 64", "cannot take images of 64 pixels"),
        ("--method vpt-deep --model {tiny_resnet}", "need a plain vision transformer"),
    ],
)
def test_a_fault_is_named_before_anything_is_embedded(
    cli, task, tiny_vit, tiny_resnet, forward_passes, options, cause
):
    assert cause in cli.refused(
        *DATA, "--model", tiny_vit, *options.format(tiny_resnet=tiny_resnet).split(), "--out", "tuned"
    )
    assert not forward_passes and not Path("tuned").exists()


def test_a_base_that_has_moved_is_named_with_its_cure(cli, task, tiny_vit):
    shutil.copytree(tiny_vit, "base")
    cli.json(*DATA, "--model", "base", "--epochs", 1, "--out", "tuned")
    shutil.move("base", "elsewhere")
    assert "backbone.json" in cli.refused("predict", "tuned", "photos", "--out", "labels.csv")
    record = Path("tuned/backbone.json")
    record.write_text(record.read_text().replace(f"{Path.cwd()}/base", f"{Path.cwd()}/elsewhere"))
    assert cli.json("predict", "tuned", "photos", "--out", "labels.csv")["images"] == 36


def test_a_damaged_or_newer_folder_is_refused(cli, task, tiny_vit):
    cli.json(*DATA, "--model", tiny_vit, "--epochs", 1, "--out", "tuned")
    Path("tuned/model.safetensors").write_bytes(b"not weights")
    assert "was changed" in cli.refused("embed", "test", "--model", "tuned")
    record = json.loads(Path("tuned/backbone.json").read_text())
    Path("tuned/backbone.json").write_text(json.dumps(record | {"format_version": 2}))
    assert "upgrade Embedstore" in cli.refused("embed", "test", "--model", "tuned")


def test_a_bundle_of_version_2_and_its_pretrained_base_give_what_they_gave(cli, task, store):
    shutil.unpack_archive(Path(__file__).parent / "bundles" / "version-2.tar.gz", filter="data")
    cli.json("predict", "tuned", "test", "--out", "labels.parquet")
    assert all(row["key"].startswith(row["name"]) for row in pq.read_table("labels.parquet").to_pylist())
    for model in ("base", "tuned"):
        vectors = store.embed("test", model).vectors()[:]
        np.testing.assert_allclose(vectors, np.load(f"{model}.npy"), atol=0.1)
    bundle = Bundle.open("tuned")
    assert json.loads(json.dumps(bundle.to_json())) == json.loads(Path("tuned/bundle.json").read_text())


def test_a_bundle_of_version_1_opens_and_predicts(cli, task):
    shutil.unpack_archive(Path(__file__).parent / "bundles" / "version-1.tar.gz", filter="data")
    cli.json("predict", "bundle", "test", "--out", "labels.parquet")
    assert all(row["key"].startswith(row["name"]) for row in pq.read_table("labels.parquet").to_pylist())
    bundle = Bundle.open("bundle")
    assert json.loads(json.dumps(bundle.to_json())) == json.loads(Path("bundle/bundle.json").read_text())
    assert bundle.student()(torch.zeros(1, 32, 32, 3)).shape == (1, 3)
    assert (
        cli.json("adapt", "bundle", "--unlabelled", "photos", "--epochs", 1, "--out", "adapted")["accuracy"]
        == 1
    )
