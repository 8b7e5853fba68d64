import json
import os
import shutil
import subprocess
import sys
from dataclasses import astuple

import numpy as np
import pytest
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

from embedstore import InputError, Store, View
from embedstore.backbones.encoder import Encoder
from embedstore.extraction import job, tasks
from embedstore.io import places


def by_key(dataset, model=None):
    return dict(zip(dataset.keys, np.asarray(dataset.vectors(model), np.float32), strict=True))


def assert_same_vector(first, second):
    first, second = np.float32(first), np.float32(second)
    assert np.linalg.norm(first - second) < 0.02 * np.linalg.norm(first)


def test_each_image_is_decoded_once_for_all_models(store, photos, tiny_vit, tiny_clip, monkeypatch):
    decoded, decode = [], tasks.decode_image
    monkeypatch.setattr(
        tasks, "decode_image", lambda data, **how: decoded.append(data) or decode(data, **how)
    )
    dataset = store.embed(photos, [tiny_vit, tiny_clip])
    assert len(decoded) == 36
    assert astuple(dataset.counts) == (36, 0, 72, 0)
    assert (dataset.vectors(tiny_vit).shape, dataset.vectors(tiny_clip).shape) == ((36, 48), (36, 24))
    assert (dataset.keys[0], dataset.labels[0]) == ("blue/b00.png", "blue")


def test_a_moved_and_renamed_folder_does_not_even_import_torch(store, photos, tiny_vit):
    before = by_key(store.embed(photos, tiny_vit))
    moved = photos.rename(photos.with_name("elsewhere"))
    (moved / "red/r00.png").rename(moved / "renamed.PNG")
    (moved / "broken.jpg").write_bytes(b"not an image")
    script = (
        "import sys, embedstore; counts = embedstore.Store().embed(*sys.argv[1:]).counts;"
        "print(counts.computed, counts.cached, 'torch' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, moved, tiny_vit], text=True) == "0 36 False\n"
    )
    np.testing.assert_array_equal(by_key(store.dataset("elsewhere"))["renamed.PNG"], before["red/r00.png"])


def test_an_unchanged_folder_is_not_read_but_a_disguised_change_is_noticed(
    store, tmp_path, tiny_vit, monkeypatch
):
    monkeypatch.setattr(places, "SETTLE_SECONDS", 0)
    (tmp_path / "in").mkdir()
    path = tmp_path / "in/a.bmp"
    Image.new("RGB", (40, 40), "red").save(path)
    first, status = store.embed("in", tiny_vit), path.stat()

    read, read_file = [], places.read
    monkeypatch.setattr(places, "read", lambda path, limit: read.append(path) or read_file(path, limit))
    assert (store.embed("in", tiny_vit).version, read) == (1, [])

    Image.new("RGB", (40, 40), "blue").save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    second = store.embed("in", tiny_vit)
    assert (path.stat().st_size, second.counts.computed, second.version) == (status.st_size, 1, 2)
    assert not np.allclose(first.vectors(), second.vectors(), atol=0.05)
    np.testing.assert_array_equal(store.dataset("in", 1).vectors(), first.vectors())


def test_copies_are_computed_once(store, photos, tiny_vit, monkeypatch):
    monkeypatch.setattr(job, "BLOCK_IMAGES", 7)
    shutil.copytree(photos / "red", photos / "red again")
    assert astuple(store.embed(photos, tiny_vit).counts) == (48, 0, 36, 12)


def test_bad_files_are_named_and_shift_no_row(tmp_path, photos, tiny_vit):
    clean = by_key(Store(tmp_path / "other", batch_size=1).embed(photos, tiny_vit))
    (photos / "blue/b03-cut.png").write_bytes((photos / "blue/b03.png").read_bytes()[:900])
    (photos / "green/empty.jpg").touch()
    (photos / "green/dangling.jpg").symlink_to("nowhere")
    os.mkfifo(photos / "green/pipe.jpg")
    with (photos / "huge.tif").open("wb") as file:
        file.truncate(2**30)
    reports = []
    dataset = Store(batch_size=5, on_progress=reports.append).embed(photos, tiny_vit)

    reasons = {failure.key: failure.reason for failure in Store().dataset("photos").failures}
    expected = {
        "blue/b03-cut.png": "truncated",
        "green/dangling.jpg": "cannot be read",
        "green/empty.jpg": "empty",
    }
    expected |= {"green/pipe.jpg": "Not a regular file", "huge.tif": "512 MB"}
    assert reasons.keys() == expected.keys() and all(expected[key] in reasons[key] for key in expected)
    assert dataset.keys == list(clean)
    for key, vector in by_key(dataset).items():
        assert_same_vector(vector, clean[key])
    assert (reports[-1].done, reports[-1].counts) == (reports[-1].total, {"cached": 0, "failed": 5})


def test_a_non_finite_vector_leaves_the_image_out_of_every_space(
    store, photos, tiny_vit, tiny_clip, monkeypatch, forward_passes
):
    Image.new("RGB", (40, 40)).save(photos / "green/black.png")
    forward = Encoder._forward

    def overflowing(self, images):
        vectors = forward(self, images)
        if vectors.shape[1] == 24:
            vectors[[not image.any() for image in images]] = np.inf
        return vectors

    monkeypatch.setattr(Encoder, "_forward", overflowing)
    dataset = store.embed(photos, [tiny_vit, tiny_clip])
    assert [(f.key, "non-finite" in f.reason) for f in dataset.failures] == [("green/black.png", True)]
    assert len(dataset.vectors(tiny_vit)) == 36 and np.isfinite(dataset.vectors(tiny_clip)).all()

    forward_passes.clear()
    assert (store.embed(photos, [tiny_vit, tiny_clip]).counts.failed, forward_passes) == (1, [])
    assert len(store.embed(photos, tiny_vit)) == 37


