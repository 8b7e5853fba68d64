"""What everything.py times: each feature by each route, in an order in which they can run."""

import asyncio
import base64
import json
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import everything_peers as peers
from embedstore import Store
from everything_inputs import CLASSES
from load import call, drive, embedding_request, request
from retrieval import build_index, dedup, search, transfer_set
from transfer_engine import predict as predict_bundle
from turtle_engine import discover, evaluate, predict

REQUEST_IMAGES, CLIENTS = 64, 2
TEXT = "a bee on a flower"


@dataclass(frozen=True)
class Feature:
    """Each route works in a folder of its own, beside the inputs. Without a `command` it is not timed.

    `python` and `peer` take the inputs. `http` takes the inputs and a port, gets ready, and returns the work.
    """

    name: str
    python: Callable
    command: str | None = None
    unit: str = "rows"
    needs: tuple[str, ...] = ()
    http: Callable | None = None
    peer: tuple[str, Callable] | None = None


def answer(port, path, body=None):
    status, content, _ = call(port, request(path, body))
    assert status < 300, content
    return json.loads(content)


def sending(folder, message_of):
    def prepare(inputs, port):
        images = [file.read_bytes() for file in inputs.image_files(folder)]
        messages = [message_of(images[n : n + REQUEST_IMAGES]) for n in range(0, len(images), REQUEST_IMAGES)]
        return lambda: asyncio.run(drive(port, messages, CLIENTS))

    return prepare


def labelling(path):
    return sending(
        "images", lambda batch: request(path, {"images": [base64.b64encode(b).decode() for b in batch]})
    )


def searching(dataset, field, first, then):
    def prepare(inputs, port):
        answer(port, "/v1/search", {"dataset": dataset, field: first})  # a server has its datasets open
        return lambda: answer(port, "/v1/search", {"dataset": dataset, field: then})

    return prepare


def run_job(port):
    job = answer(port, "/v1/jobs", {"dataset": "rows", "n_clusters": CLASSES})
    while (job := answer(port, f"/v1/jobs/{job['id']}"))["state"] in ("queued", "running"):
        time.sleep(0.1)
    assert job["state"] == "done", job


def import_file(inputs, file, name, space):
    Store().import_vectors(inputs / f"{file}.npy", name=name, space=space)


def embed(inputs):
    Store().embed(inputs / "images", inputs.model("tiny"), name="tiles")


def embed_with_clip(inputs):
    np.save(
        inputs / "clip.npy", Store().embed(inputs / "images", inputs.model("clip"), name="shots").vectors()[:]
    )


uploading = sending("uploads", lambda batch: embedding_request(batch, "tiny"))
EMBED = "embed ../images --model ../../tiny --name tiles"

