import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images, make_blobs


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def clusters(path):
    return dict(zip(*pq.read_table(path, columns=["key", "cluster"]).to_pydict().values(), strict=True))


@pytest.fixture
def discover(cli, photos, tiny_vit):
    return lambda *more, run=cli.json: run("discover", photos, "-k", 3, "-m", tiny_vit, "--out", "run", *more)


@pytest.fixture
def blobs(cli):
    """An imported dataset of four groups, and their true labels."""
    points, classes = make_blobs([120, 80, 60, 40], 16, random_state=0)
    np.save("blobs.npy", points)
    cli.json("import", "blobs.npy", "--name", "blobs", "--space", "mine")
    return classes


def test_discover_writes_the_run_folder(discover, forward_passes):
    result = discover()
    assert (result["accuracy"], result["images"], result["computed"], result["n_clusters"]) == (1, 36, 36, 3)
    names = {"labels.csv", "labels.parquet", "model.safetensors", "report.html", "run.json"}
    assert {path.name for path in Path("run").glob("[!.]*")} == names

    table = pq.read_table("run/labels.parquet")
    assert table.column_names[:4] == ["key", "cluster", "name", "confidence"]
    assert {row["key"]: int(row["cluster"]) for row in read_csv("run/labels.csv")} == clusters(
        "run/labels.parquet"
    )
    record = json.loads(Path("run/run.json").read_text())
    assert (record["format_version"], record["dataset"]["version"], len(record["spaces"][0]["id"])) == (
        1,
        1,
        16,
    )

    forward_passes.clear()
    assert discover()["cached"] == 36
    assert not forward_passes and pq.read_table("run/labels.parquet") == table


def test_folder_names_steer_nothing(cli, discover, photos, tiny_vit):
    discover()
    Path("flat").mkdir()
    for path in photos.rglob("*.png"):
        shutil.copy(path, "flat")
    assert cli.json("discover", "flat", "-k", 3, "-m", tiny_vit, "--out", "flat-run")["scores"] is None
    with_folders, flat = (
        pq.read_table(f"{run}/labels.parquet").drop_columns("key") for run in ("run", "flat-run")
    )
    assert with_folders == flat
    assert "--labels FILE" in cli.refused("evaluate", "flat-run")


def test_real_models_sort_and_name_real_photographs(cli):
    rng = np.random.default_rng(0)
    for name, pixels in zip(["temple", "flower"], load_sample_images().images, strict=True):
        Path("real", name).mkdir(parents=True)
        for number, (top, left) in enumerate(rng.integers(0, 70, (8, 2))):
            Image.fromarray(pixels[top : top + 350, left + 60 : left + 480]).save(f"real/{name}/{number}.jpg")
    Path("names.txt").write_text("truck\nflower\npizza\npagoda\n")
    result = cli.json("discover", "real", "-k", 2, "--names", "names.txt", "--out", "run")
    assert [space["name"] for space in result["spaces"]] == ["clip-vit-b32", "dinov2-s"]
    named = {
        (row["key"].split("/")[0], row["name"], row["name_source"]) for row in read_csv("run/labels.csv")
    }
    assert named == {("flower", "flower", "suggested"), ("temple", "pagoda", "suggested")}
    assert "pagoda?" in Path("run/report.html").read_text()
    assert cli.json("evaluate", "run")["baselines"]["zero_shot"]["accuracy"] == 1


def test_predict_agrees_with_the_run_and_labels_new_images(cli, discover, photos, paint):
    discover()
    cli.json("predict", "run", photos, "--out", "again.parquet")
    assert pq.read_table("again.parquet") == pq.read_table("run/labels.parquet")

    paint("new/one.png", "blue", 99)
    paint("new/two.png", "red", 99)
    Path("new/three.png").touch()
    assert cli.json("predict", "run", "new", "--out", "new.parquet", "--store", "another")["failed"] == 1
    found = clusters("run/labels.parquet")
    assert clusters("new.parquet") == {"one.png": found["blue/b00.png"], "two.png": found["red/r00.png"]}


def test_predict_refuses_vectors_of_another_space(cli, discover, blobs):
    discover()
    assert "has no vectors of" in cli.refused("predict", "run", "blobs", "--out", "out.parquet")


def test_evaluate_sets_the_run_beside_the_baselines(cli, discover, tiny_clip):
    discover("-m", tiny_clip, "--store", "elsewhere")
    assert "--store" in cli.refused("evaluate", "run")
    result = cli.json("evaluate", "run", "--store", "elsewhere")
    assert (result["accuracy"], result["nmi"], result["ari"], result["held_out_rows"]) == (1, 1, 1, 7)
    assert set(result["baselines"]) == {"turtle", "kmeans", "hume", "zero_shot", "linear_probe"}
    assert result["baselines"]["linear_probe"]["accuracy"] == 1

    rows = [f"{key},{'warm' if key.startswith('red') else 'cold'}" for key in clusters("run/labels.parquet")]
    Path("truth.csv").write_text("\n".join(["key,label", *reversed(rows)]))
    assert "accuracy 66.7%" in cli("evaluate", "run", "--labels", "truth.csv", "--store", "elsewhere").out


