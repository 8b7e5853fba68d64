"""Measuring one feature by one route."""

import multiprocessing
import os
import shlex
import shutil
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import psutil

from everything_features import FEATURES
from harness import own_megabytes, run_command

# Each call gets a new process, forked from one that has only imported the libraries.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "embedstore.extraction.lanes"])
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])
)


class Cost(NamedTuple):
    wall: float
    cpu: float
    megabytes: float


def by_command(feature, inputs):
    arguments = shlex.split(feature.command.format(tenth=inputs.counts[feature.unit] // 10))
    folder, before = with_the_store_so_far(inputs, "cli"), os.times()
    seconds, megabytes = run_command(folder, *arguments)
    return Cost(seconds, sum(os.times()[2:4]) - sum(before[2:4]), megabytes)


def by_call(feature, inputs, route):
    """`route` is "python" or "peer". Memory is what the call adds to the imported libraries'."""
    with ProcessPoolExecutor(1, _FORKS) as pool:
        process = psutil.Process(pool.submit(os.getpid).result())
        before = own_megabytes(process)
        (wall, cpu), peak = _watch(pool.submit(_call, feature.name, inputs, route), process)
    return Cost(wall, cpu, max(peak - before, 0))


def by_http(feature, inputs, port, server):
    work = feature.http(inputs, port)
    with ThreadPoolExecutor(1) as pool:
        (wall, cpu), peak = _watch(pool.submit(_clocks, work, server), server)
    return Cost(wall, cpu, peak)


def with_the_store_so_far(inputs, route):
    """The route's folder, with a copy of the Python route's store. Files there never change, so links do."""
    store, original = inputs / route / "store", inputs / "python/store"
    shutil.rmtree(store, ignore_errors=True)
    store.parent.mkdir(exist_ok=True)
    if original.exists():
        shutil.copytree(original, store, copy_function=os.link)
    return store.parent


def _call(name, inputs, route):
    (folder := inputs / route).mkdir(exist_ok=True)
    os.chdir(folder)
    os.environ["EMBEDSTORE_HOME"] = str(folder / "store")
    work = FEATURES[name].python if route == "python" else FEATURES[name].peer[1]
    return _clocks(lambda: work(inputs), psutil.Process())


def _clocks(work, process):
    cpu, start = _cpu_seconds(process), time.perf_counter()
    work()
    return time.perf_counter() - start, _cpu_seconds(process) - cpu


def _cpu_seconds(process):
    return sum(process.cpu_times()[:4])  # with those of the children that have ended


def _watch(future, process):
    peak = own_megabytes(process)
    while wait([future], timeout=0.02).not_done:
        peak = max(peak, own_megabytes(process))
    return future.result(), max(peak, own_megabytes(process))
