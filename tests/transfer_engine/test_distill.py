import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from embedstore import InputError
from embedstore.images.preprocessing import preprocess
from transfer_engine import Bundle, Recipe, distill, predict
from transfer_engine.bundles import exporting
from transfer_engine.distillation import forecast
from transfer_engine.networks.students import StartingPoint

DATA = ["--labelled", "labelled", "--transfer", "photos"]
ROOT = Path(__file__).parents[2]


def test_from_a_few_labels_to_a_model_that_runs_anywhere(cli, task, quick, forward_passes, browser):
    for folder in ("labelled", "test"):
        Path(folder, "red").rename(Path(folder, "<img src=x onerror=alert(1)>"))
    with tarfile.open("pool.tar", "w") as tar:
        tar.add("photos")
    arguments = [
        "distill",
        "--labelled",
        "labelled",
        "--transfer",
        "pool.tar",
        "--test",
        "test",
        *quick,
        "--views",
        3,
    ]
    planned = cli.json(*arguments, "--out", "model", "--dry-run")
    assert planned["vectors"] == 36 * 2 + 9 * 7 and planned["bytes"] == planned["vectors"] * 48 * 2
    assert not Path("model").exists()

    outcome = cli(*arguments, "--epochs", 15, "--finetune-epochs", 2, "--out", "model")
    assert outcome.status == 0 and "135 views to embed" in outcome.err and "accuracy 100.0%" in outcome.out
    bundle = Bundle.open("model")
    assert {path.name for path in Path("model").glob("[!.]*")} == {
        "model.safetensors",
        "model.onnx",
        "bundle.json",
        "report.html",
    }
    assert [stage["stage"] for stage in bundle.stages] == ["Distilling", "Training on the labels"]
    assert bundle.metrics["agreement"] == 1 and bundle.metrics["latency_ms"] > 0
    for name in ("model.onnx", "bundle.json"):
        assert not any(
            str(path).encode() in Path("model", name).read_bytes() for path in (ROOT, Path.cwd().parent)
        )

    # Other epochs, another head and another student: the backbone stays idle.
    forward_passes.clear()
    Path("labels.csv").write_text("Key;Label\nblue/0.png;cold\ngreen/0.png;warm\ngreen/1.png;warm\n")
    again = ["distill", "--labelled", "labelled", "--labels", "labels.csv", "--transfer", "pool.tar", *quick]
    other = cli.json(*again, "--views", 2, "--epochs", 1, "--student", "test_vit", "--out", "other")
    assert other["classes"] == ["cold", "warm"] and other["accuracy"] is None
    assert other["scored_on"] == "held-out transfer images"
    assert any("'cold' has only one example" in note for note in other["notes"])

    Path("test/broken.png").write_bytes(b"no image")
    shutil.rmtree(os.environ["EMBEDSTORE_HOME"])
    assert cli.json("predict", "model", "test", "--out", "found.parquet")["failed"] == 1
    found = pq.read_table("found.parquet").to_pydict()
    assert found["name"] == [key.partition("/")[0] for key in found["key"]] and len(found["key"]) == 12
    assert not forward_passes and not Path(os.environ["EMBEDSTORE_HOME"]).exists()

    pixels = preprocess(Image.open(Path("test", found["key"][0])), bundle.blueprint.preprocessing).copy()
    sure = bundle.student()(torch.from_numpy(pixels)[None]).softmax(1).max().item()
    assert sure == pytest.approx(found["confidence"][0], abs=1e-4)

    shutil.copy("test/green/0.png", "image.jpg")
    code = (ROOT / "docs/bundles.md").read_text().split("```python\n")[1].partition("```")[0]
    code += "import sys; assert not {'torch', 'embedstore'} & set(sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "green\n"

    page = browser.new_page()
    page.goto(Path("model/report.html").absolute().as_uri())
    assert page.locator("polyline").count() == 6 and page.locator("img[onerror]").count() == 0
    assert "<img src=x onerror=alert(1)>" in page.inner_text("table")

    Path("model/model.onnx").write_bytes(Path("other/model.onnx").read_bytes())
    assert "model.onnx is missing or was changed" in cli.refused("predict", "model", "test", "--out", "x.csv")
    Path("model/bundle.json").write_text(json.dumps(bundle.to_json() | {"format_version": 3}))
    assert "format version 3" in cli.refused("predict", "model", "test", "--out", "x.csv")