def test_names_in_any_script_are_kept_and_hidden_files_are_not(store, tmp_path, tiny_vit, paint):
    visible = ["A.JPG", "фото/猫 1.Png", os.fsdecode(b"caf\xe9.png"), "new\nline.png"]
    for seed, name in enumerate([*visible, ".a.png", ".git/a.png", "__MACOSX/a.png", "._A.JPG", "notes.txt"]):
        paint(tmp_path / "in" / name, seed=seed)
    (tmp_path / "in/фото/loop").symlink_to(tmp_path)
    dataset = store.embed("in", tiny_vit)
    assert (dataset.keys, dataset.failures) == (
        ["A.JPG", "caf\\xe9.png", "new\nline.png", "фото/猫 1.Png"],
        [],
    )
    assert dataset.image_bytes(1) == (tmp_path / "in" / visible[2]).read_bytes()


def test_no_usable_image_is_an_error(store, tmp_path, tiny_vit):
    (tmp_path / "in").mkdir()
    with pytest.raises(InputError, match="holds no images"):
        store.embed("in", tiny_vit)
    (tmp_path / "in/a.jpg").touch()
    with pytest.raises(InputError, match=r"a\.jpg: the file is empty"):
        store.embed("in", tiny_vit)
    assert store.datasets() == []


def test_a_view_has_the_vector_of_the_cropped_file(store, tmp_path, tiny_vit):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)).resize((120, 80))
    (tmp_path / "in").mkdir()
    image.save("in/whole.png")
    ImageOps.mirror(image.crop((60, 0, 120, 40))).save("in/crop.png")
    view = View((0.5, 0, 1, 0.5), mirror=True)
    dataset = store.embed("in", tiny_vit, views=[view])
    assert_same_vector(dataset.vectors(view=view)[1], dataset.vectors()[0])
    assert not np.allclose(dataset.vectors(view=view)[1], dataset.vectors()[1], atol=0.05)
    assert store.embed("in", tiny_vit, views=[View((0.5, 0.0, 1.0, 0.5), True)]).counts.computed == 0


def test_spaces_follow_the_weights_and_the_preprocessing_not_the_path(store, tmp_path, photos, tiny_vit):
    store.embed(photos, tiny_vit)
    copy = shutil.copytree(tiny_vit, tmp_path / "copy")
    assert store.embed(photos, copy).counts.computed == 0

    weights = {name: tensor * 1.01 for name, tensor in load_file(copy / "model.safetensors").items()}
    save_file(weights, copy / "model.safetensors")
    assert store.embed(photos, copy).counts.computed == 36

    config = json.loads((copy / "config.json").read_text())
    config["pretrained_cfg"]["crop_pct"] = 0.5
    (copy / "config.json").write_text(json.dumps(config))
    assert store.embed(photos, copy).counts.computed == 36


def test_two_folders_of_one_name_stay_apart(store, tmp_path, tiny_vit, paint):
    paint("a/train/1.png", "red")
    paint("b/train/1.png", "blue")
    assert [store.embed(folder, tiny_vit).name for folder in ("a/train", "b/train") * 2] == [
        "train",
        "train-2",
    ] * 2
    with pytest.raises(InputError, match="choose another --name"):
        store.embed("b/train", tiny_vit, name="train")

    paint("train/1.png", "green")
    with pytest.raises(InputError, match=r"write \./train or dataset:train"):
        store.load("train")
    assert store.load("dataset:train").source == str(tmp_path / "a/train")
    assert store.load("./train", tiny_vit).source == str(tmp_path / "train")


def test_a_dataset_gains_spaces_on_demand_and_outlives_its_folder(store, photos, tiny_vit, tiny_clip):
    store.embed(photos, tiny_vit, name="mine")
    assert store.load("mine", tiny_clip).counts.computed == 36
    shutil.rmtree(photos)
    assert [space.shape for space in store.load("mine").spaces] == [(48,), (24,)]
    assert store.load("mine", tiny_clip).vectors().shape == (36, 24)


def test_a_name_passes_to_a_moved_folder_but_not_to_a_stranger(store, tmp_path, tiny_vit, paint):
    paint("usb/pics/1.png", "red")
    store.embed("usb/pics", tiny_vit)
    (tmp_path / "usb").rename("disk")
    paint("home/pics/1.png", "blue")
    assert [store.embed(folder, tiny_vit).name for folder in ("home/pics", "disk/pics")] == ["pics-2", "pics"]


def test_overlapping_commands_lose_nothing_of_each_other(store, tiny_vit, paint):
    def interrupted_by(other):
        waiting = [other]
        return Store(on_progress=lambda _: waiting and waiting.pop()())

    paint("a/train/1.png", "red")
    paint("b/train/1.png", "blue")
    assert (
        interrupted_by(lambda: store.embed("b/train", tiny_vit)).embed("a/train", tiny_vit).name == "train-2"
    )

    np.save("rows.npy", np.eye(3))
    slow = interrupted_by(lambda: store.import_vectors("rows.npy", name="rows", space="one"))
    assert [space.name for space in slow.import_vectors("rows.npy", name="rows", space="two").spaces] == [
        "one",
        "two",
    ]


def test_a_moved_local_model_is_found_again(store, tmp_path, photos, tiny_vit, paint):
    space = store.embed(photos, shutil.copytree(tiny_vit, "old")).space()
    (tmp_path / "old").rename("new")
    store.embed(photos, "new")
    paint(photos / "extra.png", seed=50)
    assert store.embed(photos, space).counts.computed == 1
