"""What a distillation will cost, worked out before it is spent."""

import copy
import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedstore import InputError, Space, Store
from embedstore.extraction.additions import lacking_views
from embedstore.extraction.pace import images_per_second
from embedstore.io.remote import is_url
from embedstore.spaces import Preprocessing
from embedstore.views import WHOLE_IMAGE
from transfer_engine.examples import feeds
from transfer_engine.examples.examples import Examples
from transfer_engine.examples.reading import read_views
from transfer_engine.training.frozen import Need
from transfer_engine.training.loop import Learner, loader_count, seeded
from transfer_engine.training.objectives import Objective
from transfer_engine.training.stages import Schedule
from transfer_engine.training.team import Team

TIMED_STEPS = 3
TIMED_IMAGES = 16


@dataclass(frozen=True)
class Forecast:
    """`vectors` are those that the store lacks, and `bytes` their size. Training counts from its start."""

    student: str
    size: tuple[int, int]
    views: int
    steps: int
    vectors: int
    bytes: int
    embedding_seconds: float
    training_seconds: float
    notes: list[str]


def embedding_cost(needs: Sequence[Need], store: Store) -> tuple[int, int, float]:
    """Vectors, bytes and seconds. It raises if the store's disk lacks the room."""
    lacking: dict[Space, int] = {}
    for need in needs:
        for space in need.spaces:
            absent = lacking_views(need.examples.dataset, space, need.views, need.examples.rows)
            lacking[space] = lacking.get(space, 0) + int(absent.sum())
    size = sum(count * math.prod(s.shape) * np.dtype(s.dtype).itemsize for s, count in lacking.items())
    if not is_url(store.address) and size > (free := shutil.disk_usage(Path(store.address)).free):
        raise InputError(
            f"The teacher's features need {size / 1e9:,.1f} GB, "
            f"and {store.address} has {free / 1e9:,.1f} GB free; "
            "give fewer --views, a smaller transfer set or another --store."
        )
    seconds = sum(count / images_per_second(space, store.device) for space, count in lacking.items() if count)
    return sum(lacking.values()), size, seconds


def decoding_seconds(
    examples: Examples, views: int, showings: int, recipe: Preprocessing, team: Team
) -> float:
    """Images are decoded once if all their views fit in memory, and else whenever they are shown."""
    rows, start = examples.sample(TIMED_IMAGES).rows.tolist(), time.perf_counter()
    size = sum(read_views(examples.dataset, row, [WHOLE_IMAGE], recipe).nbytes for row in rows) / len(rows)
    decodings = len(examples) if size * views * len(examples) <= feeds.HELD_BYTES else showings
    return (time.perf_counter() - start) / len(rows) * decodings / loader_count(team.device)


def step_seconds(objective: Objective, batch: Sequence[np.ndarray], schedule: Schedule, team: Team) -> float:
    """Times a few steps of a copy."""
    learner, times = Learner(copy.deepcopy(objective), schedule, Team(team.device)), []
    with seeded(team.device, 0):
        for _ in range(TIMED_STEPS):
            start = time.perf_counter()
            learner.step(batch, 0.0).item()
            times.append(time.perf_counter() - start)
    return min(times)
