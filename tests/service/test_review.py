import io
import shutil
from pathlib import Path

import numpy as np
import psutil
import pyarrow.csv
import pytest

import processes
from serving import data_uri
from turtle_engine import Run, discover
from turtle_engine.service.corrections import SCHEMA, Corrections, corrected
from turtle_engine.service.grouping import Grouping, How
from turtle_engine.service.review import Review


@pytest.fixture
def run(photos, tiny_vit):
    return discover(photos, "run", n_clusters=3, models=tiny_vit)


def labels(server, run):
    table = pyarrow.csv.read_csv(io.BytesIO(server.get(f"/v1/runs/{run}/labels").content)).to_pydict()
    return dict(zip(table["key"], table["name"], strict=True))


def test_corrections_survive_a_restart_and_carry_over_to_a_larger_dataset(
    serve, run, store, photos, paint, tiny_vit
):
    server = serve("run")
    red, green, blue = (labels(server, "run")[f"{c}/{c[0]}00.png"] for c in ("red", "green", "blue"))
    server.json("/v1/runs/run/rename", {"cluster": red, "name": "=warm"})
    server.json("/v1/runs/run/rename", {"cluster": green, "name": "cool"})
    merged = server.json("/v1/runs/run/merge", {"cluster": blue, "into": "cool"})
    assert [(c["name"], c["size"], c["name_source"]) for c in merged["clusters"]] == [
        ("cool", 24, "known"),
        ("=warm", 12, "known"),
    ]
    server.json("/v1/runs/run/split", {"cluster": "cool"})
    parts = labels(server, "run")
    assert {parts["green/g05.png"], parts["blue/b05.png"]} == {"cool", "cool (2)"} and len(
        {(k[0], v) for k, v in parts.items()}
    ) == 3
    assert server.json("/v1/runs/run/undo", {})["clusters"] == merged["clusters"]
    server.json("/v1/runs/run/move", {"keys": ["red/r01.png"], "into": "cool"})
    expected = {key: "'=warm" if key[0] == "r" else "cool" for key in parts} | {"red/r01.png": "cool"}
    assert labels(server, "run") == expected
    assert server.json("/v1/runs/run/images", cluster="cool", limit=1)[0]["key"] == "red/r01.png"
    for path, body, refusal in [
        ("rename", {"cluster": "cool", "name": "=warm"}, "409"),
        ("rename", {"cluster": "cool", "name": "=WARM"}, "409"),
        ("rename", {"cluster": "cool", "name": "a\nb"}, "400"),
        ("merge", {"cluster": blue, "into": "cool"}, "404"),
        ("move", {"keys": ["red/none.png"], "into": "cool"}, "404"),
    ]:
        assert server.refusal(f"/v1/runs/run/{path}", body).startswith(refusal)
    new = [data_uri(paint(photos / f"0/{colour}.png", colour, 50)) for colour in ("red", "blue")]
    assert [label["name"] for label in server.json("/v1/runs/run/predict", {"images": new})] == [
        "=warm",
        "cool",
    ]

    server.process.kill()
    server.process.join()
    Path(photos, "red/r01.png").rename(photos / "red/renamed.png")
    store.embed(photos, tiny_vit)
    server = serve("run")
    assert labels(server, "run") == expected and server.json("/v1/runs/run")["is_outdated"]
    expected |= {"0/red.png": "'=warm", "0/blue.png": "cool", "red/renamed.png": expected.pop("red/r01.png")}
    job = server.wait_for(server.json("/v1/runs/run/refit", {})["id"], "done")
    assert job["error"] is None and labels(server, job["id"]) == expected
    refitted = Run.open(Path(store.address, "service/runs", job["id"]))
    assert refitted.names == ["=warm", "cool"] and refitted.known_labels()["red/renamed.png"] == "cool"

    server.json(f"/v1/runs/{job['id']}/rename", {"cluster": "cool", "name": "only in the refit"})
    discover(photos, "run", n_clusters=3, models=tiny_vit, seed=1)  # the operator's own rerun knows no labels
    assert labels(server, "run") == expected


