"""How long-running calls report progress. Libraries never print."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Progress:
    """`done` of `total` steps of one stage; `counts` holds side figures, such as failures or a loss."""

    stage: str
    done: int
    total: int
    counts: Mapping[str, float] = field(default_factory=dict)


OnProgress = Callable[[Progress], None]


def ignore_progress(progress: Progress) -> None:
    """The default callback."""
