"""Real processes, stopped at bad moments. benchmarks/soak.py does this 200 times."""

import itertools
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import workers
from embedstore import Store
from layouts import write_gallery
from processes import command, command_killed_at, start, wait_until

IMAGES = 1500


@pytest.fixture(scope="module")
def gallery(tmp_path_factory, tiny_vit):
    """The tars, and their vectors from a run that nothing disturbed."""
    folder = tmp_path_factory.mktemp("interrupted")
    source = write_gallery(folder / "gallery", tars=3, each=IMAGES // 3)
    return source, np.float32(Store(folder / "store").embed(source, tiny_vit).vectors())


def held(store):
    return sum(row.vectors for row in store.usage())


def assert_only_the_rest_is_computed(store, gallery, model):
    assert store.verify().ok
    before, dataset = held(store), store.embed(gallery[0], model)
    assert (dataset.counts.computed, held(store)) == (IMAGES - before, IMAGES)
    np.testing.assert_allclose(dataset.vectors(), gallery[1], atol=0.05)


def test_kill_9_loses_only_what_was_not_yet_committed(store, gallery, tiny_vit):
    arguments, before = ["embed", gallery[0], "-m", tiny_vit, "--batch-size", 2], 0
    for delay in np.random.default_rng(0).uniform(0, 0.05, 4):
        process = start(command, arguments, {"embedstore.store.writer.COMMIT_SECONDS": 0})
        wait_until(lambda: held(store) > before)  # noqa: B023
        time.sleep(delay)
        committed = held(store)
        process.kill()
        process.join()
        before = held(store)
        assert process.exitcode == -signal.SIGKILL and before >= committed and store.verify().ok
    assert_only_the_rest_is_computed(store, gallery, tiny_vit)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_and_pre_emption_keep_work_that_was_not_yet_committed(store, gallery, tiny_vit, stop):
    settings = {"embedstore.store.writer.COMMIT_SECONDS": 999}
    process = start(
        workers.command_that_signals_itself, stop, ["embed", gallery[0], "-m", tiny_vit], settings
    )
    process.join()
    assert process.exitcode == 128 + stop and workers.IMAGES_BEFORE_SIGNAL <= held(store) < IMAGES
    assert_only_the_rest_is_computed(store, gallery, tiny_vit)


@pytest.mark.parametrize("arguments", [["compact"], ["rm", "set1"], ["verify", "--repair"]])
def test_maintenance_survives_a_kill_at_every_step(store, arguments):
    for number in range(3):
        np.save("in.npy", workers.array(number))
        store.import_vectors("in.npy", name=f"set{number}", space="shared")
    if arguments[0] == "rm":
        store.compact()  # so that a segment has to be rewritten
    elif arguments[0] == "verify":
        next(Path(store.address).rglob("zarr.json")).unlink()
    shutil.copytree(store.address, "before")

    for step in itertools.count(1):
        shutil.rmtree(store.address)
        shutil.copytree("before", store.address)
        (process := start(command_killed_at, step, arguments)).join()
        assert workers.check_imports() >= (2 if arguments[0] == "rm" else 3)
        assert store.verify(repair=arguments[0] == "verify").ok
        assert store.compact().vectors == workers.ROWS * workers.check_imports()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
    assert step > 5


def test_a_full_disk_is_a_clear_error_and_leaves_the_store_sound(gallery, tiny_vit):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("this system does not let a test mount a small disk")
    Path("disk").mkdir()
    script = """mount -t tmpfs -o size=200k small disk || exit 77
        "$@"; status=$?; cp -r disk/store copy
        cat /dev/zero > disk/rest 2> /dev/null; "$1" -m cli rm --unused --store disk/store; exit $status"""
    embed = "from embedstore.store import writer; writer.SEGMENT_BYTES = 20000; import cli.__main__"
    arguments = [sys.executable, "-c", embed, "embed", gallery[0], "-m", tiny_vit, "--store", "disk/store"]
    result = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "sh", *arguments], capture_output=True, text=True
    )
    if result.returncode == 77:
        pytest.skip("this system does not let a test mount a small disk")
    assert result.returncode == 1 and "is full" in result.stderr and "Traceback" not in result.stderr
    assert result.stdout.startswith(f"Removed {held(Store('copy'))} vectors") and held(Store("copy")) > 0
    assert_only_the_rest_is_computed(Store("copy"), gallery, tiny_vit)