_FEATURES = [
    Feature("embed", embed, EMBED, "images", http=uploading, peer=("timm with a DataLoader", peers.embed)),
    Feature("embed-again", embed, EMBED, "images", ("embed",), uploading),
    Feature(
        "import",
        lambda inputs: import_file(inputs, "first", "rows", "first"),
        "import ../first.npy --name rows --space first",
        peer=("NumPy, a copy", peers.copy),
    ),
    Feature("rows", lambda inputs: import_file(inputs, "second", "rows", "second"), needs=("import",)),
    Feature(
        "export",
        lambda _: Store().export("rows", "vectors.parquet"),
        "export rows --out vectors.parquet",
        needs=("import",),
        peer=("pyarrow", peers.export),
    ),
    Feature(
        "discover",
        lambda _: discover("rows", "run", n_clusters=CLASSES),
        f"discover rows -k {CLASSES} --out run",
        needs=("rows",),
        http=lambda _, port: lambda: run_job(port),
        peer=("FAISS k-means, 10 restarts", peers.discover),
    ),
    Feature(
        "predict",
        lambda _: predict("run", "rows", "labels.parquet"),
        "predict ../python/run rows --out labels.parquet",
        needs=("discover",),
        peer=("NumPy, nearest centre", peers.predict),
    ),
    Feature("tiles-run", lambda _: discover("tiles", "tiles-run", n_clusters=2), needs=("embed",)),
    Feature(
        "predict-images",
        lambda inputs: predict("tiles-run", inputs / "images", "images.parquet"),
        "predict ../python/tiles-run ../images --out images.parquet",
        "images",
        ("tiles-run",),
        labelling("/v1/runs/tiles-run/predict"),
    ),
    Feature(
        "evaluate",
        lambda inputs: evaluate("run", inputs / "labels.csv"),
        "evaluate ../python/run --labels ../labels.csv",
        needs=("discover",),
        peer=("KMeans and a probe", peers.evaluate),
    ),
    Feature("gallery", lambda inputs: [import_file(inputs, n, n, "web") for n in ("gallery", "queries")]),
    Feature(
        "search-exact",
        lambda _: search("gallery", queries="queries", exact=True, out="hits.parquet"),
        "search gallery --queries queries --exact --out hits.parquet",
        "gallery rows",
        ("gallery",),
        peer=("FAISS, flat", peers.search_exactly),
    ),
    Feature(
        "index",
        lambda _: build_index("gallery"),
        "index gallery",
        "gallery rows",
        ("gallery",),
        peer=("FAISS, untuned", peers.index),
    ),
    Feature(
        "search-index",
        lambda _: search("gallery", key="0"),
        "search gallery --key 0",
        "gallery rows",
        ("index",),
        searching("gallery", "key", "1", "0"),
        ("FAISS", peers.search_index),
    ),
    Feature("shots", embed_with_clip),
    Feature(
        "search-text",
        lambda _: search("shots", text=TEXT),
        f"search shots --text '{TEXT}'",
        "images",
        ("shots",),
        searching("shots", "text", "a boat", "a cat on a sofa"),
        ("open_clip and FAISS", peers.search_new_text),
    ),
    Feature(
        "search-text-again",
        lambda _: search("shots", text=TEXT),
        f"search shots --text '{TEXT}'",
        "images",
        ("search-text",),
        searching("shots", "text", TEXT, TEXT),
        ("FAISS, flat", peers.search_cached_text),
    ),
    Feature(
        "dedup",
        lambda _: dedup("gallery"),
        "dedup gallery",
        "gallery rows",
        ("gallery",),
        peer=("FAISS, range search", peers.dedup),
    ),
    Feature("dedup-images", lambda _: dedup("tiles"), "dedup tiles", "images", ("embed",)),
    Feature(
        "transfer-set",
        lambda inputs: transfer_set("queries", "gallery", inputs.counts["gallery rows"] // 10, "drawn"),
        "transfer-set --queries queries --gallery gallery --size {tenth} --name drawn",
        "gallery rows",
        ("gallery",),
        peer=("FAISS, flat", peers.transfer_set),
    ),
    Feature(
        "verify",
        lambda _: Store().verify(),
        "verify",
        needs=("rows", "gallery"),
        peer=("hashlib", peers.verify),
    ),
    Feature(
        "ls",
        lambda _: Store().datasets(),
        "ls",
        needs=("rows", "gallery"),
        http=lambda _, port: lambda: answer(port, "/v1/datasets"),
    ),
    Feature(
        "predict-bundle",
        lambda inputs: predict_bundle(inputs.model("bundle"), inputs / "images", "student.parquet"),
        "predict ../../bundle ../images --out student.parquet",
        "images",
        http=labelling("/v1/bundles/bundle/predict"),
        peer=("ONNX Runtime", peers.predict_bundle),
    ),
]
FEATURES = {feature.name: feature for feature in _FEATURES}


def with_needs(names):
    """These features and all that must come before them, in order."""
    needed = set(names)
    for feature in reversed(_FEATURES):
        if feature.name in needed:
            needed.update(feature.needs)
    return [feature for feature in _FEATURES if feature.name in needed]
