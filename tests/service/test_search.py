import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from retrieval import build_index, search
from serving import data_uri


def test_search_answers_as_the_command_does(serve, store, photos, paint, tiny_vit, tiny_clip):
    server, dataset = serve(), store.embed(photos, [tiny_vit, tiny_clip])
    query = paint("query.png", "green", 99)
    for ours, theirs in [
        ({"text": "a heron"}, {"text": "a heron"}),
        ({"image": data_uri(query)}, {"image": query}),
        ({"key": "red/r03.png", "where": ["label!=red"]}, {"key": "red/r03.png", "where": "label!=red"}),
        ({"vector": (1e300 * dataset.vectors()[5].astype(float)).tolist()}, {"key": dataset.keys[5]}),
    ]:
        hits = server.json("/v1/search", {"dataset": "photos", "k": 5} | ours)["hits"]
        expected = search("dataset:photos", k=5, store=store, **theirs).hits.to_pydict()
        assert [(hit["key"], hit["label"]) for hit in hits] == list(
            zip(expected["key"], expected["label"], strict=True)
        )
        assert [hit["score"] for hit in hits] == pytest.approx(expected["score"], abs=1e-5)

    paint(photos / "green/new.png", "green", 99)
    store.embed(photos, [tiny_vit, tiny_clip])
    assert (
        server.json("/v1/search", {"dataset": "photos", "image": data_uri(query)})["hits"][0]["key"]
        == "green/new.png"
    )
    for body, expected in [
        ({}, "400 Say what to look for"),
        ({"text": "a", "k": 5001}, "413 k"),
        ({"vector": [1, 2]}, "400 The queries have shape"),
        ({"text": "a", "filter": "label=red"}, "400 filter"),
        ({"text": "a", "where": ["path~tmp"]}, "400 'photos' has no column 'path'"),
    ]:
        assert server.refusal("/v1/search", {"dataset": "photos"} | body).startswith(expected)


def test_an_index_is_used_once_it_is_built(serve, store):
    rng = np.random.default_rng(0)
    np.save("rows.npy", rows := (rng.normal(size=(20_000, 4)) @ rng.normal(size=(4, 32))).astype(np.float32))
    store.import_vectors("rows.npy", name="rows", space="mine")
    server, body = serve(), {"dataset": "rows", "vector": rows[7].tolist(), "k": 1}
    before = server.json("/v1/search", body)
    build_index("rows", store=store)
    after = server.json("/v1/search", body)
    assert (before["method"], after["method"]) == ("exact", "index") and before["hits"][0]["key"] == after[
        "hits"
    ][0]["key"] == "7"
    assert "was imported" in server.refusal("/v1/search", {"dataset": "rows", "text": "a"})


def test_clip_retrieval_s_requests(serve, store, photos, tiny_clip):
    server, dataset = serve(), store.embed(photos, tiny_clip)
    unused = dict.fromkeys(["text", "image", "image_url", "embedding_input"])
    flags = {
        "deduplicate": False,
        "use_safety_model": True,
        "use_violence_detector": True,
        "use_mclip": False,
    }
    settings = {
        "aesthetic_score": 9,
        "aesthetic_weight": 0.5,
        "modality": "image",
        "num_images": 2,
        "num_result_ids": 4,
    }

    def ask(**query):  # with no Content-Type, as its client does
        return server.post(
            "/knn-service", content=json.dumps(unused | flags | settings | {"indice_name": None} | query)
        ).json()

    assert server.json("/indices-list") == ["photos"]
    hits = ask(text="", image=base64.b64encode(dataset.image_bytes(20)).decode())
    assert (hits[0]["id"], hits[0]["image_path"]) == (20, dataset.keys[20]) and hits[0]["similarity"] > 0.999
    assert [sorted(hit) for hit in hits] == [["id", "image", "image_path", "similarity"]] * 2 + [
        ["id", "similarity"]
    ] * 2
    assert Image.open(io.BytesIO(base64.b64decode(hits[0]["image"]))).size == dataset.image(20).size
    assert [hit["id"] for hit in ask(embedding_input=dataset.vectors()[20].tolist(), deduplicate=True)] == [
        20
    ]
    assert len(ask(text="a heron", indice_name="photos", aesthetic_score="")) == 4
    [about] = server.post("/metadata", content=json.dumps({"indice_name": "photos", "ids": [3]})).json()
    assert (about["id"], about["metadata"]["image_path"]) == (3, dataset.keys[3])


def test_a_served_image_keeps_no_metadata_and_a_changed_one_is_not_served(serve, store, tiny_clip):
    Path("trip").mkdir()
    exif = Image.Exif()
    exif[270] = "taken at home"
    Image.new("RGB", (600, 300)).save("trip/a b&c.jpg", exif=exif, comment="taken at home")
    store.embed("trip", tiny_clip)
    server, query = serve(), {"key": "a b&c.jpg", "size": 100}
    served = server.get("/v1/datasets/trip/image", params=query).content
    assert Image.open(io.BytesIO(served)).size == (100, 50) and b"home" not in served
    Image.new("RGB", (9, 9)).save("trip/a b&c.jpg")
    assert server.refusal("/v1/datasets/trip/image", params=query).startswith("404")