def test_jobs_are_cancelled_fail_with_a_cause_and_survive_a_kill(serve, store, photos, tiny_vit):
    store.embed(photos, tiny_vit)
    server = serve(WAITING_JOBS=3)
    first, second, third = (
        server.json("/v1/jobs", {"dataset": "photos", "n_clusters": k})["id"] for k in (2, 3, 99)
    )
    assert server.refusal("/v1/jobs", {"dataset": "photos"}).startswith("429")
    server.wait_for(first, "running")
    server.json(f"/v1/jobs/{first}/cancel", {})
    server.wait_for(second, "running")
    processes.wait_until(
        lambda: any(
            second in p.cmdline()
            for p in psutil.Process(server.process.pid).children()
            if p.status() != "zombie"
        )
    )
    [worker] = psutil.Process(server.process.pid).children()
    server.process.kill()
    server.process.join()
    processes.wait_until(lambda: not worker.is_running() or worker.status() == "zombie")

    server = serve()
    processes.wait_until(lambda: server.json(f"/v1/jobs/{second}")["progress"])
    assert "99" in server.wait_for(third)["error"]
    assert [job["state"] for job in server.json("/v1/jobs")] == ["failed", "done", "cancelled"]
    assert (
        server.json("/v1/runs") == [second]
        and [c["size"] for c in server.json(f"/v1/runs/{second}")["clusters"]] == [12] * 3
    )


def test_a_bundle_predicts_as_the_command_does(serve, cli, run, photos):
    settings = [
        "--student",
        "test_resnet",
        "--no-pretrained",
        "--image-size",
        32,
        "--views",
        1,
        "--epochs",
        2,
    ]
    cli.json("distill", "--from-run", "run", *settings, "--out", "model")
    cli.json("predict", "model", "photos", "--out", "found.csv")
    found, server = pyarrow.csv.read_csv("found.csv").to_pydict(), serve("model")
    answers = server.json(
        "/v1/bundles/model/predict", {"images": [data_uri(photos / key) for key in found["key"]]}
    )
    assert [answer["name"] for answer in answers] == found["name"]
    assert [answer["confidence"] for answer in answers] == pytest.approx(found["confidence"], abs=1e-5)
    assert server.refusal("/v1/bundles/model/predict", {"images": [data_uri(b"x")]}).startswith(
        "400 Cannot use input 0"
    )


def grouped(clusters, saved, given=None):
    """`saved` has, for each image, None if it is new, or its name, how it got it, and what it was given."""
    rows = [dict(zip(("name", "how", "given"), row or (), strict=False)) for row in saved]
    fitted = Grouping(["a", "b"], np.array(clusters), np.zeros(len(saved), np.int8), np.ones(len(saved)))
    labels = pyarrow.array(given or [None] * len(saved), pyarrow.string())
    grouping = corrected(pyarrow.Table.from_pylist(rows, SCHEMA), labels, fitted, set())
    return [grouping.names[group] for group in grouping.groups]


def test_what_a_new_run_in_the_same_folder_inherits():
    moved, member, untouched = ("x", How.MOVED), ("y", How.MEMBER), ("a", How.UNTOUCHED)
    assert grouped([0] * 4, [moved, moved, member, None]) == ["x", "x", "y", "x"]
    assert grouped([0] * 4, [moved, untouched, untouched, None]) == ["x", "a", "a", "a"]
    assert grouped([0] * 3, [moved, moved, untouched]) == ["x", "x", "a"]
    assert grouped([0, 1], [("b", How.MEMBER), None]) == ["b", "b (2)"]
    assert grouped([0, 1], [("B", How.MEMBER), None]) == ["B", "b (2)"]
    renamed = ("y", How.GIVEN, "old")
    assert grouped([0] * 4, [renamed] * 3 + [moved], ["old", "new", None, "new"]) == ["y", "new", "a", "x"]


def test_a_renamed_class_of_given_labels_stays_whole(store, photos, tiny_vit):
    shutil.copy(photos / "red/r00.png", photos / "red/copy.png")

    def reopened(given):
        run = discover(photos, "run", n_clusters=3, models=tiny_vit, labels=given)
        return Review(run, Path("corrections.parquet"), given, store)

    given = {"red/r00.png": "cluster 1"}
    review = reopened(given)
    assert review.run.names == ["cluster 1", "cluster 1 (2)", "cluster 2"]
    review.change(lambda grouping: grouping.renamed("cluster 1", "warm"))
    assert len(reopened(given | {"red/r05.png": "cluster 1"}).grouping.rows_of("warm")) == 13


def test_a_refit_overrules_examples_but_not_people(store, photos, tiny_vit):
    dataset = store.embed(photos, tiny_vit)
    how = np.array([How.EXAMPLE, How.EXAMPLE, How.MOVED, How.GIVEN] + [How.MEMBER] * 32, np.int8)
    known = Corrections.of(dataset, pyarrow.array(["dog"] * 36), how).known()
    after = (
        known.after_refit(dataset, pyarrow.chunked_array([["dog"] + ["wolf"] * 35]))
        .divided(dataset)[0]
        .to_pydict()
    )
    assert after["name"][:5] == ["dog", "wolf", "dog", "dog", "wolf"]
    assert after["how"][:5] == [How.EXAMPLE, How.UNTOUCHED, How.MOVED, How.MOVED, How.UNTOUCHED]