def test_organize_links_or_copies_and_loses_no_namesake(cli, discover, photos, paint):
    paint(photos / "red/deeper/R00.png", "red", 50)
    discover()
    (photos / "blue/b00.png").write_bytes(b"changed since")
    result = cli.json("organize", "run", "--out", "sorted")
    assert (sorted(result["folders"].values()), result["skipped"][0]["key"]) == ([11, 12, 13], "blue/b00.png")
    for folder in Path("sorted").glob("[!.]*"):
        assert len({link.readlink().relative_to(photos).parts[0] for link in folder.iterdir()}) == 1

    cli.json("organize", "run", "--out", "sorted", "--copy")
    copies = [path.read_bytes() for path in Path("sorted").glob("*/*") if not path.is_symlink()]
    assert sorted([*copies, b"changed since"]) == sorted(path.read_bytes() for path in photos.rglob("*.png"))
    assert "inside" in cli.refused("organize", "run", "--out", photos / "sorted")
    assert "did not write" in cli.refused("organize", "run", "--out", "run")


def test_organize_never_drops_copies_that_are_the_last(cli, discover, photos, tiny_vit):
    discover()
    cli.json("organize", "run", "--out", "sorted", "--copy")
    shutil.rmtree(photos / "red")
    assert "only copy" in cli.refused("organize", "run", "--out", "sorted")
    cli.json("discover", "sorted/0", "-k", 2, "-m", tiny_vit, "--out", "finer")
    assert "inside" in cli.refused("organize", "finer", "--out", "sorted")
    assert sum(not path.is_symlink() for path in Path("sorted").glob("*/*")) == 36


def test_organize_follows_a_moved_folder(cli, discover, photos):
    discover()
    photos.rename("moved")
    assert "relocate photos" in cli.refused("organize", "run", "--out", "sorted")
    cli.json("relocate", "photos", "moved")
    assert cli.json("organize", "run", "--out", "sorted")["images"] == 36


@pytest.mark.parametrize("name", ["labels.csv", "notes.txt"])
def test_an_edited_or_foreign_file_is_never_overwritten(cli, discover, name):
    discover()
    Path("run", name).write_text("my own work")
    assert name in discover(run=cli.refused)
    assert Path("run", name).read_text() == "my own work"


def test_file_names_stay_text_in_the_csv(discover, photos, paint):
    awkward = ["=cmd|' calc'!A0.png", "@a.png", "-1.png", 'a,"b"\n.png']
    for seed, name in enumerate(awkward, 20):
        paint(photos / name, seed=seed)
    discover()
    assert {"'" + name for name in awkward[:3]} | {awkward[3]} <= {
        row["key"] for row in read_csv("run/labels.csv")
    }
    assert set(awkward) <= set(clusters("run/labels.parquet"))


def test_without_k_it_is_estimated(cli, blobs):
    result = cli.json("discover", "blobs", "--out", "run")
    assert [cluster["size"] for cluster in result["clusters"]] == [120, 80, 60, 40]
    assert result["k_search"]["best"] == 4 and result["notes"] == []
    assert "How many categories?" in Path("run/report.html").read_text()


def test_noise_is_called_noise(cli):
    np.save("noise.npy", np.random.default_rng(0).normal(size=(400, 32)))
    cli.json("import", "noise.npy", "--name", "noise", "--space", "mine")
    outcome = cli("discover", "noise", "-k", 4, "--out", "run")
    assert outcome.status == 0 and "no more structure than noise" in outcome.err
    assert "no more structure than noise" in Path("run/report.html").read_text()


def test_known_classes_keep_their_names_and_a_wrong_label_is_a_suspect(cli, blobs):
    given = {
        row: name for name, group in (("Zebra", 0), ("ant", 3)) for row in np.flatnonzero(blobs == group)[:8]
    }
    wrong = np.flatnonzero(blobs == 0)[20]
    lines = [f"{row};{name}" for row, name in (given | {wrong: "ant"}).items()]
    Path("known.csv").write_text("\n".join(["Key;Label", *lines]))
    result = cli.json("discover", "blobs", "-k", 4, "--labels", "known.csv", "--out", "run")
    found = [(cluster["name"], cluster["name_source"], cluster["size"]) for cluster in result["clusters"]]
    assert found == [
        ("Zebra", "known", 120),
        ("ant", "known", 40),
        ("cluster 2", "number", 80),
        ("cluster 3", "number", 60),
    ]
    assert [(row["key"], row["given"], row["name"]) for row in read_csv("run/suspects.csv")] == [
        (str(wrong), "ant", "Zebra")
    ]

    Path("truth.csv").write_text(
        "\n".join(["key,label", *(f"{row},{label}" for row, label in enumerate(blobs))])
    )
    assert cli.json("evaluate", "run", "--labels", "truth.csv")["scored_rows"] == 300 - 17


