import hashlib
import io
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pyarrow as pa
import pytest
from PIL import Image

import processes
from embedstore import Store
from embedstore.arrays import unit_length
from layouts import picture, write_files
from serving import data_uri


def vectors(reply):
    return np.array([item.embedding for item in reply.data])


def test_the_openai_client_shares_one_cache_with_the_command(
    serve, store, photos, tiny_clip, tiny_vit, forward_passes
):
    server, name = serve(), Path(tiny_clip).name
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    red, green = (sorted(Path(photos, colour).iterdir()) for colour in ("red", "green"))

    uploaded = client.embeddings.create(
        model=name, input=list(map(data_uri, red)), extra_body={"modality": "image"}
    )
    words = client.embeddings.create(
        model=name, input=["a heron", "ein Reiher", "a heron"], encoding_format="float"
    )
    assert server.metric("computed_total") == 12 + 2 and [item.index for item in words.data] == [0, 1, 2]
    dataset = store.embed(photos / "red", tiny_clip)
    assert dataset.counts.computed == 0 and not forward_passes
    np.testing.assert_array_equal(vectors(uploaded), unit_length(dataset.vectors()[:]))
    np.testing.assert_allclose(
        vectors(words)[:2], unit_length(store.embed_texts(["a heron", "ein Reiher"], tiny_clip)), atol=1e-7
    )

    dataset = store.embed(photos / "green", [tiny_clip, tiny_vit])
    assert [model.id for model in client.models.list()] == [name, Path(tiny_vit).name]
    for model in (tiny_clip, tiny_vit):
        cached = client.embeddings.create(model=Path(model).name, input=list(map(data_uri, green)))
        np.testing.assert_array_equal(vectors(cached), unit_length(dataset.vectors(model)[:]))
    assert (server.metric("computed_total"), server.metric("hits_total"), server.metric("queue")) == (
        14,
        24,
        0,
    )
    assert server.json("/embeddings", {"input": data_uri(red[0])})["data"][0]["embedding"] == pytest.approx(
        vectors(uploaded)[0]
    )
    with pytest.raises(openai.BadRequestError, match="no text tower"):
        client.embeddings.create(model=Path(tiny_vit).name, input="a heron")


def test_misses_are_batched_and_computed_once_and_are_what_the_command_computes(serve, tmp_path, tiny_clip):
    server, images = serve(), [picture(seed) for seed in range(24)]
    with ThreadPoolExecutor(48) as pool:
        replies = list(
            pool.map(lambda data: server.json("/embeddings", {"input": data_uri(data)}), images * 2)
        )
    served = np.array([reply["data"][0]["embedding"] for reply in replies])
    assert server.metric("computed_total") == 24 and server.metric("batches_total") < 24
    np.testing.assert_array_equal(served[:24], served[24:])

    write_files("images", {f"{number:02}.jpg": data for number, data in enumerate(images)})
    fresh = unit_length(Store(tmp_path / "other").embed("images", tiny_clip).vectors()[:])
    assert ((served[:24] @ fresh.T).argmax(1) == np.arange(24)).all() and np.vecdot(
        served[:24], fresh
    ).min() > 0.999


def test_bulk_lookup_says_what_is_missing(serve, store, photos, tiny_clip):
    server, dataset = serve(), store.embed(photos, tiny_clip)
    hashes = [hashlib.sha256(b"%d" % number).digest() for number in range(9000)]
    rows = np.random.default_rng(0).choice(9000, 36, replace=False)
    for row, digest in zip(rows, dataset.column("hash").to_pylist(), strict=True):
        hashes[row] = digest
    table = pa.ipc.open_stream(
        server.post("/v1/lookup", json={"hashes": [h.hex() for h in hashes]}).content
    ).read_all()
    assert table["hash"].to_pylist() == hashes and set(np.flatnonzero(table["found"])) == set(rows)
    assert table["embedding"].null_count == 9000 - 36
    np.testing.assert_array_equal(table["embedding"].take(rows).to_pylist(), dataset.vectors())
    assert len(pa.ipc.open_stream(server.post("/v1/lookup", json={"hashes": []}).content).read_all()) == 0


