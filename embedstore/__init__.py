"""Image sources, backbones, the extractor and the feature store."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from embedstore.errors import DamagedStoreError, EmbedstoreError, InputError
from embedstore.progress import Progress

if TYPE_CHECKING:
    from embedstore.spaces import Space
    from embedstore.store.datasets import Dataset
    from embedstore.store.store import Store
    from embedstore.views import View

__all__ = [
    "DamagedStoreError",
    "Dataset",
    "EmbedstoreError",
    "InputError",
    "Progress",
    "Space",
    "Store",
    "View",
]

_MODULES = {"Dataset": "store.datasets", "Space": "spaces", "Store": "store.store", "View": "views"}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `embedstore --help` does not wait for numpy and Arrow.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
