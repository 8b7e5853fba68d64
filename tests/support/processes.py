"""Real processes that start at once: they are forked from a server that has imported everything."""

import multiprocessing
import os
import signal
import sys
import time
from importlib import import_module

import pytest

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["cli.main", "embedstore.store.store", "embedstore.extraction.lanes", "zarr", "pytest"]
)


def start(function, *arguments):
    """`function` must be one of this folder's, so that the child can import it."""
    process = _context.Process(target=_enter, args=(dict(os.environ), function, arguments), daemon=True)
    process.start()
    return process


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def command(arguments, settings=None):
    """The real command. `settings` overrides constants, by their dotted names."""
    for name, value in (settings or {}).items():
        module, _, constant = name.rpartition(".")
        setattr(import_module(module), constant, value)
    sys.argv = ["embedstore", *map(str, arguments)]
    import_module("cli.main").main()


def command_killed_at(step, arguments):
    """The real command, with kill -9 just before its `step`th change to a folder's names."""

    def count(event, _):
        nonlocal step
        if event in ("os.link", "os.rename", "os.remove", "os.rmdir") and (step := step - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    command(arguments)


@pytest.fixture(autouse=True)
def _no_process_outlives_its_test():
    yield
    for process in multiprocessing.active_children():
        process.kill()


def _enter(environment, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    function(*arguments)
