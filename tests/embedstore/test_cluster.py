"""On a real Ray cluster, on loopback."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest

from embedstore import Store
from layouts import write_gallery
from processes import wait_until

# These, and the file in its home, keep Ray from looking for a public address or a cloud's metadata.
PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
PRIVATE |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory(prefix="ray") as home, socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
        spare.close()
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        options = f"--head --block --port={port} --num-cpus=2 --num-gpus=0 --include-dashboard=false"
        options += f" --node-ip-address=127.0.0.1 --object-store-memory=100000000 --temp-dir={home}"
        with Path(home, "log").open("w") as log:
            head = psutil.Popen(
                [sys.executable, "-m", "ray.scripts.scripts", "start", *options.split()],
                env=os.environ | PRIVATE | {"HOME": home, "PYTHONUNBUFFERED": "1"},
                stdout=log,
                stderr=log,
            )
        try:
            wait_until(lambda: "runtime started" in Path(home, "log").read_text() or head.poll() is not None)
            assert head.poll() is None, Path(home, "log").read_text()
            head.address = f"127.0.0.1:{port}"
            yield head
        finally:
            for process in [*head.children(recursive=True), head] if head.poll() is None else ():
                process.kill()


def run_on(cluster, *arguments, **settings):
    command = [sys.executable, "-m", "cli", *map(str, arguments), "--ray", cluster.address]
    return subprocess.Popen(command, env=os.environ | PRIVATE | settings, stdout=subprocess.PIPE, text=True)


def test_a_worker_killed_mid_run_costs_no_row_and_repeats_no_committed_work(cluster, store, tiny_vit):
    write_gallery("gallery", tars=4, each=1000)
    command = run_on(cluster, "embed", "gallery", "-m", tiny_vit, "--batch-size", 1)
    wait_until(lambda: store.usage() or command.poll() is not None)
    victim = next(p for p in cluster.children(recursive=True) if "ray::_call" in "".join(p.cmdline()))
    victim.send_signal(signal.SIGKILL)
    assert store.usage()[0].vectors < 4000
    assert (
        command.communicate(timeout=240)[0].startswith("4,000 images, 0 skipped") and command.returncode == 0
    )

    assert store.usage()[0].vectors == 4000 and store.verify().ok
    alone = Store("alone").embed("gallery/003.tar", tiny_vit)
    np.testing.assert_allclose(store.dataset("gallery").vectors()[3000:], alone.vectors(), atol=0.05)


def test_discovery_jobs_and_a_failure_among_them(cluster, photos, tiny_vit):
    Path("jobs.toml").write_text(
        f'out = "runs"\n[[job]]\ndata = "photos/"\nmodels = ["{tiny_vit}"]\nk = [3, 4, 99]'
    )
    command = run_on(cluster, "discover", "--jobs", "jobs.toml")
    table = command.communicate(timeout=240)[0]
    assert (table.count(" done "), table.count(" refused "), command.returncode) == (2, 1, 2)
    assert len(list(Path("runs").glob("*/report.html"))) == 2


def test_a_wrong_token_is_named(cluster, photos, tiny_vit, capfd):
    assert run_on(cluster, "embed", photos, "-m", tiny_vit, RAY_AUTH_TOKEN="wrong").wait(120) == 2
    assert "wants its token" in capfd.readouterr().err
