import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from embedstore import InputError
from embedstore.io import places, remote
from layouts import picture, write_files, write_gallery, write_hugging_face, write_img2dataset


@pytest.fixture
def files():
    write_gallery("data/shards", tars=2, each=5)
    write_hugging_face("data/set.parquet", [0, 1, 0])
    write_files("data", {"loose/a b#1.jpg": picture(7), "list.csv": "path,label\nloose/a b#1.jpg,x\n"})
    with zipfile.ZipFile("data/set.zip", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("a/1.jpg", picture(8))
    return "data"


@pytest.mark.parametrize("place", ["web", "s3"])
@pytest.mark.parametrize("source", ["shards/{000..001}.tar", "set.zip", "set.parquet", "list.csv"])
def test_a_url_gives_what_the_disk_does(request, store, tiny_vit, files, place, source, monkeypatch):
    monkeypatch.setattr(remote, "BLOCK_BYTES", 3000)
    server = request.getfixturevalue(place)
    root = server.upload(files) if place == "s3" else f"{server.url}/{files}"
    there, here = (store.embed(f"{folder}/{source}", tiny_vit) for folder in (root, files))
    assert there.table.equals(here.table) and here.counts.computed == 0
    there.image_bytes(0)  # Parquet reads its footer once
    server.requests.clear()
    assert there.image_bytes(len(here) - 1) == here.image_bytes(len(here) - 1)
    assert [(method, bool(part)) for method, _, part in server.requests] == [("GET", source != "list.csv")]


@pytest.mark.parametrize("layout", ["files", "webdataset", "parquet"])
def test_a_folder_in_a_bucket_is_listed_and_read_once(store, tiny_vit, s3, layout):
    url = s3.upload(write_img2dataset("gallery", layout))
    assert store.embed(url, tiny_vit).table.equals(store.embed("gallery", tiny_vit).table)
    s3.requests.clear()
    assert store.embed(url, tiny_vit).counts.cached == 6
    assert {path.strip("/") for _, path, _ in s3.requests} == {s3.name}


def test_passing_errors_are_retried_and_a_lasting_one_is_named_and_tried_next_time(store, tiny_vit, s3):
    url, rng = s3.upload(write_gallery("shards")), np.random.default_rng(0)
    s3.fault = lambda request: 403 if "001.tar" in request.path else 503 if rng.random() < 0.3 else None
    dataset = store.embed(url, tiny_vit)
    assert len(dataset) == 16 and "denied" in dataset.failures[0].reason
    s3.fault = lambda request: None
    assert store.embed(url, tiny_vit).counts.computed == 8


def test_a_file_replaced_on_a_server_is_noticed(store, tiny_vit, web, monkeypatch):
    monkeypatch.setattr(places, "SETTLE_SECONDS", 0)
    write_gallery("shards", tars=2)
    store.embed(f"{web.url}/shards/000.tar", tiny_vit)
    shutil.copy("shards/001.tar", "shards/000.tar")
    assert store.embed(f"{web.url}/shards/000.tar", tiny_vit).counts.computed == 8


def test_a_gallery_moves_to_a_bucket_without_being_read(store, tiny_vit, s3):
    store.embed(write_gallery("shards"), tiny_vit)
    url = s3.upload("shards")
    shutil.rmtree("shards")
    assert store.relocate("shards", url).image_bytes("001.tar/3.jpg") == picture(1003)


@pytest.mark.parametrize("url", ["{}/a.tar?token=secret", "http://me:secret@127.0.0.1/a.tar"])
def test_a_secret_in_a_url_is_neither_sent_nor_kept(store, tiny_vit, web, url):
    with pytest.raises(InputError, match="password or a query") as refusal:
        store.embed(url.format(web.url), tiny_vit)
    assert "=secret" not in str(refusal.value) and not web.requests and not Path(store.address).exists()


def test_what_is_not_there_gets_one_sentence(cli, tiny_vit, web, s3):
    for url in (f"{web.url}/no.tar", f"{s3.bucket}/nothing"):
        assert "does not exist" in cli.refused("embed", url, "-m", tiny_vit)
