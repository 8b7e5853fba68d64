"""Suggesting a name for each cluster with CLIP's text tower."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from embedstore import InputError, Space, Store
from embedstore.arrays import unit_length
from embedstore.io.name_lists import NAME_HEADINGS, column_entries

PROMPTS = (
    "a photo of a {}.",
    "a small, blurred picture of a {}.",
    "this picture shows a {}.",
    "a {} seen from close up.",
    "a snapshot of the {}.",
    "a low-quality image of the {}.",
)
# Beyond this many names one prompt serves, as each costs a pass through the text tower.
ALL_PROMPTS_UP_TO = 300
MAX_NAMES = 50_000


def read_names(path: Path) -> list[str]:
    names: dict[str, None] = {}
    for name in column_entries(path, "name", NAME_HEADINGS):
        names[name] = None
        if len(names) > MAX_NAMES:
            break
    if not 2 <= len(names) <= MAX_NAMES:
        held = f"over {MAX_NAMES:,}" if len(names) > MAX_NAMES else len(names)
        raise InputError(f"{path} holds {held} names; give from 2 to {MAX_NAMES:,}, one on each line.")
    return list(names)


def text_space(spaces: Sequence[Space]) -> Space | None:
    """The space to compare with text, if there is one. CLIP's own models come before their relatives."""
    candidates = [space for space in spaces if space.has_text_tower]
    return max(candidates, key=lambda space: space.network.quick_gelu, default=None)


def name_vectors(store: Store, space: Space, names: Sequence[str]) -> np.ndarray:
    """A unit vector for each name: the mean direction of its prompts."""
    prompts = PROMPTS if len(names) <= ALL_PROMPTS_UP_TO else PROMPTS[:1]
    texts = [prompt.format(name.replace("_", " ")) for name in names for prompt in prompts]
    return unit_length(
        unit_length(store.embed_texts(texts, space)).reshape(len(names), len(prompts), -1).mean(1)
    )


def suggest_names(centres: np.ndarray, words: np.ndarray) -> dict[int, int]:
    """A different word for each cluster, as far as the words go."""
    similarity = unit_length(centres) @ words.T
    # Some words lie close to every image, as "photograph" would. Half of that pull is taken off.
    similarity -= 0.5 * similarity.mean(axis=0)
    clusters, chosen = linear_sum_assignment(similarity, maximize=True)
    return dict(zip(clusters.tolist(), chosen.tolist(), strict=True))


def unused_name(name: str, taken: Iterable[str]) -> str:
    lowered = {other.casefold() for other in taken}
    candidates = (f"{name} ({number})" for number in itertools.count(2))
    return next(other for other in itertools.chain([name], candidates) if other.casefold() not in lowered)
