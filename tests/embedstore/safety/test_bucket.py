"""The store itself on an S3 server."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import workers
from embedstore import Store
from embedstore.store import bucket
from layouts import write_files
from processes import start


@pytest.fixture
def store(s3, monkeypatch):
    monkeypatch.setenv("EMBEDSTORE_HOME", f"{s3.bucket}/team/store")
    return Store()


def keys(s3, ending):
    listing = s3.client.list_objects_v2(Bucket=s3.name)["Contents"]
    return [found["Key"] for found in listing if found["Key"].endswith(ending)]


def test_the_main_job_and_a_second_machine(cli, store, s3, photos, tiny_vit):
    assert cli.json("discover", photos, "-k", 3, "-m", tiny_vit, "--out", "run")["accuracy"] == 1
    expected = store.dataset("photos").vectors()[:].copy()
    shutil.rmtree("cache")
    assert cli.json("embed", photos, "-m", tiny_vit)["computed"] == 0
    for downloads in (1, 0):
        s3.requests.clear()
        np.testing.assert_array_equal(Store().dataset("photos").vectors(), expected)
        assert sum(path.endswith("c/0/0") for _, path, _ in s3.requests) == downloads


def test_failed_requests_and_lost_replies_lose_nothing(store, s3):
    rng = np.random.default_rng(0)
    s3.fault = lambda request: {0: 500, 1: 503, 2: "lost"}.get(rng.integers(40))
    for number in range(3):
        np.save("in.npy", workers.array(number))
        assert store.import_vectors("in.npy", name=f"set{number}", space="shared").version == 1
    store.compact()
    assert store.remove("set1").vectors == 2 * workers.ROWS
    shutil.rmtree("cache")
    assert workers.check_imports() == 2 and store.verify().ok


def test_a_refused_upload_is_an_error_and_leaves_the_store_sound(cli, store, s3, photos, tiny_vit):
    s3.fault = lambda request: 403 if request.method == "PUT" and "keys.arrow" in request.path else None
    outcome = cli("embed", photos, "-m", tiny_vit)
    assert outcome.status == 1 and "check the credentials" in outcome.err
    s3.fault = lambda request: None
    assert cli.json("verify")["vectors"] == 0 and cli.json("embed", photos, "-m", tiny_vit)["computed"] == 36


def test_verify_reads_the_bucket_and_not_its_cache(store, s3, photos, tiny_vit):
    store.embed(photos, tiny_vit)
    s3.client.put_object(Bucket=s3.name, Key=keys(s3, "c/0/0")[0], Body=bytes(36 * 48 * 2))
    assert "checksum" in store.verify().problems[0] and store.verify(repair=True).ok
    assert store.embed(photos, tiny_vit).counts.computed == 36


def test_a_damaged_copy_in_the_cache_is_never_read_as_vectors(store, photos, tiny_vit):
    expected = store.embed(photos, tiny_vit).vectors()[:].copy()
    next(Path("cache").rglob("c/0/0")).write_bytes(b"short")
    assert store.verify().ok
    np.testing.assert_array_equal(store.dataset("photos").vectors(), expected)


def test_the_cache_keeps_to_its_limit(s3, store, monkeypatch):
    monkeypatch.setenv("EMBEDSTORE_CACHE_GB", "0.000004")
    monkeypatch.setattr(bucket, "TRIM_AFTER_BYTES", 0)
    monkeypatch.setattr(bucket, "IN_USE_SECONDS", 0)
    shelf = Store().layout.shelf
    for number in range(10):
        shelf.write(f"file{number}", bytes([number]) * 1000)
        assert shelf.local(f"file{number}").read_bytes()[0] == number
    assert 3 <= len(list(Path("cache").rglob("file*"))) <= 4


def test_writers_on_several_machines(store):
    processes = [start(workers.import_arrays, [number, number + 1]) for number in range(3)]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 3
    assert workers.check_imports() == 4 and store.verify().ok


def test_a_lease_keeps_others_out_until_its_holder_falls_silent(store, monkeypatch):
    monkeypatch.setattr(bucket, "LEASE_SECONDS", 1.0)
    shelf, waits = store.layout.shelf, []

    def give_up_after_two_lease_times():
        waits.append(1)
        if len(waits) > 40:
            raise TimeoutError

    with shelf.lease(lambda: None), pytest.raises(TimeoutError), shelf.lease(give_up_after_two_lease_times):
        pass
    shelf.write("leases/00000009", b"of a holder that died")
    with shelf.lease(lambda: None):
        assert max(shelf.files("leases")) == "leases/00000010"


def test_trimming_the_cache_never_takes_a_file_on_its_way_up(s3, store, monkeypatch):
    monkeypatch.setenv("EMBEDSTORE_CACHE_GB", "0")
    monkeypatch.setattr(bucket, "TRIM_AFTER_BYTES", 0)
    monkeypatch.setattr(bucket, "IN_USE_SECONDS", -1)
    with Store().layout.shelf.staged("folder") as path:
        write_files(path, {"a.bin": "a", "b.bin": "b", "c.bin": "c"})
    assert len(keys(s3, ".bin")) == 3