def test_a_copy_of_a_known_image_is_not_scored(cli, photos, tiny_vit):
    (photos / "red/again.png").write_bytes((photos / "red/r00.png").read_bytes())
    Path("known.csv").write_text("key,label\nred/r00.png,red\n")
    result = cli.json("discover", "photos", "-k", 3, "--labels", "known.csv", "-m", tiny_vit, "--out", "run")
    assert (result["images"], result["scored_rows"]) == (37, 35)


def test_the_paper_s_solver_runs_from_the_command(cli, blobs):
    cli.json("discover", "blobs", "-k", 4, "--solver", "paper", "--steps", 20, "--out", "run")
    cli.json("predict", "run", "blobs", "--out", "again.parquet")
    assert pq.read_table("again.parquet") == pq.read_table("run/labels.parquet")


def test_jobs_go_on_after_a_failure_and_are_not_redone(cli, blobs, photos, tiny_vit, paint):
    jobs = '[[job]]\ndata = ["nowhere", "blobs"]\nk = [2, 4]\n'
    jobs += f'[[job]]\ndata = "photos"\nmodels = ["{tiny_vit}"]\nk = 3\n'
    Path("jobs.toml").write_text(jobs)

    def statuses():
        assert cli("discover", "--jobs", "jobs.toml").status == 2
        return [row["status"] for row in read_csv("runs/summary.csv")]

    assert statuses() == ["refused", "refused", "done", "done", "done"]
    summary = read_csv("runs/summary.csv")
    assert ([row["clusters"] for row in summary], summary[4]["accuracy"]) == (["", "", "2", "4", "3"], "1")
    assert statuses()[2:] == ["kept", "kept", "kept"]
    paint(photos / "red/new.png", seed=77)
    Path("runs", summary[2]["job"], "report.html").unlink()
    assert statuses()[2:] == ["done", "kept", "done"]


def test_demo(cli, tiny_vit):
    result = cli.json("demo", "--images", 200, "-m", tiny_vit)
    assert (result["images"], result["n_clusters"], result["scored_rows"]) == (200, 10, 200)
    assert result["accuracy"] > 0.2 and Path("demo-run/report.html").is_file()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("discover photos -k 1 --out run", "2 or more"),
        ("discover photos -k many --out run", "whole number"),
        ("discover photos", "--out"),
        ("discover photos --out photos", "did not write"),
        ("discover photos --out photos/red/r00.png", "is a file"),
        ("discover photos --out run --solver paper", "needs -k"),
        ("discover photos --out run --solver best", "no solver"),
        ("discover photos --out run --steps 5", "--solver paper"),
        ("discover photos --out run --labels none.csv", "not a file"),
        ("discover photos --out run --device tpu9", "not a device"),
        ("discover --jobs jobs.toml -k 3", "--jobs and -k"),
        ("predict photos photos --out a.parquet", "not a run"),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, photos, store, arguments, cause):
    assert cause in cli.refused(*arguments.split())
    assert not Path(store.address).exists()


def test_more_clusters_than_images_keeps_the_vectors(cli, photos, tiny_vit):
    assert "there are 36" in cli.refused("discover", photos, "-k", 37, "-m", tiny_vit, "--out", "run")
    assert not Path("run").exists() and cli.json("embed", photos, "-m", tiny_vit)["computed"] == 0


def test_a_newer_or_damaged_run_is_refused(cli, discover, photos):
    discover()
    Path("run/model.safetensors").write_bytes(b"junk")
    assert "model.safetensors" in cli.refused("predict", "run", photos, "--out", "a.parquet")
    Path("run/run.json").write_text('{"format_version": 2}')
    assert "format version 2" in cli.refused("evaluate", "run")


@pytest.mark.parametrize("out", ["run-18:10", "~/run"])
def test_odd_places_for_the_run(cli, blobs, tmp_path, monkeypatch, out):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    cli.json("discover", "blobs", "-k", 4, f"--out={out}")
    cli.json("predict", out, "blobs", f"--out={out}-2/labels.parquet")
    assert Path(out).expanduser().joinpath("run.json").is_file() and not Path("~").exists()


def test_other_vectors_under_the_same_name_are_not_taken_for_the_run_s(cli, blobs, store):
    Path("jobs.toml").write_text('data = "blobs"\nk = 4')
    cli.json("discover", "--jobs", "jobs.toml")
    shutil.rmtree(Path(store.address))
    np.save("blobs.npy", np.load("blobs.npy")[::-1])
    cli.json("import", "blobs.npy", "--name", "blobs", "--space", "mine")
    assert cli.json("discover", "--jobs", "jobs.toml")["jobs"][0]["status"] == "done"
    cli.json("import", "blobs.npy", "--name", "blobs", "--space", "second")
    assert cli.json("discover", "--jobs", "jobs.toml")["jobs"][0]["status"] == "kept"
