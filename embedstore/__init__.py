"""Image sources, backbones, the extractor and the feature store."""

from typing import TYPE_CHECKING

from embedstore.errors import DamagedStoreError, EmbedstoreError, InputError
from embedstore.lazy import lazy_exports
from embedstore.progress import Progress

if TYPE_CHECKING:
    from embedstore.backbones.catalogue import catalogue
    from embedstore.service.access import Access
    from embedstore.spaces import Space
    from embedstore.store.datasets import Dataset
    from embedstore.store.store import Store
    from embedstore.views import View

__all__ = [
    "Access",
    "DamagedStoreError",
    "Dataset",
    "EmbedstoreError",
    "InputError",
    "Progress",
    "Space",
    "Store",
    "View",
    "catalogue",
]

__getattr__ = lazy_exports(
    __name__,
    Access="service.access",
    Dataset="store.datasets",
    Space="spaces",
    Store="store.store",
    View="views",
    catalogue="backbones.catalogue",
)
