"""Search, duplicates and transfer sets, from cached vectors."""

from typing import TYPE_CHECKING

from embedstore.lazy import lazy_exports

if TYPE_CHECKING:
    from retrieval.duplicates.dedup import Duplicates, dedup
    from retrieval.exact import exact_search
    from retrieval.indexes.building import IndexSummary, build_index
    from retrieval.searching import Results, Searcher, search
    from retrieval.transfer.transfer_set import TransferSet, transfer_set

__all__ = [
    "Duplicates",
    "IndexSummary",
    "Results",
    "Searcher",
    "TransferSet",
    "build_index",
    "dedup",
    "exact_search",
    "search",
    "transfer_set",
]

__getattr__ = lazy_exports(
    __name__,
    Duplicates="duplicates.dedup",
    IndexSummary="indexes.building",
    Results="searching",
    Searcher="searching",
    TransferSet="transfer.transfer_set",
    build_index="indexes.building",
    dedup="duplicates.dedup",
    exact_search="exact",
    search="searching",
    transfer_set="transfer.transfer_set",
)