def test_uploads_outlast_sigterm_and_upkeep(serve, store, photos, tiny_clip, cli):
    server, files = serve(), sorted(photos.rglob("*.png"))
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.json, "/embeddings", {"input": list(map(data_uri, files[:30]))})
        processes.wait_until(lambda: answer.done() or server.metric("queue"))
        server.stop()
    assert len(answer.result()["data"]) == 30 and store.embed(photos, tiny_clip).counts.computed == 6

    store.remove("photos")
    store.remove(unused=True)
    assert {row.space.name: row.vectors for row in store.usage()} == {tiny_clip: 30, "uploads": 30}
    assert cli("verify").status == cli("rm", "--model", "uploads").status == cli("rm", "--unused").status == 0
    assert store.usage() == []


def test_removed_vectors_are_computed_again_and_no_name_means_two_models(
    serve, store, photos, tiny_clip, tiny_vit
):
    name = Path(tiny_clip).name
    twin = shutil.copytree(tiny_vit, Path("elsewhere", name).absolute())
    server, dataset = serve(), store.embed(photos, [tiny_clip, twin])
    listed = [model["id"] for model in server.json("/models")["data"]]
    assert listed == server.json("/v1/datasets")[0]["models"] == [name, f"{name}-{dataset.spaces[1].id[:6]}"]

    assert server.post("/v1/lookup", json={"hashes": []}).is_success
    store.embed(photos / "red", twin)
    store.remove("photos")
    body = {"input": data_uri(photos / "blue/b00.png")}
    assert server.json("/embeddings", body)["data"] and server.metric("computed_total") == 1
    shutil.rmtree(twin)
    refusal = server.refusal("/embeddings", body | {"model": listed[1]})
    assert refusal.startswith("503") and "elsewhere" not in refusal


def test_bad_requests_and_limits(serve):
    server = serve(QUEUE=4, BODY_BYTES=200_000)
    Image.new("1", (9000, 8000)).save(giant := io.BytesIO(), "PNG")
    good = data_uri(picture(0))
    for body, expected in [
        ({"input": [good, data_uri(b"no image")]}, "400 Cannot use input 1: the file is not an image"),
        ({"input": "data:image/png;base64,@@"}, "400 Input 0 is not an image in base64"),
        ({"input": "/etc/hostname.jpg", "modality": "image"}, "400 Input 0 is not an image"),
        ({"input": [good, "a heron"]}, "400 The input mixes"),
        ({"input": "https://images.invalid/a.jpg"}, "400 A URL could be an image or a text"),
        ({"input": " "}, "400 A text is empty"),
        ({"input": []}, "400 input"),
        ({"input": "a", "model": "timm:resnet18"}, "400 This server has no model"),
        ({"input": "a", "model": "."}, "400 This server has no model"),
        ({"input": "a", "dimensions": 3}, "400 '"),
        ({"input": ["a"] * 257}, "413 input: List should have at most 256"),
        ({"input": "a" * 10_001}, "413 A text is over"),
        ({"input": "a" * 200_001}, "413 The body is over"),
        ({"input": data_uri(giant.getvalue())}, "413 An image is over the limit of 64 megapixels"),
        ({"input": list("abcde")}, "429 The model's queue"),
    ]:
        assert server.refusal("/v1/embeddings", body).startswith(expected)
    as_json = {"Content-Type": "application/json"}
    for content, expected in [
        (iter([b" " * 150_000] * 2), "413"),
        (b"[" * 100_000, "400"),
        (b'{"input": "\\ud800"}', "400"),
    ]:
        assert server.refusal("/v1/embeddings", content=content, headers=as_json).startswith(expected)
    assert "Content-Type" in server.refusal("/v1/embeddings", content=b'{"input": "a"}')
    processes.wait_until(lambda: server.metric("queue") == 0)
    assert len(server.json("/v1/embeddings", {"input": [good, good]})["data"]) == 2
