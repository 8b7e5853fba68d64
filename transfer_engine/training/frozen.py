"""Fitting a head to cached features. No backbone is loaded once the store has them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from embedstore import Space, Store, View
from embedstore.progress import OnProgress
from transfer_engine.examples.classes import class_numbers
from transfer_engine.examples.examples import Examples
from transfer_engine.examples.feeds import feature_feeds, in_turn, truth_feed
from transfer_engine.networks.heads import Head, PooledHead
from transfer_engine.training.settings import share_of
from transfer_engine.training.stages import Schedule, Stage
from transfer_engine.training.team import Team

DENSE_HEAD_RATE = 2e-3


@dataclass(frozen=True)
class Need:
    """The features that a stage will read."""

    examples: Examples
    spaces: Sequence[Space]
    views: Sequence[View]

    def fill(self, store: Store, team: Team) -> None:
        """The processes share the work. The second call does any only where they do not share a store."""
        dataset, rows = replace(self.examples.dataset, spaces=tuple(self.spaces)), self.examples.rows
        store.embed_views(dataset, self.views, np.array_split(rows, team.size)[team.rank])
        if team.size > 1:
            team.wait()
            store.embed_views(dataset, self.views, rows)


def fit_pooled_head(head: PooledHead, need: Need) -> None:
    labelled = need.examples
    shown, examples = np.divmod(np.arange(len(need.views) * len(labelled)), len(labelled))
    feeds = feature_feeds(labelled, need.spaces, need.views)
    head.fit([feed(examples, shown) for feed in feeds], class_numbers(labelled)[examples])


def head_stage(
    name: str, head: Head, need: Need, size: tuple[int, int], schedule: Schedule, on_progress: OnProgress
) -> Stage:
    """For a head that is no probe. Masks are scored at `size`."""
    labelled, views = need.examples, need.views
    feeds = [truth_feed(labelled, views, size, on_progress), *feature_feeds(labelled, need.spaces, views)]
    return Stage(name, head, len(labelled), in_turn(feeds, len(views)), schedule)


def dense_head_schedule(labelled: int, batch: int) -> Schedule:
    return Schedule(share_of(100 * batch, labelled, 2, 40), batch, DENSE_HEAD_RATE)
