"""Keeping imports cheap: `embedstore --help` waits for neither torch nor Arrow."""

import atexit
import gc
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_exports(package: str, **modules: str) -> Callable[[str], Any]:
    """A `__getattr__` for `package` that finds each name in the given submodule."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return find


def spare_imports_from_collection() -> None:
    """For a process of our own. What torch's import makes lives to the end, and need not be searched."""
    gc.set_threshold(200_000, 20, 20)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # it prints a page about leaks unless its objects are collected
        gc.freeze()
