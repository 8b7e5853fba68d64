import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from embedstore import arrays

ARRAY = np.random.default_rng(0).normal(size=(50, 6))


def import_array(cli, array=ARRAY, name="mine", space="net", run=None):
    np.save("in.npy", array)
    return (run or cli.json)("import", "in.npy", "--name", name, "--space", space)


def test_help_imports_nothing_heavy():
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = subprocess.run(
        [sys.executable, "-m", "cli", "--help"], env=environment, capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "discover" in result.stdout and "typer" in imported
    assert not imported & {"torch", "numpy", "pyarrow", "PIL", "sklearn"}


def test_embed_then_ls_info_and_export(cli, store, photos, tiny_vit):
    (photos / "[red]\x1b[2Jbad.jpg").touch()
    first = cli("embed", photos, "-m", tiny_vit)
    assert first.status == 0
    assert first.out.startswith("36 images, 1 skipped; 36 vectors computed, 0 cached.")
    assert "Skipped [red]\\x1b[2Jbad.jpg: the file is empty.\n" in first.err
    again = cli.json("embed", photos, "-m", tiny_vit)
    assert [again[count] for count in ("images", "failed", "computed", "cached")] == [36, 1, 0, 36]

    assert [(d["name"], d["rows"]) for d in cli.json("ls")["datasets"]] == [("photos", 36)]
    assert cli.json("info")["spaces"][0]["vectors"] == 36
    assert str(photos) in cli("ls").out and "36 rows" in cli("info", "photos").out

    cli.json("export", "photos", "--out", "vectors.parquet")
    table, dataset = pq.read_table("vectors.parquet"), store.dataset("photos")
    assert (table.column_names, table["key"].to_pylist()) == (["key", "embedding", "label"], dataset.keys)
    np.testing.assert_array_equal(table["embedding"].to_pylist(), dataset.vectors())


def test_models_lists_the_defaults(cli):
    assert [m["name"] for m in cli.json("models")["models"] if m["default"]] == ["clip-vit-b32", "dinov2-s"]
    assert "dinov2-g" in cli("models").out


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", ">f4"])
def test_import_and_export_keep_every_bit(cli, dtype, monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK_VALUES", 100)
    array = np.asfortranarray(ARRAY.astype(dtype))
    import_array(cli, array)
    cli.json("export", "mine", "--model", "net", "--out", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), array)
    assert np.load("out.npy").dtype.name == array.dtype.name
    assert Path("out.keys.csv").read_text().split()[:3] == ["key", '"0"', '"1"']


def test_imports_never_replace_or_mix_with_other_vectors(cli, store, photos, tiny_vit):
    import_array(cli)
    assert import_array(cli)["version"] == 1
    assert "other vectors" in import_array(cli, ARRAY + 1, run=cli.refused)
    assert "other vectors" in import_array(cli, ARRAY[:, :3], run=cli.refused)
    assert "50 rows, not 9" in import_array(cli, ARRAY[:9], space="b", run=cli.refused)
    import_array(cli, -ARRAY, name="other")
    import_array(cli, 2 * ARRAY, space="clip-vit-b32")
    np.testing.assert_array_equal(store.dataset("mine").vectors("net"), ARRAY)
    assert store.load("mine", "clip-vit-b32").space().backbone is None

    cli.json("embed", photos, "-m", tiny_vit)
    assert "holds the images" in import_array(cli, name="photos", run=cli.refused)
    assert "imported vectors" in cli.refused("embed", photos, "-m", tiny_vit, "--name", "mine")


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.ones(5), "shape (5,)"),
        (np.ones((0, 5)), "shape (0, 5)"),
        (np.array([["a"]]), "convert them"),
        (np.array([[{}]]), "not a whole .npy"),
        (np.array([[1, 2], [3, np.nan]]), "Row 1"),
    ],
)
def test_bad_arrays_are_refused_and_nothing_is_written(cli, store, array, cause):
    assert cause in import_array(cli, array, run=cli.refused)
    assert not Path(store.address).exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("embed nowhere", "does not exist"),
        ("embed photos --model dinov2", "did you mean"),
        ("embed photos --model timm:nonesuch", "timm has no weights"),
        ("embed photos --model open_clip:ViT-B-32/nonesuch", "openai"),
        ("embed photos --model dinov2-s --preset paper", "only one"),
        ("embed photos --preset best", "no preset"),
        ("embed photos --name ../up", "cannot name a dataset"),
        ("embed photos --device cuda:99", "no device"),
        ("embed photos --store photos", "neither a store"),
        ("export nothing --out a.npy", "neither a path that exists nor a dataset"),
        ("export photos --out a.txt", ".parquet or .npy"),
        ("info nothing", "no dataset"),
        ("verify", "no store"),
    ],
)
def test_bad_input_gets_one_sentence(cli, photos, arguments, cause):
    assert cause in cli.refused(*arguments.split())


def test_export_overwrites_only_its_own_unedited_file(cli):
    import_array(cli)
    Path("theirs.npy").write_text("precious")
    assert "not written by Embedstore" in cli.refused("export", "mine", "--out", "theirs.npy")
    for _ in range(2):
        cli.json("export", "mine", "--out", "ours.npy")
    Path("ours.npy").write_text("edited")
    cli.refused("export", "mine", "--out", "ours.npy")
    assert (Path("theirs.npy").read_text(), Path("ours.npy").read_text()) == ("precious", "edited")


def test_a_newer_store_is_refused_by_name(cli, store):
    import_array(cli)
    (Path(store.address) / "store.json").write_text(json.dumps({"format_version": 2}))
    assert "format version 2" in cli.refused("ls")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[40] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("harm", [flip_a_bit, Path.unlink, lambda path: os.truncate(path, 20)])
@pytest.mark.parametrize(
    "pattern",
    ["c/0/0", "keys.arrow", "zarr.json", "commits/*.json", "space.json", "rows-*.parquet", "00000001.json"],
)
def test_verify_finds_damage(cli, store, pattern, harm):
    import_array(cli)
    assert cli.json("verify")["ok"]
    harm(next(Path(store.address).rglob(pattern)))
    outcome = cli("verify", "--json")
    assert outcome.status == 1 and json.loads(outcome.out)["problems"]


@pytest.mark.parametrize(
    ("pattern", "old", "new"),
    [
        ("commits/*.json", b'"rows": 50', b'"rows": 51'),
        ("commits/*.json", b"keys.arrow", b"keys.arrox"),
        ("commits/*.json", b"sha256", b"sha257"),
        ("keys.arrow", b"ARROW1", b"ARROW0"),
        ("store.json", b"format", b"fermat"),
    ],
)
def test_damaged_records_get_a_message(cli, store, pattern, old, new):
    import_array(cli)
    path = next(Path(store.address).rglob(pattern))
    path.write_bytes(path.read_bytes().replace(old, new))
    for outcome in (cli("verify"), cli("export", "mine", "--out", "out.npy")):
        assert outcome.status == 1 and path.name in outcome.err