def test_from_no_labels_in_two_commands(cli, task, quick, tiny_vit, store):
    cli.json("discover", "photos", "-k", 3, "--model", tiny_vit, "--out", "run")
    result = cli.json(
        "distill",
        "--from-run",
        "run",
        "--test",
        "test",
        *quick[2:],
        "--epochs",
        15,
        "--views",
        2,
        "--out",
        "model",
    )
    assert result["accuracy"] == result["teacher_accuracy"] == 1 and result["name_sources"] == ["number"] * 3
    ours, theirs = predict("model", "dataset:photos").labels, pq.read_table("run/labels.parquet")
    assert ours.schema == theirs.schema and ours.drop_columns("confidence") == theirs.drop_columns(
        "confidence"
    )


def test_a_run_s_deleted_images_are_skipped_and_its_test_images_named(cli, task, quick, tiny_vit):
    Path("known.csv").write_text("key,label\nred/r00.png,red\n")
    cli.json("discover", "photos", "-k", 3, "--labels", "known.csv", "--model", tiny_vit, "--out", "run")
    Path("photos/blue/b03.png").unlink()
    shutil.copy("photos/red/r05.png", "test/red")
    arguments = [
        "distill",
        "--from-run",
        "run",
        "--test",
        "test",
        *quick[2:],
        "--views",
        2,
        "--out",
        "model",
        "--dry-run",
    ]
    planned = cli.json(*arguments)
    assert planned["vectors"] == 34 and "fitted on 1 of the test images" in planned["notes"][0]
    shutil.copy("photos/red/r00.png", "test/red")
    assert "told the label of the test image red/r00.png" in cli.refused(*arguments)
    assert "give the run's --store" in cli.refused(*arguments, "--transfer", "labelled", "--store", "other")


def test_a_gallery_gives_the_transfer_set_and_labels_are_held_out(store, paint, tiny_vit, monkeypatch):
    monkeypatch.setattr(
        "retrieval.transfer.gallery.SAME_IMAGE", 0.99999
    )  # a random model sees little difference
    for colour, number in np.ndindex(2, 125):
        paint(f"labelled/{colour}/{number}.png", ("red", "green")[colour], 100 + number)
    for colour, number in np.ndindex(3, 12):
        paint(f"gallery/{colour}/{number}.png", ("red", "green", "blue")[colour], number)
    recipe = Recipe(student=tiny_vit, views=1, epochs=1, finetune_epochs=1, image_size=32)
    bundle = distill(
        "model", labelled="labelled", gallery="gallery", transfer_size=20, models=tiny_vit, recipe=recipe
    )
    assert {role: part["images"] for role, part in bundle.data.items()} == {
        "labelled": 200,
        "transfer": 20,
        "scored": 50,
    }
    assert bundle.metrics["scored_on"] == "held-out labels" and bundle.settings["pretrained"].startswith(
        "sha256:"
    )
    assert set(store.dataset(bundle.data["transfer"]["name"]).labels) == {"0", "1"}
    assert len(store.dataset("labelled-queries")) == 200


@pytest.mark.parametrize("method", ["agnostic-image", "agnostic-patch", "agnostic-contrastive", "scratch"])
def test_the_baselines_learn(cli, task, quick, method):
    epochs = [] if method == "scratch" else ["--epochs", 10, "--image-size", 64]
    result = cli.json(
        "distill",
        *DATA,
        "--test",
        "test",
        *quick,
        "--method",
        method,
        *epochs,
        "--views",
        2,
        "--finetune-epochs",
        40,
        "--out",
        "model",
    )
    assert result["accuracy"] > 0.9 and ("transfer" in result["data"]) == (method != "scratch")
    losses = Bundle.open("model").stages[0]["curves"]["loss"]
    assert losses[-1][1] < losses[0][1]


def test_the_transfer_set_s_own_labels_play_no_part(cli, task, quick):
    first = cli.json("distill", *DATA, *quick, "--epochs", 2, "--views", 2, "--out", "model")
    Path("listed.csv").write_text(
        "path,label\n" + "".join(f"{path},x\n" for path in sorted(Path("photos").rglob("*.png")))
    )
    second = cli.json(
        "distill", *DATA[:3], "listed.csv", *quick, "--epochs", 2, "--views", 2, "--out", "model"
    )
    assert first["checksums"]["model.safetensors"] == second["checksums"]["model.safetensors"]


def test_test_images_are_kept_out_of_training(cli, task, quick):
    shutil.copy("test/red/0.png", "photos/leak.png")
    Image.open("test/green/1.png").save("photos/resaved.bmp")
    shutil.copy("test/blue/2.png", "labelled/blue/leak.png")
    arguments = ["distill", *DATA, *quick, "--views", 2, "--out", "model"]
    planned = cli.json(*arguments, "--test", "test", "--dry-run")
    assert planned["vectors"] == 36 + 9 * 7
    assert (
        "labelled set holds 1 test" in planned["notes"][0]
        and "transfer set holds 2 test" in planned["notes"][1]
    )
    assert "Every image of the transfer set is a test image" in cli.refused(
        *arguments, "--transfer", "test", "--test", "test"
    )


@pytest.mark.parametrize("name", ["fastvit_t8", "mobilevitv2_050"])
def test_the_paper_s_students_export(store, name):
    student = StartingPoint.named(name, False, store).student("classification", 3, (64, 64))
    torch.nn.init.normal_(student.head.weight)
    pixels = np.random.default_rng(0).integers(256, size=(4, 64, 64, 3), dtype=np.uint8)
    student.train()(torch.from_numpy(pixels))
    assert exporting.export_onnx(student, pixels, Path("model.onnx")) < 1e-3


def test_an_export_that_differs_is_refused(store, monkeypatch):
    student = StartingPoint.named("test_resnet", False, store).student("classification", 3, (32, 32))
    other = StartingPoint.named("test_resnet", False, store).student("classification", 3, (32, 32))
    monkeypatch.setattr(exporting, "reparameterize_model", lambda _: other)
    with pytest.raises(Exception, match="logits differ"):
        exporting.export_onnx(student, np.zeros((2, 32, 32, 3), np.uint8), Path("model.onnx"))


def test_pretrained_weights_are_where_a_student_starts(store, tiny_vit):
    from safetensors.torch import load_file

    body = StartingPoint.named(tiny_vit, True, store).student("classification", 2, (64, 64)).body
    assert torch.equal(
        body.blocks[1].mlp.fc1.weight, load_file(f"{tiny_vit}/model.safetensors")["blocks.1.mlp.fc1.weight"]
    )


def test_a_full_disk_is_seen_beforehand(cli, task, quick, monkeypatch):
    monkeypatch.setattr(forecast.shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1, 1, 1000))
    assert "fewer --views" in cli.refused("distill", *DATA, *quick, "--out", "model")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--transfer photos", "one of --labelled and --from-run"),
        ("--labelled labelled", "Give unlabelled images"),
        ("--labelled labelled --transfer photos --gallery photos", "give only one"),
        ("--labelled labelled/red --transfer photos", "has a label"),
        (
            "--labelled labelled --labels wrong.csv --transfer photos",
            "'purple/1.png' in line 3 of wrong.csv is no image",
        ),
        ("--labelled labelled --labels alike.csv --transfer photos", "at least two classes"),
        (
            "--labelled labelled --labels two.csv --transfer photos --test test",
            "class 'green', which the labelled set lacks",
        ),
        ("--labelled labelled --transfer photos --student resnet81", "did you mean 'resnet18'"),
        ("--labelled labelled --transfer photos --method finetune", "contradict"),
        ("--labelled labelled --transfer photos --views 0", "--views must be from 1"),
        ("--labelled labelled --transfer photos --rate nan", "--rate must be from"),
        ("--labelled labelled --transfer photos --void 3", "describe masks"),
        ("--labelled labelled --transfer photos --out photos", "did not write"),
        ("--from-run photos", "--from-run and --model"),
    ],
)
def test_bad_input(cli, task, quick, arguments, message):
    Path("wrong.csv").write_text("key,label\nred/0.png,a\npurple/1.png,b\n")
    Path("alike.csv").write_text("key,label\nred/0.png,a\nred/1.png,a\n")
    Path("two.csv").write_text("key,label\nred/0.png,red\nblue/1.png,blue\n")
    assert message in cli.refused("distill", "--out", "model", *quick, *arguments.split())


def test_imported_vectors_cannot_be_shown_to_a_student(store, task, tiny_vit):
    np.save("rows.npy", np.eye(4, dtype=np.float32))
    store.import_vectors("rows.npy", name="rows", space="mine")
    with pytest.raises(InputError, match="learns from images"):
        distill("model", labelled="rows", transfer="photos", recipe=Recipe(student=tiny_vit))


@pytest.mark.gpu
def test_on_a_gpu(cli, task, quick):
    assert (
        cli.json(
            "distill", *DATA, "--test", "test", *quick, "--device", "cuda", "--epochs", 15, "--out", "model"
        )["accuracy"]
        == 1
    )
